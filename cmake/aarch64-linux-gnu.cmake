# Cross-compiles for Linux on arm64 with Debian's g++-aarch64-linux-gnu.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
# Packages are looked for in lib/aarch64-linux-gnu, so the host's libraries are never found, while
# its header-only packages are.
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)
