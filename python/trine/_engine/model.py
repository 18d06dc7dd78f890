"""The engine as Python sees it: text in and out. Decoding and sampling are native."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from trine import _core
from trine._engine.driver import Driver, Watch
from trine._engine.hub import find_model
from trine._engine.job import Job
from trine._engine.options import (
    Each,
    integer,
    read_sampling_defaults,
)
from trine._engine.preparer import Preparer, listed
from trine._engine.request import Completion
from trine._engine.streams import AsyncStream, Stream
from trine._ops.decoder import DTYPES
from trine._ops.device import device_index
from trine._progress import loading_bar
from trine._streams import is_writable
from trine._text.chat import ChatOptions
from trine._text.folder_tokenizer import folder_tokenizer
from trine._text.gguf_tokenizer import gguf_tokenizer
from trine._text.tokenizer import NoTokenizerError, Tokenizer
from trine._text.untrusted import brief

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
Tools: TypeAlias = Sequence[Mapping[str, Any]]
ToolChoice: TypeAlias = str | Mapping[str, Any]
_Value = TypeVar("_Value")
PerPrompt: TypeAlias = _Value | Each[_Value]

_DTYPES = {"auto": None, **DTYPES}
_QUANTIZE = {None: _core.Quantize.none, "int8": _core.Quantize.int8, "int4": _core.Quantize.int4}


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {brief(value)}")
    return bool(value)


def _read_tokenizer(path: Path, gguf_metadata: Mapping[str, Any] | None) -> Tokenizer | str:
    """The model's tokenizer, or the reason why it has none."""
    try:
        if gguf_metadata is None:
            return folder_tokenizer(path)
        return gguf_tokenizer(gguf_metadata, str(_core.find_gguf(path)))
    except NoTokenizerError as reason:
        return str(reason)


