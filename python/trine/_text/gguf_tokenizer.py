"""The tokenizer and the chat template in a GGUF file's metadata.

The file holds the tokens, and their merges or scores. For byte-level BPE it only names the rule
that splits text into words, so the rules are listed here. Another rule would give other ids with no
sign of a fault, so an unknown one is never guessed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trine._text.tokenizer import NoTokenizerError, Tokenizer
from trine._text.untrusted import blaming, quote

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
# From the name that a template uses for a token, to the key of its id.
_NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "eot_token": "eot_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Finding a piece's merges takes time that grows with the square of its length.
_LONGEST_PIECE = 512


@dataclass(frozen=True)
class _Rule:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left.
    nfc: bool = False
    ignore_merges: bool = False  # A word that is in the vocabulary becomes that token at once.
    add_bos: bool = False  # The default, for a file that does not say.


_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LEAD + r"\p{L}+|"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|" + _SPACES
_LLAMA3 = _WORDS + r"\p{N}{1,3}" + _SIGNS
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_TEKKEN += r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|" + _SPACES

RULES = {
    name: rule
    for names, rule in {
        "llama-bpe llama3 llama-v3 falcon3 falcon_e": _Rule(
            (_LLAMA3,), ignore_merges=True, add_bos=True
        ),
        "smaug-bpe dbrx": _Rule((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Rule((_WORDS + r"\p{N}" + _SIGNS,), nfc=True),
        "tekken": _Rule((_TEKKEN,), ignore_merges=True, add_bos=True),
        "smollm starcoder refact": _Rule((r"\p{N}", _GPT2)),
        "gpt-2": _Rule((_GPT2,)),
        "olmo mpt": _Rule((_GPT2,), nfc=True),
    }.items()
    for name in names.split()
}

_BITNET_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{{ turn.role | capitalize }}: {{ turn.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
)


class _Keys:
    """Reads the keys under `tokenizer.ggml.`, and checks their types."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self._metadata = metadata
        self.source = source

    def error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.source}: tokenizer.ggml.{key} {problem}")

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._metadata.get(f"tokenizer.ggml.{key}")
        if not isinstance(value, kind | None):
            raise self.error(key, f"must be of type {kind.__name__}, got {type(value).__name__}")
        return default if value is None else value

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        """Returns an empty list for an absent key. An array's items all have one type."""
        items: list[Any] = self.get(key, list, [])
        if items and not isinstance(items[0], kind):
            found = type(items[0]).__name__
            raise self.error(key, f"must hold items of type {kind.__name__}, got {found}")
        if items and length not in (None, len(items)):
            raise self.error(key, f"has {len(items)} items for {length} tokens")
        return items


def gguf_tokenizer(metadata: Mapping[str, Any], source: str) -> Tokenizer:
    """Builds the tokenizer. `source` names the file in errors."""
    from tokenizers import AddedToken, processors

    metadata = _with_bitnet_repaired(metadata)
    keys = _Keys(metadata, source)
    model, tokens = keys.get("model", str, "none"), keys.array("tokens", str)
    if model in ("none", "no_vocab") or not tokens:
        raise NoTokenizerError(f"{source} holds none")
    types = keys.array("token_type", int, len(tokens)) or [_NORMAL] * len(tokens)
    ids = _named_ids(keys, len(tokens), _SENTENCEPIECE_IDS if model == "llama" else {})
    # Unused tokens only pad the list to the rows of the embedding, and decode to nothing.
    vocabulary = {token: index for index, token in enumerate(tokens) if types[index] != _UNUSED}
    if model == "gpt2":
        rule = _rule(keys)
        backend, add_bos = _byte_level(keys, vocabulary, rule), rule.add_bos
    elif model == "llama":
        unknown = tokens[ids["unk_token"]] if "unk_token" in ids else None
        backend, add_bos = _sentencepiece(keys, vocabulary, types, unknown), True
    else:
        raise NoTokenizerError(
            f"{source} has one of the kind {quote(model)!r}; trine knows gpt2 and llama"
        )

    # These tokens are plain text, which is matched before the rest is split. Some converters type
    # even the BOS as a normal token, though a template writes it as text.
    marks = {index for index in ids.values() if tokens[index][:1] + tokens[index][-1:] == "<>"}
    added = [
        AddedToken(tokens[index], special=kind != _USER_DEFINED, normalized=False)
        for index, kind in enumerate(types)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or (kind == _NORMAL and index in marks)
    ]
    bos = ["bos_token"] if keys.get("add_bos_token", bool, add_bos) and "bos_token" in ids else []
    eos = ["eos_token"] if keys.get("add_eos_token", bool) and "eos_token" in ids else []
    with blaming(f"{source} has a bad tokenizer"):
        backend.add_tokens(added)
        backend.post_processor = processors.TemplateProcessing(
            single=[*bos, "$A", *eos], special_tokens=[(name, ids[name]) for name in bos + eos]
        )
    named = {name: tokens[index] for name, index in ids.items()}
    template = _template(metadata, "tokenizer.chat_template", source)
    tool_template = _template(metadata, "tokenizer.chat_template.tool_use", source)
    return Tokenizer(backend, template, named, tool_template=tool_template)


