"""The arguments and flags that commands share, as annotations for typer."""

import contextlib
import io
import json
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from trine._cli.streams import decoded
from trine._text.untrusted import read_text


def text(argument: str) -> str:
    try:
        return decoded(argument, "it")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def read_user_text(path: Path) -> str:
    """Reads a text file, and normalises its byte-order mark, line endings and accents (NFC)."""
    data = path.read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().strip()
    except UnicodeError as error:
        raise ValueError(f"{path} is not Unicode text; save it as UTF-8 ({error})") from error
    if not text:
        raise ValueError(f"{path} holds no text")
    return unicodedata.normalize("NFC", text)


def _text_in(path: str, read: Callable[[Path], str] = read_user_text) -> str:
    try:
        return read(Path(path))
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None


def _template_in(path: str) -> str:
    """A template's white space counts, so it is read as the model's own would be."""
    return _text_in(path, read_text)


def _json_object(argument: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError, ValueError):
        if isinstance(value := json.loads(text(argument)), dict):
            return value
    raise typer.BadParameter('it must be a JSON object, such as {"name": 1}')


def _schema(argument: str) -> str:
    return text(argument) if argument.lstrip().startswith("{") else _text_in(argument)


_MODEL_HELP = "A folder, a .gguf file, or owner/repo or owner/repo:name on the Hugging Face hub."
ModelName = Annotated[str, typer.Argument(help=_MODEL_HELP)]
OptionalModel = Annotated[str | None, typer.Argument(help=_MODEL_HELP)]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
DType = Annotated[str, typer.Option(help="auto, f32, bf16 or f16.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
CacheBytes = Annotated[int | None, typer.Option(help="The size of the KV cache, in bytes.")]
Quantize = Annotated[str | None, typer.Option(help="Round dense weights to int8 or int4.")]
MaxBatch = Annotated[int | None, typer.Option(help="The most requests in one step.")]
Threads = Annotated[int | None, typer.Option(help="The CPU threads that run the model.")]
ScreenHead = Annotated[bool, typer.Option(help="Find likely tokens with a 4-bit copy of the head.")]
BatchInvariant = Annotated[
    bool, typer.Option(help="Keep a request's tokens independent of its batch on the GPU.")
]
Draft = Annotated[str | None, typer.Option(help="lookup turns on speculative decoding.")]
LOAD_OPTIONS = (
    "device",
    "dtype",
    "revision",
    "cache_bytes",
    "quantize",
    "max_batch",
    "threads",
    "screen_head",
    "batch_invariant",
    "draft",
)
# The engine reads these options from a command's parameters, by their names.
MaxTokens = Annotated[int, typer.Option(help="The maximum number of new tokens.")]
Temperature = Annotated[float, typer.Option(help="The sampling temperature; 0 is greedy.")]
TopK = Annotated[int, typer.Option(help="Sample from this many top tokens; 0 keeps all.")]
TopP = Annotated[float, typer.Option(help="Sample from top tokens with this total probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Stop = Annotated[
    list[str] | None,
    typer.Option(parser=text, metavar="<str>", help="A string that ends the text. Repeatable."),
]
MinP = Annotated[float, typer.Option(help="Keep tokens with this share of the top probability.")]
RepetitionPenalty = Annotated[
    float, typer.Option(help="Above 1, weakens tokens that have occurred.")
]
PresencePenalty = Annotated[
    float, typer.Option(help="Taken from the logits of the answer's tokens.")
]
FrequencyPenalty = Annotated[float, typer.Option(help="The same, for each time that one occurs.")]
LogitBias = Annotated[
    dict[str, Any] | None,
    typer.Option(parser=_json_object, metavar="<json>", help="Token ids, and what to add to them."),
]
StopTokenIds = Annotated[
    list[int] | None, typer.Option(help="A token that ends the text. Repeatable.")
]
JsonSchema = Annotated[
    str | None,
    typer.Option(
        parser=_schema, metavar="<json|path>", help="A schema that the answer must match."
    ),
]
Regex = Annotated[
    str | None,
    typer.Option(parser=text, metavar="<str>", help="A pattern that the answer must match."),
]
Grammar = Annotated[
    str | None,
    typer.Option(parser=_text_in, metavar="<path>", help="A Lark or GBNF grammar for the answer."),
]
ChatTemplate = Annotated[
    str | None,
    typer.Option(parser=_template_in, metavar="<path>", help="A file with another chat template."),
]
TemplateArgs = Annotated[
    dict[str, Any] | None,
    typer.Option(parser=_json_object, metavar="<json>", help="More variables for the template."),
]
SplitReasoning = Annotated[bool, typer.Option(help="Keep the model's reasoning out of the text.")]
Sanitize = Annotated[
    bool | None,
    typer.Option(help="Read control tokens in messages as text. By default the model decides."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one record a line.")]