class Model:
    """A BitNet, Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE model.

    Threads may share one, and their requests are batched together.
    """

    def __init__(
        self,
        native: _core.Model,
        tokenizer: Tokenizer | str,
        sampling_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(native, _core.Model):
            raise TypeError("make a Model with Model.load")
        self._native = native
        self._preparer = Preparer(native, tokenizer)
        self._info = native.info()
        self._sampling_defaults = sampling_defaults or {}
        self._driver = Driver()

    @classmethod
    def load(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        device: object = "auto",
        dtype: str = "auto",
        revision: str | None = None,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        quantize: str | None = None,
        max_batch: int | None = None,
        threads: int | None = None,
        screen_head: bool = True,
        batch_invariant: bool = False,
        draft: str | None = None,
    ) -> Model:
        """Loads safetensors or GGUF, from disk or from the Hugging Face hub.

        Args:
            folder_or_hub_id: A folder, a .gguf file, "owner/repo", or "owner/repo:name", where
                name is a GGUF file's name or part of it.
            device: "cpu", "cuda" or "cuda:N". "auto" takes the first GPU if there is one.
            dtype: "f32", "bf16" or "f16", for the activations and the cache. "auto" is f32 over a
                bf16 cache on the CPU, and bf16 on the GPU.
            revision: A branch, tag or commit on the hub.
            max_context: The longest sequence. By default the model's, or what the cache holds.
            cache_bytes: The size of the KV cache.
            quantize: "int8" or "int4" rounds the dense matrices to integer weights as they load.
            max_batch: The most requests in one step. By default 512 on the GPU and 128 on the CPU.
            threads: The CPU threads that run the model.
            screen_head: Keep a 4-bit copy of a large head, and compute exact logits only for the
                tokens that it shows can be drawn.
            batch_invariant: Make a request's tokens independent of the other requests on the GPU
                too, as they always are on the CPU.
            draft: "lookup" turns on speculative decoding, with guesses from the text so far.
        """
        if dtype not in _DTYPES:
            raise ValueError(f'dtype must be "auto", "f32", "bf16" or "f16", got {dtype!r}')
        if quantize not in _QUANTIZE:
            raise ValueError(f'quantize must be "int8", "int4" or None, got {quantize!r}')
        if draft not in (None, "lookup"):
            raise ValueError(f'draft must be "lookup" or None, got {brief(draft)}')
        index = None if device == "auto" else device_index(device)
        if max_context is not None:
            max_context = integer("max_context", max_context, least=1)
        if cache_bytes is not None:
            cache_bytes = integer("cache_bytes", cache_bytes)
        if max_batch is not None:
            max_batch = integer("max_batch", max_batch, least=1, most=4096)
        if threads is not None:
            threads = integer("threads", threads, least=1, most=4096)
        screen_head = _flag("screen_head", screen_head)
        batch_invariant = _flag("batch_invariant", batch_invariant)
        path = find_model(folder_or_hub_id, revision)
        metadata = _core.gguf_metadata(file) if (file := _core.find_gguf(path)) else None
        tokenizer = _read_tokenizer(path, metadata)  # A bad one fails before the weights are read.
        with loading_bar() as progress:
            native = _core.load_model(
                path,
                index,
                _DTYPES[dtype],
                max_context,
                cache_bytes,
                _QUANTIZE[quantize],
                max_batch,
                threads or 0,
                screen_head,
                batch_invariant,
                draft is not None,
                [] if isinstance(tokenizer, str) else tokenizer.stop_tokens,
                progress,
            )
        if is_writable(sys.stderr):
            for line in native.warnings().splitlines():
                warnings.warn(line, stacklevel=2)
        return cls(native, tokenizer, read_sampling_defaults(path, metadata))

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling options that the model's files recommend, as keywords for `generate`."""
        return dict(self._sampling_defaults)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        tools: Tools | None = None,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        sanitize_control_tokens: bool | None = None,
    ) -> list[int]:
        """The token ids that `generate` makes of a prompt. They need not fit the context."""
        return self._preparer.encode(prompt, ChatOptions.among(locals()), None)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of the tokens, with any special ones spelled out."""
        tokenizer = self._preparer.needed_tokenizer("detokenize")
        return tokenizer.decode(self._preparer.token_ids(token_ids, None), special_tokens=True)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, `[len, vocab]`, through the same kernels as generation."""
        ids = self._preparer.token_ids(token_ids, self._info["max_context"])
        out = np.empty((len(ids), self._info["vocab"]), np.float32)
        self._native.logits(ids, out)
        return out

    def score(self, sequences: Iterable[Prompt]) -> list[NDArray[np.float32]]:
        """For each sequence, the natural log of the probability of every token after the first.

        Args:
            sequences: A list. Each is a string, a list of chat messages or a list of token ids.
        """
        sequences = listed("sequence", sequences)
        encoded = self._preparer.encode_all(
            "sequence", sequences, [ChatOptions()] * len(sequences), reply=False
        )
        return [np.array(row, np.float32) for row in self._native.score(encoded)]

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: PerPrompt[int] = 128,
        temperature: PerPrompt[float] = 0.0,
        top_k: PerPrompt[int] = 0,
        top_p: PerPrompt[float] = 1.0,
        seed: PerPrompt[int | None] = None,
        stop: PerPrompt[str | Iterable[str]] = (),
        ignore_eos: PerPrompt[bool] = False,
        min_p: PerPrompt[float] = 0.0,
        repetition_penalty: PerPrompt[float] = 1.0,
        presence_penalty: PerPrompt[float] = 0.0,
        frequency_penalty: PerPrompt[float] = 0.0,
        logit_bias: PerPrompt[Mapping[int, float] | None] = None,
        stop_token_ids: PerPrompt[Collection[int] | None] = None,
        n: PerPrompt[int] = 1,
        logprobs: PerPrompt[int | None] = None,
        prompt_logprobs: PerPrompt[int | None] = None,
        json_schema: PerPrompt[dict[str, Any] | str | None] = None,
        regex: PerPrompt[str | None] = None,
        grammar: PerPrompt[str | None] = None,
        tools: PerPrompt[Tools | None] = None,
        tool_choice: PerPrompt[ToolChoice | None] = None,
        chat_template: PerPrompt[str | None] = None,
        template_args: PerPrompt[Mapping[str, Any] | None] = None,
        continue_final_message: PerPrompt[bool] = False,
        split_reasoning: PerPrompt[bool] = False,
        sanitize_control_tokens: PerPrompt[bool | None] = None,
    ) -> list[Completion]:
        """Continues each prompt, many at a time. Returns the results in the same order.

        Any option may be a `trine.Each`, with one value for each prompt.

        Args:
            prompts: A list. Each is a string, a list of chat messages or a list of token ids.
            temperature: 0 always takes the likeliest token.
            top_k, top_p: Keep only the likeliest tokens; 0 and 1.0 keep all.
            seed: Result j draws with `seed + j`.
            stop: Strings that end the text, and are left out of it.
            ignore_eos: Go on past the model's stop tokens.
            min_p: Keep only the tokens with at least this share of the likeliest's probability.
            repetition_penalty: Above 1, it weakens the tokens of the prompt and of the answer.
            presence_penalty, frequency_penalty: These are taken from the logit of a token that the
                answer holds: the first once, and the second for each time.
            logit_bias: Numbers to add to the logits of some tokens.
            stop_token_ids: More tokens that end the answer, even with `ignore_eos`.
            n: The number of samples. Result `prompt * n + i` is a prompt's sample i.
            logprobs, prompt_logprobs: Ask for the log-probabilities of the new tokens, or of the
                prompt's, each with so many alternatives, from 0 to 20.
            json_schema, regex, grammar: What the answer must match. A grammar is Lark or GBNF.
            tools: The JSON schemas of functions that a chat may call. Calls are taken out of the
                text, and into `tool_calls`.
            tool_choice: "auto"; "none" to look for no calls; "required" to force one or more; or
                `{"type": "function", "function": {"name": name}}` to force one of that tool.
            chat_template: A Jinja template to use in place of the model's.
            template_args: More variables for the template, such as `enable_thinking`.
            continue_final_message: Go on with the chat's last message, and start no new one.
            split_reasoning: Take a leading `<think>` block out of the text, and into `reasoning`.
            sanitize_control_tokens: Read control tokens that a chat's messages quote as plain
                text. By default the model's tokenizer settings decide.
        """
        with self._start(prompts, locals()) as job:
            return list(job.completions())

    async def agenerate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: PerPrompt[int] = 128,
        temperature: PerPrompt[float] = 0.0,
        top_k: PerPrompt[int] = 0,
        top_p: PerPrompt[float] = 1.0,
        seed: PerPrompt[int | None] = None,
        stop: PerPrompt[str | Iterable[str]] = (),
        ignore_eos: PerPrompt[bool] = False,
        min_p: PerPrompt[float] = 0.0,
        repetition_penalty: PerPrompt[float] = 1.0,
        presence_penalty: PerPrompt[float] = 0.0,
        frequency_penalty: PerPrompt[float] = 0.0,
        logit_bias: PerPrompt[Mapping[int, float] | None] = None,
        stop_token_ids: PerPrompt[Collection[int] | None] = None,
        n: PerPrompt[int] = 1,
        logprobs: PerPrompt[int | None] = None,
        prompt_logprobs: PerPrompt[int | None] = None,
        json_schema: PerPrompt[dict[str, Any] | str | None] = None,
        regex: PerPrompt[str | None] = None,
        grammar: PerPrompt[str | None] = None,
        tools: PerPrompt[Tools | None] = None,
        tool_choice: PerPrompt[ToolChoice | None] = None,
        chat_template: PerPrompt[str | None] = None,
        template_args: PerPrompt[Mapping[str, Any] | None] = None,
        continue_final_message: PerPrompt[bool] = False,
        split_reasoning: PerPrompt[bool] = False,
        sanitize_control_tokens: PerPrompt[bool | None] = None,
    ) -> list[Completion]:
        """The same as `generate`, for asyncio. Cancelling the task cancels its requests."""
        watch = await self._watch(prompts, dict(locals()), wants_text=False)
        await watch.wait()
        watch.check()
        return list(watch.job.completions())

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        stop_token_ids: Collection[int] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        json_schema: dict[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        split_reasoning: bool = False,
        sanitize_control_tokens: bool | None = None,
    ) -> Stream:
        """Yields one prompt's continuation as text, in whole characters. See `generate`.

        The iterator has `close()`, which cancels the request, and `completion` once it has ended.
        """
        self._preparer.needed_tokenizer("stream")
        return Stream(self._start([prompt], locals()))

    def astream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        stop_token_ids: Collection[int] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        json_schema: dict[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        split_reasoning: bool = False,
        sanitize_control_tokens: bool | None = None,
    ) -> AsyncStream:
        """The same as `stream`, for `async for`. The request starts at the first read."""
        self._preparer.needed_tokenizer("astream")
        start = functools.partial(self._watch, [prompt], dict(locals()), wants_text=True)
        return AsyncStream(start)

    def _start(self, prompts: Iterable[Prompt], options: Mapping[str, Any]) -> Job:
        """Queues the prompts. `options` holds those of `generate` by name, and may hold others."""
        return Job(self._native, self._preparer.prepare(prompts, options))

    async def _watch(
        self, prompts: Iterable[Prompt], options: Mapping[str, Any], *, wants_text: bool
    ) -> Watch:
        # Templates and tokenizers would block the loop. Nothing is queued until they are done, so
        # a task that is cancelled meanwhile leaves nothing behind.
        groups = await asyncio.to_thread(self._preparer.prepare, prompts, options)
        return self._driver.watch(Job(self._native, groups), wants_text=wants_text)
