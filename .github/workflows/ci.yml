name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    # No GPU: the CUDA code is compiled and linted, and the tests run on the CPU.
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    env:
      DEBIAN_FRONTEND: noninteractive
      PIP_NO_CACHE_DIR: "1"
    steps:
      - name: Install git and CUDA
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends ca-certificates curl git
          curl -fsSL -o /tmp/keyring.deb https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i /tmp/keyring.deb
          apt-get update -qq
          apt-get install -qq --no-install-recommends cuda-minimal-build-13-0 cuda-nvrtc-dev-13-0 libcublas-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: .ci/run

  sanitizers:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    env:
      DEBIAN_FRONTEND: noninteractive
    steps:
      - name: Install the build tools
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends ca-certificates git g++ cmake ninja-build pkgconf libhwy-dev nlohmann-json3-dev libgtest-dev
      - uses: actions/checkout@v4
      - run: scripts/test-variant sanitizers
