"""The trine command. Text goes to stdout; progress, speed and errors go to stderr."""

import bisect
import dataclasses
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import trine
from trine import _core
from trine._cli import batch as batch_jobs
from trine._cli import kernel_bench, measure, parameters
from trine._cli.parameters import (
    LOAD_OPTIONS,
    BatchInvariant,
    CacheBytes,
    ChatTemplate,
    Device,
    Draft,
    DType,
    FrequencyPenalty,
    Grammar,
    Json,
    JsonSchema,
    LogitBias,
    MaxBatch,
    MaxTokens,
    MinP,
    ModelName,
    OptionalModel,
    PresencePenalty,
    Quantize,
    Regex,
    RepetitionPenalty,
    Revision,
    Sanitize,
    ScreenHead,
    Seed,
    SplitReasoning,
    Stop,
    StopTokenIds,
    Temperature,
    TemplateArgs,
    Threads,
    TopK,
    TopP,
)
from trine._cli.streams import decoded, guard_streams, read_line
from trine._engine.model import Model, Prompt
from trine._ops.device import CPU, device_index
from trine._streams import is_terminal
from trine._text.chat import ChatOptions
from trine._text.long_text import TooLongError
from trine._text.untrusted import printable

app = typer.Typer(
    help="Run BitNet, Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE models on trine's kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show(text: str) -> None:
    # A model's output must not be able to drive the terminal.
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _show_error(message: str) -> None:
    print(f"trine: {printable(' '.join(message.split()))}", file=sys.stderr)


def _show_facts(facts: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        return print(json.dumps(facts))
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        style = {int: ",", float: ",.3f"}.get(type(value), "")
        _show(f"{name.replace('_', ' '):<{width}}{value:{style}}\n")


def _acceptance(model: Model) -> str:
    load = model._native.load()
    if not load["guessed"]:
        return ""
    return f"; {load['accepted'] / load['guessed']:.0%} of {load['guessed']} guesses accepted"


def _stream(model: Model, prompt: Prompt, options: dict[str, Any], shown: list[str]) -> None:
    """Prints the continuation as it comes, appending each piece to `shown`, and then its speed."""
    started = first_token = time.perf_counter()
    with model._start([prompt], options) as job:
        tokens = job.requests[0].token_ids
        for text in job.pieces():
            if len(tokens) <= 1:
                first_token = time.perf_counter()
            _show(text)
            shown.append(text)
    _show("\n")
    report = f"{len(tokens)} tokens on {model._info['device']}"
    report += f": first after {first_token - started:.2f} s"
    if len(tokens) > 1:
        report += f", then {(len(tokens) - 1) / (time.perf_counter() - first_token):.1f} tokens/s"
    print(report + _acceptance(model), file=sys.stderr)


def _load(context: typer.Context) -> Model:
    """Loads the command's model, with those options of `Model.load` that the command has."""
    given = context.params
    return Model.load(
        given["model"], **{name: given[name] for name in LOAD_OPTIONS if name in given}
    )


def _refuse_given(context: typer.Context, *model_options: str) -> None:
    for name in model_options:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise ValueError(f"--{name.replace('_', '-')} needs a MODEL")


@app.command()
def generate(
    context: typer.Context,
    model: ModelName,
    prompt: Annotated[
        str | None,
        typer.Argument(
            parser=parameters.text, help="The text to continue, or to answer in a chat."
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="Prompts to run together, one a line. In a .jsonl file, JSON requests."),
    ] = None,
    as_json: Json = False,
    max_tokens: MaxTokens = 128,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Stop = None,
    min_p: MinP = 0.0,
    repetition_penalty: RepetitionPenalty = 1.0,
    presence_penalty: PresencePenalty = 0.0,
    frequency_penalty: FrequencyPenalty = 0.0,
    logit_bias: LogitBias = None,
    stop_token_ids: StopTokenIds = None,
    json_schema: JsonSchema = None,
    regex: Regex = None,
    grammar: Grammar = None,
    n: Annotated[int, typer.Option("--n", "-n", help="The number of samples of each prompt.")] = 1,
    logprobs: Annotated[
        int | None, typer.Option(help="Record log-probabilities, with so many alternatives.")
    ] = None,
    prompt_logprobs: Annotated[int | None, typer.Option(help="The same for the prompt.")] = None,
    chat_template: ChatTemplate = None,
    template_args: TemplateArgs = None,
    split_reasoning: SplitReasoning = False,
    sanitize_control_tokens: Sanitize = None,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. By default, if there is one.")
    ] = None,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
    cache_bytes: CacheBytes = None,
    quantize: Quantize = None,
    max_batch: MaxBatch = None,
    threads: Threads = None,
    screen_head: ScreenHead = True,
    batch_invariant: BatchInvariant = False,
    draft: Draft = None,
) -> None:
    """Continue a prompt, or each line of a file."""
    if (prompt is None) == (file is None):
        raise ValueError("generate takes either a PROMPT or --file")
    if file is not None and file.suffix.lower() == ".jsonl":
        return _run_batch_job(context, file)
    if not as_json and (logprobs, prompt_logprobs) != (None, None):
        raise ValueError("--logprobs and --prompt-logprobs need --json")
    texts = [] if prompt is None else [prompt]
    if file is not None:
        texts = [
            line.strip() for line in parameters.read_user_text(file).split("\n") if line.strip()
        ]
    loaded = _load(context)
    prompts = list(map(_prompt_maker(loaded, context.params), texts))
    if file is None and not as_json and n == 1:
        return _stream(loaded, prompts[0], context.params, [])

    started = time.perf_counter()
    with loaded._start(prompts, context.params) as job:
        for index, completion in enumerate(job.completions()):
            if as_json:
                _show(json.dumps(batch_jobs.record_of(texts[index // n], completion)) + "\n")
            else:
                _show(("\n" if index else "") + f"{completion.text}\n")
    _show_rate(loaded, sum(len(request.token_ids) for request in job.requests), started)
    for request in job.requests:
        request.check()


def _has_template(loaded: Model, options: dict[str, Any], command: str) -> bool:
    own = loaded._preparer.needed_tokenizer(command).chat_template
    return own is not None or options["chat_template"] is not None


def _prompt_maker(loaded: Model, options: dict[str, Any]) -> Callable[[str], Prompt]:
    has_template = _has_template(loaded, options, "trine generate")
    as_chat = has_template if options["chat"] is None else options["chat"]
    return lambda text: [{"role": "user", "content": text}] if as_chat else text


def _show_rate(loaded: Model, tokens: int, started: float) -> None:
    rate = tokens / (time.perf_counter() - started)
    report = f"{tokens} tokens on {loaded._info['device']}: {rate:.1f} tokens/s"
    print(report + _acceptance(loaded), file=sys.stderr)


def _run_batch_job(context: typer.Context, path: Path) -> None:
    with batch_jobs.open_lines(path) as file:
        loaded = _load(context)
        as_prompt = _prompt_maker(loaded, context.params)
        loaded._start([], context.params).close()  # A bad flag is not the fault of every line.
        started, records, failures, tokens = time.perf_counter(), 0, 0, 0
        for record in batch_jobs.run(loaded, file, context.params, as_prompt):
            _show(json.dumps(record) + "\n")
            records += 1
            failures += "error" in record
            tokens += len(record.get("token_ids", ()))
    if not records:
        raise ValueError(f"{path} holds no text")
    _show_rate(loaded, tokens, started)
    if failures:
        _show_error(f"warning: {failures} of {records} requests failed; see their records")


def _recent(
    loaded: Model, chat: list[dict[str, str]], options: dict[str, Any]
) -> list[dict[str, str]]:
    """Drops the fewest of the chat's oldest exchanges that leave the context room for an answer."""
    context = loaded._info["max_context"]
    room = context - min(options["max_tokens"], context // 2)
    first = 1 if chat[0]["role"] == "system" else 0

    def without(exchanges: int) -> list[dict[str, str]]:
        return chat[:first] + chat[first + 2 * exchanges :]

    def fits(exchanges: int) -> bool:
        try:
            loaded._preparer.encode(without(exchanges), ChatOptions.among(options), room)
        except TooLongError:
            return False
        return True

    earlier = (len(chat) - first) // 2
    if not earlier or fits(0):
        return chat
    print(f"Forgot the oldest messages, to fit the context of {context}", file=sys.stderr)
    return without(bisect.bisect_left(range(earlier), True, lo=1, key=fits))


def _messages() -> Iterator[str]:
    """Yields the lines of stdin that are not blank, with a prompt if it is a terminal."""
    while True:
        if is_terminal(sys.stdin):
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := read_line()):
            return
        try:
            message = decoded(line, "a line of stdin").removeprefix("\ufeff").strip()
        except ValueError as error:
            if not is_terminal(sys.stdin):
                raise
            _show_error(str(error))
            continue
        if message:
            yield message


@app.command()
def chat(
    context: typer.Context,
    model: ModelName,
    system: Annotated[
        str | None,
        typer.Option(parser=parameters.text, metavar="<str>", help="The system message."),
    ] = None,
    max_tokens: MaxTokens = 1024,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Stop = None,
    min_p: MinP = 0.0,
    repetition_penalty: RepetitionPenalty = 1.0,
    presence_penalty: PresencePenalty = 0.0,
    frequency_penalty: FrequencyPenalty = 0.0,
    logit_bias: LogitBias = None,
    stop_token_ids: StopTokenIds = None,
    json_schema: JsonSchema = None,
    regex: Regex = None,
    grammar: Grammar = None,
    chat_template: ChatTemplate = None,
    template_args: TemplateArgs = None,
    split_reasoning: SplitReasoning = False,
    sanitize_control_tokens: Sanitize = None,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
    cache_bytes: CacheBytes = None,
    quantize: Quantize = None,
    max_batch: MaxBatch = None,
    threads: Threads = None,
    screen_head: ScreenHead = True,
    batch_invariant: BatchInvariant = False,
    draft: Draft = None,
) -> None:
    """Talk to a model, a line at a time. Ctrl-C cuts an answer short, and Ctrl-D leaves."""
    loaded = _load(context)
    if not _has_template(loaded, context.params, "trine chat"):
        raise ValueError(f"{model} has no chat template; use trine generate")
    history = [] if system is None else [{"role": "system", "content": system}]
    for message in _messages():
        asked = [*history, {"role": "user", "content": message}]
        answer: list[str] = []
        try:
            asked = _recent(loaded, asked, context.params)
            _stream(loaded, asked, context.params, answer)
        except (KeyboardInterrupt, ValueError) as error:
            # A person at a terminal can try again. A script should stop.
            if not is_terminal(sys.stdin):
                raise
            if isinstance(error, ValueError):
                _show_error(str(error))
                continue
            _show("\n")
        history = [*asked, {"role": "assistant", "content": "".join(answer)}]


@app.command()
def serve(
    context: typer.Context,
    model: ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TRINE_API_KEY", help="The key that clients must send.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may call the API. Repeatable.")
    ] = None,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
    cache_bytes: CacheBytes = None,
    quantize: Quantize = None,
    max_batch: MaxBatch = None,
    threads: Threads = None,
    screen_head: ScreenHead = True,
    batch_invariant: BatchInvariant = False,
    draft: Draft = None,
) -> None:
    """Serve a model over OpenAI's API, with a page to try it."""
    try:
        from trine._serve.run import run
    except ModuleNotFoundError as error:
        raise RuntimeError(f"serving needs the extra trine[serve]: {error}") from None
    run(lambda: _load(context), model, host, port, api_key, cors_origin or [])


@app.command()
def perplexity(
    context: typer.Context,
    model: ModelName,
    file: Annotated[Path, typer.Argument(help="The text to score.")],
    window: Annotated[
        int | None, typer.Option(help="Tokens read at a time. By default 2048, or the context.")
    ] = None,
    stride: Annotated[
        int | None, typer.Option(help="Tokens between windows. By default half a window.")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
    cache_bytes: CacheBytes = None,
    quantize: Quantize = None,
    max_batch: MaxBatch = None,
    threads: Threads = None,
    screen_head: ScreenHead = True,
    batch_invariant: BatchInvariant = False,
    draft: Draft = None,
) -> None:
    """Measure a model's perplexity on a text, with a sliding window."""
    text = parameters.read_user_text(file)
    loaded = _load(context)
    _show_facts(measure.perplexity(loaded, text, window, stride), as_json)


def _bench_kernels(device: str, repeats: int, as_json: bool, plot: Path | None) -> None:
    draw = None if plot is None else kernel_bench.plotter(plot)
    index, warning = _core.default_device() if device == "auto" else (device_index(device), "")
    if warning:
        warnings.warn(warning, stacklevel=1)
    records = kernel_bench.measure(index, repeats)
    if as_json:
        print("\n".join(json.dumps(dataclasses.asdict(record)) for record in records))
    else:
        print(kernel_bench.table(records))
    if draw is not None:
        draw(records)


@app.command()
def bench(
    context: typer.Context,
    model: OptionalModel = None,
    plot: Annotated[
        Path | None, typer.Option(help="With no model: also draw a .png, .svg or .pdf.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences queued together.")] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of each prompt.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=1, help="Decode steps to time.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after a warm-up.")] = 3,
    as_json: Json = False,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
    cache_bytes: CacheBytes = None,
    quantize: Quantize = None,
    max_batch: MaxBatch = None,
    threads: Threads = None,
    screen_head: ScreenHead = True,
    batch_invariant: BatchInvariant = False,
    draft: Draft = None,
) -> None:
    """Time each kernel against this machine's peak rates, or a model's prefill and decode."""
    if model is None:
        _refuse_given(context, "batch", "prompt_tokens", "new_tokens")
        _refuse_given(context, *(name for name in LOAD_OPTIONS if name != "device"))
        return _bench_kernels(device, repeats, as_json, plot)
    if plot is not None:
        raise ValueError("--plot is for the kernels; leave out MODEL")
    loaded = _load(context)
    _show_facts(measure.speed(loaded, batch, prompt_tokens, new_tokens, repeats), as_json)


@app.command()
def info(
    context: typer.Context,
    model: OptionalModel = None,
    device: Device = "auto",
    dtype: DType = "auto",
    revision: Revision = None,
    cache_bytes: CacheBytes = None,
    quantize: Quantize = None,
    max_batch: MaxBatch = None,
    threads: Threads = None,
    screen_head: ScreenHead = True,
    batch_invariant: BatchInvariant = False,
    draft: Draft = None,
) -> None:
    """Show the devices and NVIDIA libraries that trine can use, or the facts of a model."""
    if model is None:
        _refuse_given(context, *LOAD_OPTIONS)
        facts = {"trine": trine.__version__, "cpu": _core.describe(CPU)}
        facts["gpu"] = "; ".join(_core.describe_gpus())
        facts |= _core.describe_libraries()
    else:
        facts = _load(context)._info
    _show_facts(facts)


def main() -> None:
    guard_streams()
    warnings.showwarning = lambda message, *_, **__: _show_error(f"warning: {message}")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="trine", standalone_mode=False))
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        message = str(error)
    except Exception as error:
        # We know a usage error by its method, since its class is in click or in typer, depending on
        # their versions.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
    _show_error(message)
    sys.exit(1)
