"""Log-probabilities of given sequences."""

import numpy as np
import pytest

import checkpoints
import torch
import trine
from checkpoints import BOS, EOS, USER, encode, random_ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.write_dense(tmp_path_factory.mktemp("dense"))
    return checkpoints.add_tokenizer(folder, chat_template=checkpoints.CHAT_TEMPLATE)


@pytest.mark.parametrize(
    ("lengths", "cache_bytes"),
    [([2, 513, 17, 700, 129], None), ([2, 3] * 150, None), ([40, 64, 3, 20, 30, 50], 2**17)],
    ids=["across-steps", "many", "four-pages"],
)
def test_scores_match_transformers(lengths, cache_bytes, folder, device):
    model = trine.Model.load(folder, device=device, dtype="f32", cache_bytes=cache_bytes)
    sequences = random_ids(len(lengths), max(lengths))
    logits = checkpoints.oracle_logits(checkpoints.load_oracle(folder), sequences)
    expected = torch.from_numpy(logits).log_softmax(-1).numpy()
    sequences = [ids[:length] for ids, length in zip(sequences, lengths, strict=True)]
    for ids, rows, scores in zip(sequences, expected, model.score(sequences), strict=True):
        assert scores.dtype == np.float32
        np.testing.assert_allclose(scores, rows[range(len(ids) - 1), ids[1:]], atol=2e-4)


def test_large_logits_do_not_overflow(tmp_path, device):
    checkpoints.write_transparent(tmp_path, 4)
    head = torch.tensor([1000.0, 1000, -1000, 0]).diag()
    checkpoints.edit_tensors(tmp_path, {"lm_head.weight": head})
    (scores,) = trine.Model.load(tmp_path, device=device, dtype="f32").score([[0, 1, 2, 3]])
    np.testing.assert_allclose(scores, -np.log(2) - np.array([0, 2000, 1000]), rtol=1e-5)


def test_sequences_with_nothing_to_score(folder, device):
    model = trine.Model.load(folder, device=device)
    assert model.score([]) == []
    assert [len(scores) for scores in model.score([[], [1]])] == [0, 0]
    assert [len(scores) for scores in model.score([[], [1, 2], [1], [1, 2, 3]])] == [0, 1, 0, 2]


def test_text_is_read_as_a_prompt_but_a_chat_opens_no_reply(folder):
    model = trine.Model.load(folder, device="cpu")
    chat_ids = [BOS, *encode("\n"), USER, *encode("Hi"), EOS, *encode("\n")]
    for form, ids in [
        ("Hi", [BOS, *encode("Hi")]),
        ([{"role": "user", "content": "Hi"}], chat_ids),
    ]:
        np.testing.assert_array_equal(*model.score([form, ids]))


def test_bad_sequences_leave_the_model_usable(folder, device):
    model = trine.Model.load(folder, device=device, max_context=64)
    with pytest.raises(ValueError, match="sequence 2 of 2: 65 tokens do not fit the context of 64"):
        model.score([[1, 2], [1] * 65])
    with pytest.raises(TypeError, match="list of sequences"):
        model.score("Hello")
    assert len(model.score([[1] * 64])[0]) == 63