def _template(metadata: Mapping[str, Any], key: str, source: str) -> str | None:
    if not isinstance(template := metadata.get(key), str | None):
        raise ValueError(f"{source}: {key} must be a string")
    return template


def _with_bitnet_repaired(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Microsoft's BitNet 2B-4T file names no rule, and has a template that it was not trained on.

    We know it by its architecture and by Llama 3's end-of-turn token. Each repair is made only
    where its fault is present.
    """
    tokens = metadata.get("tokenizer.ggml.tokens")
    is_bitnet = metadata.get("general.architecture") in ("bitnet-b1.58", "bitnet-25")
    if not (is_bitnet and isinstance(tokens, list) and "<|eot_id|>" in tokens):
        return metadata
    repaired = {"tokenizer.ggml.pre": "llama-bpe", **metadata}
    if "BITNETAssistant" in str(metadata.get("tokenizer.chat_template")):
        repaired["tokenizer.chat_template"] = _BITNET_TEMPLATE
    return repaired


def _named_ids(keys: _Keys, count: int, defaults: Mapping[str, int]) -> dict[str, int]:
    ids = {}
    for name, key in _NAMED_TOKENS.items():
        index = keys.get(key, int, defaults.get(key))
        if index is not None and 0 <= index < count:
            ids[name] = index
        elif name == "bos_token" and keys.get("add_bos_token", bool) and index is not None:
            # Otherwise an id out of range is a converter's way to say that there is no such token.
            raise keys.error(key, f"is {index}, but there are only {count} tokens")
    return ids


def _rule(keys: _Keys) -> _Rule:
    name = keys.get("pre", str)
    if name not in RULES:
        found = "no rule" if name is None else f"the unknown rule {quote(name)!r}"
        raise NoTokenizerError(
            f"{keys.source} names {found} for splitting text in tokenizer.ggml.pre; "
            f"trine knows {', '.join(RULES)}"
        )
    return RULES[name]


def _byte_level(keys: _Keys, vocabulary: dict[str, int], rule: _Rule) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    # A merge is two pieces and a space. The byte alphabet spells a piece's own spaces another way.
    merges = [merge.partition(" ")[::2] for merge in keys.array("merges", str)]
    for left, right in merges:
        if left + right not in vocabulary:  # The tokenizers library may panic, and print, on this.
            raise keys.error("merges", f"has {quote(f'{left} {right}')!r}, which makes no token")
    with blaming(f"{keys.source} has a bad tokenizer"):
        backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.ignore_merges))
    if rule.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    keys: _Keys, vocabulary: dict[str, int], types: list[int], unknown: str | None
) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores = keys.array("scores", float, len(types)) or [0.0] * len(types)
    pieces = {
        token: scores[index] for token, index in vocabulary.items() if types[index] == _NORMAL
    }
    if (longest := max(map(len, pieces), default=0)) > _LONGEST_PIECE:
        raise keys.error(
            "tokens", f"has one of {longest} characters, past the limit of {_LONGEST_PIECE}"
        )
    with blaming(f"{keys.source} has a bad tokenizer"):
        model = models.BPE(
            vocabulary, _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True
        )
    backend = Tokenizer(model)
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", bool, True):
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece of the highest score.

    So every way to cut a piece in two is a merge. Among equal scores it takes the leftmost pair,
    which grows a run of spaces from its start. Ranking the longer left half first does the same.
    """
    ranked = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    )
    return [(left, right) for _, _, left, right in ranked]
