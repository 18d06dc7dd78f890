"""The tokenizer of a Hugging Face folder: tokenizer.json, and the settings saved beside it."""

from pathlib import Path
from typing import Any

from trine._text.tokenizer import NoTokenizerError, Tokenizer
from trine._text.untrusted import blaming, is_listed, read_object, read_text

_MAX_TOKENIZER_BYTES = 64 << 20
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def folder_tokenizer(folder: Path) -> Tokenizer:
    import tokenizers

    path, source = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not is_listed(path):
        raise NoTokenizerError("the model has no tokenizer.json")
    config = read_object(source) if is_listed(source) else {}
    settings = config | _older_settings(folder, config)
    template = _template(folder, settings, "default", "chat_template.jinja")
    tool_template = _template(
        folder, settings, "tool_use", "additional_chat_templates/tool_use.jinja"
    )

    text = read_text(path, _MAX_TOKENIZER_BYTES)
    with blaming(f"{path} is not a valid tokenizer"):
        backend = tokenizers.Tokenizer.from_str(text)
    if settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        _follow_llama_settings(backend, settings)
    with blaming(f"{source} has a bad list of tokens"):
        controls = settings.get("chat_control_tokens")
        controls = None if controls is None else list(map(str, controls))
        _add_tokens(backend, settings)
        # A fine-tune often names its end token only here, and keeps its base model's config.json.
        ends = filter(None, (_text_of(saved.get("eos_token")) for saved in (config, settings)))
        stop_tokens = {index for index in map(backend.token_to_id, ends) if index is not None}
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    # Some files keep these settings from training, which would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    named = {name: _text_of(token) for name, token in _named_tokens(settings).items()}
    sanitizes = bool(settings.get("sanitize_control_tokens"))
    return Tokenizer(
        backend,
        template,
        named,
        stop_tokens,
        tool_template=tool_template,
        sanitizes=sanitizes,
        chat_control_tokens=controls,
    )


def _follow_llama_settings(backend: Any, settings: dict[str, Any]) -> None:
    """For this class, transformers places spaces as the settings say, whatever tokenizer.json does.

    Only with `legacy` does the text after a special token get a space, as the start of a text does.
    """
    from tokenizers import decoders, normalizers, pre_tokenizers

    if not getattr(backend.model, "byte_fallback", False):
        return  # Some byte-level tokenizers name the class too.
    has_prefix = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    # The library matches added tokens in the form that the normalizer gave them when they came.
    backend.add_tokens(list(backend.get_added_tokens_decoder().values()))


def _older_settings(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, special_tokens_map.json overrides a config that lists no added tokens."""
    path = folder / "special_tokens_map.json"
    return read_object(path) if "added_tokens_decoder" not in config and is_listed(path) else {}


def _text_of(token: Any) -> str | None:
    """A token is saved as a string, or as an object with its content and flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _named_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the special tokens that a chat template may use by name, such as `bos_token`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if _text_of(token) is not None}


def _add_tokens(tokenizer: Any, settings: dict[str, Any]) -> None:
    """Adds the tokens that the settings list. Their flags override those in tokenizer.json."""
    from tokenizers import AddedToken

    def parse(token: Any, **forced: bool) -> Any:
        if (text := _text_of(token)) is None:
            raise ValueError(f"{token!r} is not a token")
        saved = token if isinstance(token, dict) else {}
        flags = {flag: saved[flag] for flag in _TOKEN_FLAGS if flag in saved}
        return AddedToken(text, **flags | forced)

    numbered = settings.get("added_tokens_decoder") or {}
    tokenizer.add_tokens([parse(numbered[number]) for number in sorted(numbered, key=int)])
    special = list(_named_tokens(settings).values())
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(key), list):
            special += settings[key]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [parse(token, special=True) for token in special if _text_of(token) not in known]
    )


def _template(folder: Path, settings: dict[str, Any], name: str, file: str) -> str | None:
    """The template of that name. Templates in files replace all of those in the settings."""
    if is_listed(folder / file):
        return read_text(folder / file)
    if is_listed(folder / "chat_template.jinja"):
        return None
    with blaming(f"{folder / 'tokenizer_config.json'} has a bad chat_template"):
        saved = settings.get("chat_template")
        if isinstance(saved, list):
            saved = {named["name"]: named["template"] for named in saved}
        template = (saved if isinstance(saved, dict) else {"default": saved}).get(name)
        if not isinstance(template, str | None):
            raise ValueError(f"expected a string, got {type(template).__name__}")
    return template
