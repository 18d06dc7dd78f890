"""The trine command. Text goes to stdout; progress, speed and errors go to stderr."""

import sys
import time
from typing import Annotated

import typer

import trine
from trine import _core
from trine._device import CPU
from trine._model import Model, Prompt, _Sampling

app = typer.Typer(
    help="Run BitNet and Llama models on trine's kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

_MODEL_HELP = "A folder, or a name on the Hugging Face hub."
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
DType = Annotated[str, typer.Option(help="auto, f32, bf16 or f16.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]

# A model's output must not be able to drive the terminal.
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"
}


def _show(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    prompt: Annotated[str, typer.Argument(help="The text to continue, or to answer in a chat.")],
    max_tokens: Annotated[int, typer.Option(help="The most new tokens.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Draw among this many tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Draw among this much probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Ends the text. Repeatable.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. By default, if there is one.")
    ] = None,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
) -> None:
    """Stream a model's continuation of a prompt."""
    loaded = Model.load(model, device=device, dtype=dtype, revision=revision)
    tokenizer = loaded._needed_tokenizer("trine generate")
    as_chat = tokenizer.chat_template is not None if chat is None else chat
    message: Prompt = [{"role": "user", "content": prompt}] if as_chat else prompt
    sampling = _Sampling(max_tokens, temperature, top_k, top_p, seed, stop or (), False)

    started = first_token = time.perf_counter()
    with loaded._running([message], sampling) as (request,):
        for text in loaded._follow(request):
            if len(request.token_ids) <= 1:
                first_token = time.perf_counter()
            _show(text)
    _show("\n")
    tokens = len(request.token_ids)
    report = (
        f"{tokens} tokens on {loaded._info['device']}: first after {first_token - started:.2f} s"
    )
    if tokens > 1:
        report += f", then {(tokens - 1) / (time.perf_counter() - first_token):.1f} tokens/s"
    print(report, file=sys.stderr)


@app.command()
def info(
    model: Annotated[str | None, typer.Argument(help=_MODEL_HELP)] = None,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
) -> None:
    """Show the devices that trine can use, or the facts of a model."""
    if model is None:
        gpus = [_core.describe(index) for index in range(_core.cuda_device_count())]
        facts = {"trine": trine.__version__, "cpu": _core.describe(CPU)}
        facts["gpu"] = "; ".join(gpus) or "none"
    else:
        facts = Model.load(model, device=device, dtype=dtype, revision=revision)._info
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<20}{value:{',' if isinstance(value, int) else ''}}")


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="trine", standalone_mode=False))
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        message = str(error)
    except Exception as error:
        # A usage error. Its class lives in click or in typer, depending on their versions.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
    sys.exit(f"trine: {' '.join(message.split()).translate(_CONTROLS)}")
