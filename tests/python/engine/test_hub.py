"""Loading by hub name, with the real huggingface_hub against a local stand-in for the hub."""

import json
import re
import time

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, file_download

import checkpoints
import gguf_files
import hub_server
import trine
from hub_server import NAME, files_of
from trine._engine.hub import find_model

pytestmark = pytest.mark.filterwarnings("error:owner/model is loaded without")

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["часть[1].safetensors", "two.safetensors"]
OPTIONAL = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
both_kinds_of_404 = pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.write_dense(folder, hidden_size=16, intermediate_size=16)
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.fixture
def files(original):
    return files_of(original)


@pytest.fixture
def sharded(files):
    index = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
    settings = {name: data for name, data in files.items() if name != WEIGHTS}
    return settings | {INDEX: index, SHARDS[0]: files[WEIGHTS], SHARDS[1]: b"\2\0\0\0\0\0\0\0{}"}


@pytest.fixture
def waits(monkeypatch):
    """The pauses between huggingface_hub's retries, which are skipped."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture
def hub(files, waits, tmp_path, monkeypatch):
    with hub_server.serving() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        for module in (constants, file_download):  # Older versions copy it on import.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.hf_hub_url(NAME, WEIGHTS).startswith(server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        server.commit(files)
        yield server


@pytest.fixture(params=["offline mode", "no network"])
def disconnect(request, hub, monkeypatch):
    def apply():
        hub.down = True
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")

    return apply


def fetched(revision=None):
    return files_of(find_model(NAME, revision))


def cache(*names):
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)


@both_kinds_of_404
@pytest.mark.parametrize("layout", ["files", "sharded"])
def test_a_model_loads_with_no_listing_and_only_its_data(hub, layout, is_mirror, original, request):
    wanted = request.getfixturevalue(layout)
    others = dict.fromkeys(["pytorch_model.bin", "remote.py", "model.fp32.safetensors"], b"x")
    hub.commit(wanted | others)
    hub.is_mirror = is_mirror
    ours, local = (trine.Model.load(name, device="cpu") for name in (NAME, original))
    np.testing.assert_array_equal(ours.logits([1, 2, 3]), local.logits([1, 2, 3]))
    chat = [[{"role": "user", "content": "Hello"}]]
    assert ours.generate(chat, max_tokens=2) == local.generate(chat, max_tokens=2)
    assert fetched() == wanted


@both_kinds_of_404
@pytest.mark.parametrize("lacking", [*OPTIONAL, INDEX, SHARDS[1]])
def test_a_partly_filled_cache_is_completed(hub, sharded, lacking, is_mirror):
    hub.commit(sharded)
    hub.is_mirror = is_mirror
    cache(*sharded.keys() - {lacking})
    assert fetched() == sharded


@both_kinds_of_404
def test_a_model_may_have_no_optional_file(hub, files, is_mirror, disconnect):
    bare = {name: files[name] for name in ("config.json", WEIGHTS)}
    hub.commit(bare)
    hub.is_mirror = is_mirror
    assert fetched() == bare
    disconnect()
    assert fetched() == bare


@pytest.mark.parametrize("file", OPTIONAL)
@pytest.mark.parametrize(
    ("method", "status", "headers"),
    [
        ("HEAD", 503, {}),
        ("HEAD", 403, {}),
        ("HEAD", 404, {"X-Error-Code": "RevisionNotFound"}),
        ("GET", 404, {}),
    ],
)
def test_a_failure_is_not_taken_for_an_absent_file(hub, files, file, method, status, headers):
    hub.failures[method, file] = status, headers
    with pytest.raises(OSError, match=f"{NAME} .* its {file} cannot be downloaded: .*{status}"):
        fetched()
    hub.failures.clear()
    assert fetched() == files


def test_a_failure_does_not_pass_for_being_offline(hub, files):
    cache(*files.keys() - {"generation_config.json"})
    hub.failures["HEAD", "generation_config.json"] = 503, {}
    with pytest.raises(OSError, match=r"its generation_config\.json cannot be downloaded: .*503"):
        fetched()


def test_a_mirrors_404_is_not_believed_for_ever(hub, files):
    hub.failures["HEAD", "tokenizer.json"] = 404, {}
    assert "tokenizer.json" not in fetched()
    hub.failures.clear()
    assert fetched() == files


def test_a_missing_shard_is_an_error(hub, sharded):
    hub.commit({name: data for name, data in sharded.items() if name != SHARDS[1]})
    with pytest.raises(OSError, match=f"its {SHARDS[1]} cannot be downloaded"):
        fetched()


def test_every_file_comes_from_one_commit(hub, files):
    first, later = hub.main, {name: data + b" " for name, data in files.items()}
    hub.after_request = lambda: ("GET", "config.json") in hub.requests and hub.commit(later)
    assert fetched() == files
    assert fetched() == later
    assert fetched(first) == files


def test_a_server_that_answers_from_another_commit_is_refused(hub):
    def drift():
        if ("HEAD", "tokenizer.json") in hub.requests:
            hub.headers["X-Repo-Commit"] = "f" * 40

    hub.after_request = drift
    hub.commits["f" * 40] = hub.commits[hub.main]
    with pytest.raises(OSError, match=f"commit {'f' * 40} in place of {hub.main}"):
        fetched()


def test_the_config_is_checked_before_anything_else_is_fetched(hub, files):
    config = json.loads(files["config.json"]) | {"hidden_act": "mish"}
    hub.commit(files | {"config.json": json.dumps(config).encode()})
    with pytest.raises(ValueError, match="mish"):
        fetched()
    assert {file for _, file in hub.requests} == {"config.json"}


@both_kinds_of_404
def test_a_second_load_downloads_nothing(hub, sharded, is_mirror):
    hub.commit(sharded)
    hub.is_mirror = is_mirror
    fetched()
    hub.requests.clear()
    assert fetched() == sharded
    asked_again = ["chat_template.jinja", "special_tokens_map.json"] if is_mirror else []
    assert hub.requests == [("HEAD", file) for file in ["config.json", *asked_again]]


@both_kinds_of_404
def test_a_full_cache_loads_offline_at_once(hub, sharded, is_mirror, disconnect, waits):
    hub.commit(sharded)
    hub.is_mirror = is_mirror
    fetched()
    disconnect()
    assert fetched() == sharded
    assert not waits


@pytest.mark.parametrize("lacking", ["tokenizer.json", "tokenizer_config.json", WEIGHTS])
def test_a_partly_filled_cache_is_refused_offline(hub, files, lacking, disconnect):
    cache(*files.keys() - {lacking})
    disconnect()
    with pytest.raises(OSError, match="cannot be downloaded"):
        fetched()


def test_a_cache_with_no_record_of_absent_files_loads_offline(hub, files, disconnect, waits):
    """The first release left this with a huggingface_hub that kept no listings."""
    cache(*files)
    disconnect()
    with pytest.warns(UserWarning, match="without chat_template.jinja, special_tokens_map.json:"):
        assert fetched() == files
    assert not waits


def test_a_cached_listing_tells_a_full_cache_from_a_partial_one(hub, files, disconnect):
    """The first release called snapshot_download, which leaves a listing in the cache."""
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        pytest.skip("this huggingface_hub keeps no listings")
    hub.has_listing = True
    huggingface_hub.snapshot_download(NAME, endpoint=hub.url)
    disconnect()
    assert fetched() == files
    (find_model(NAME, None) / "generation_config.json").unlink()
    with pytest.raises(OSError, match=r"its generation_config\.json cannot be downloaded"):
        fetched()


@pytest.mark.parametrize(
    ("name", "file"), [(NAME, "config.json"), (NAME, WEIGHTS), (f"{NAME}:a.gguf", "a.gguf")]
)
@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(401, "GatedRepo", "gated"), (404, "RepoNotFound", "private"), (403, "", "permissions")],
)
def test_an_error_keeps_the_hubs_explanation(hub, name, file, status, code, words):
    reason = "Access is restricted. " * 12 + "Please log in."
    hub.failures["HEAD", file] = status, {"X-Error-Code": code, "X-Error-Message": reason}
    with pytest.raises(OSError, match=words) as caught:
        find_model(name, None)
    assert reason in str(caught.value)
    assert "\n" not in str(caught.value)


SPLITS = [f"Q8_0/model-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
TAGS = ["Q2_0", "Q2_0_g64", "PQ2_0", "F16", "BF16", "Q4_K_M", "Q4_K_S"]
GGUF_FILES = [*(f"model-{tag}.gguf" for tag in TAGS), "ggml-model-i2_s.gguf", *SPLITS]


@pytest.fixture
def gguf_hub(hub):
    """Each file holds its own name."""
    hub.commit({name: name.encode() for name in [*GGUF_FILES, "README.md"]})
    hub.has_listing = True
    return hub


def chosen(part, revision=None):
    return find_model(f"{NAME}:{part}" if part else NAME, revision).read_text()


def downloads(hub):
    return sorted(file for method, file in hub.requests if method == "GET")


@pytest.mark.parametrize("split", [0, 8], ids=["whole", "split"])
def test_a_gguf_file_loads_by_its_tag(hub, original, split, tmp_path):
    (tmp_path / "gguf").mkdir()
    gguf_files.convert(original, tmp_path / "gguf/model-F32.gguf", split=split)
    hub.commit(files_of(tmp_path / "gguf") | {"model-Q8_0.gguf": b"x"})
    hub.has_listing = True
    ours, local = (trine.Model.load(name, device="cpu") for name in (f"{NAME}:f32", original))
    chat = [[{"role": "user", "content": "Hello"}]]
    assert ours.generate(chat, max_tokens=2) == local.generate(chat, max_tokens=2)
    assert downloads(hub) == sorted(files_of(tmp_path / "gguf"))


@pytest.mark.parametrize(
    ("part", "wanted"),
    [
        ("q4_k_m", ["model-Q4_K_M.gguf"]),
        ("Q2_0", ["model-Q2_0.gguf"]),
        ("F16", ["model-F16.gguf"]),
        ("MODEL-f16.GGUF", ["model-F16.gguf"]),
        ("g6", ["model-Q2_0_g64.gguf"]),
        ("I2_S", ["ggml-model-i2_s.gguf"]),
        ("Q8_0", SPLITS),
    ],
)
def test_only_the_named_file_is_fetched(gguf_hub, part, wanted):
    assert chosen(part) == wanted[0]
    assert downloads(gguf_hub) == wanted


@pytest.mark.parametrize("split", SPLITS[:2])
def test_an_exact_name_needs_no_listing(gguf_hub, split):
    assert chosen(split) == SPLITS[0]
    assert (gguf_hub.listings, downloads(gguf_hub)) == (0, SPLITS)


@both_kinds_of_404
def test_with_no_listing_the_usual_names_are_tried(gguf_hub, is_mirror):
    gguf_hub.has_listing, gguf_hub.is_mirror = False, is_mirror
    assert chosen("q4_k_m") == "model-Q4_K_M.gguf"
    assert chosen("I2_S") == "ggml-model-i2_s.gguf"
    for part in ("g64", ""):
        with pytest.raises(OSError, match=rf"{NAME}:FILE\.gguf"):
            chosen(part)


@pytest.mark.parametrize(
    ("part", "error", "listed"),
    [
        ("Q4_K", ValueError, ["model-Q4_K_M.gguf", "model-Q4_K_S.gguf"]),
        ("Q5", OSError, GGUF_FILES[:-2]),
        ("README", OSError, GGUF_FILES[:-2]),
        ("", ValueError, GGUF_FILES[:-2]),
    ],
)
def test_an_unclear_name_lists_the_choices(gguf_hub, part, error, listed):
    with pytest.raises(error, match=f"write {NAME}:NAME") as caught:
        chosen(part)
    assert re.findall(r"\S+\.gguf", str(caught.value)) == sorted(listed)
    assert not downloads(gguf_hub)


@pytest.mark.parametrize("config", ["none", "stub", "whole"])
def test_a_repositorys_only_gguf_needs_no_name(gguf_hub, files, config, disconnect, waits):
    configs = {"stub": b'{"model_type": "llama"}', "whole": files["config.json"]}
    others = {"config.json": configs[config]} if config in configs else {}
    gguf_hub.commit({name: name.encode() for name in SPLITS} | others)
    assert chosen("") == SPLITS[0]
    disconnect()
    assert chosen("") == SPLITS[0]
    assert not waits


def test_safetensors_come_before_gguf(gguf_hub, files):
    gguf_hub.commit(files | {"a.gguf": b"x"})
    assert fetched() == files
    gguf_hub.commit(files | {"a.gguf": b"x", "config.json": b"[]"})
    with pytest.raises(ValueError, match=r"config\.json"):
        fetched()


def test_every_split_comes_from_one_commit(gguf_hub):
    first, later = gguf_hub.main, dict.fromkeys(SPLITS, b"later")
    gguf_hub.after_request = lambda: downloads(gguf_hub) and gguf_hub.commit(later)
    folder = find_model(f"{NAME}:Q8_0", None).parent
    assert sorted(data.decode() for data in files_of(folder).values()) == SPLITS
    assert chosen("Q8_0") == "later"
    assert chosen("F16", first) == "model-F16.gguf"


@pytest.mark.parametrize("part", ["g6", "q8_0", "model-F16.gguf"])
def test_a_cached_gguf_loads_offline_by_the_same_name(gguf_hub, part, disconnect, waits):
    file = chosen(part)
    gguf_hub.commit({"new.gguf": b"new"})
    assert chosen("new") == "new"  # The cache's main branch is now a commit without our file.
    disconnect()
    assert chosen(part) == file
    assert not waits


def test_a_gguf_that_another_program_cached_loads_offline(gguf_hub, disconnect):
    cache("model-BF16.gguf", SPLITS[0])
    disconnect()
    assert chosen("bf16") == chosen("model-BF16.gguf") == "model-BF16.gguf"
    with pytest.raises(OSError, match=r"its model-F16\.gguf cannot be downloaded"):
        chosen("F16")
    with pytest.raises(OSError, match=f"its {SPLITS[1]} cannot be downloaded"):
        chosen("Q8_0")
