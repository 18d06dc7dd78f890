"""The engine as Python sees it: text in and out. Decoding and sampling are native."""

from __future__ import annotations

import asyncio
import functools
import operator
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from trine import _core
from trine._engine.driver import Driver, Watch
from trine._engine.hub import find_model
from trine._engine.job import Group, Job
from trine._engine.options import Each, options_of_each, read_sampling_defaults
from trine._engine.request import Completion, Request
from trine._engine.streams import AsyncStream, Stream
from trine._ops.device import device_index
from trine._progress import loading_bar
from trine._streams import is_writable
from trine._text.answer import AnswerSplitter
from trine._text.chat import ChatOptions, encode_chat
from trine._text.folder_tokenizer import folder_tokenizer
from trine._text.gguf_tokenizer import gguf_tokenizer
from trine._text.long_text import TooLongError
from trine._text.stops import Stops
from trine._text.tokenizer import NoTokenizerError, Tokenizer
from trine._text.untrusted import brief

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
Tools: TypeAlias = Sequence[Mapping[str, Any]]
_Value = TypeVar("_Value")
PerPrompt: TypeAlias = _Value | Each[_Value]

_DTYPES = {"auto": None, "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_QUANTIZE = {None: _core.Quantize.none, "int8": _core.Quantize.int8, "int4": _core.Quantize.int4}


def _integer(name: str, value: Any, *, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {brief(value)}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {number}")
    return number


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


def _listed(kind: str, prompts: Iterable[Any]) -> list[Any]:
    if isinstance(prompts, str | bytes):
        raise TypeError(f"{kind}s must be a list of {kind}s, got a string; write [{kind}]")
    return list(prompts)


class Model:
    """A BitNet, Llama, Mistral, Qwen2 or Qwen3 model.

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
        self._tokenizer = tokenizer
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
        """
        if dtype not in _DTYPES:
            raise ValueError(f'dtype must be "auto", "f32", "bf16" or "f16", got {dtype!r}')
        if quantize not in _QUANTIZE:
            raise ValueError(f'quantize must be "int8", "int4" or None, got {quantize!r}')
        index = None if device == "auto" else device_index(device)
        if max_context is not None:
            max_context = _integer("max_context", max_context, least=1)
        if cache_bytes is not None:
            cache_bytes = _integer("cache_bytes", cache_bytes)
        if max_batch is not None:
            max_batch = _integer("max_batch", max_batch, least=1, most=4096)
        if threads is not None:
            threads = _integer("threads", threads, least=1, most=4096)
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
        return self._encode(prompt, ChatOptions.among(locals()), None)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of the tokens, with any special ones spelled out."""
        tokenizer = self._needed_tokenizer("detokenize")
        return tokenizer.decode(self._token_ids(token_ids, None), special_tokens=True)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, `[len, vocab]`, through the same kernels as generation."""
        ids = self._token_ids(token_ids, self._info["max_context"])
        out = np.empty((len(ids), self._info["vocab"]), np.float32)
        self._native.logits(ids, out)
        return out

    def score(self, sequences: Iterable[Prompt]) -> list[NDArray[np.float32]]:
        """For each sequence, the natural log of the probability of every token after the first.

        Args:
            sequences: A list. Each is a string, a list of chat messages or a list of token ids.
        """
        sequences = _listed("sequence", sequences)
        encoded = self._encode_all(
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
        tools: PerPrompt[Tools | None] = None,
        tool_choice: PerPrompt[str | None] = None,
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
            seed: Prompt i draws with `seed + i`.
            stop: Strings that end the text, and are left out of it.
            ignore_eos: Go on past the model's stop tokens.
            tools: The JSON schemas of functions that a chat may call. Calls are taken out of the
                text, and into `tool_calls`.
            tool_choice: "auto", or "none" to look for no calls.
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
        tools: PerPrompt[Tools | None] = None,
        tool_choice: PerPrompt[str | None] = None,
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
        tools: Tools | None = None,
        tool_choice: str | None = None,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        split_reasoning: bool = False,
        sanitize_control_tokens: bool | None = None,
    ) -> Stream:
        """Yields one prompt's continuation as text, in whole characters. See `generate`.

        The iterator has `close()`, which cancels the request, and `completion` once it has ended.
        """
        self._needed_tokenizer("stream")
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
        tools: Tools | None = None,
        tool_choice: str | None = None,
        chat_template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        split_reasoning: bool = False,
        sanitize_control_tokens: bool | None = None,
    ) -> AsyncStream:
        """The same as `stream`, for `async for`. The request starts at the first read."""
        self._needed_tokenizer("astream")
        start = functools.partial(self._watch, [prompt], dict(locals()), wants_text=True)
        return AsyncStream(start)

    def _start(self, prompts: Iterable[Prompt], options: Mapping[str, Any]) -> Job:
        """Queues the prompts. `options` holds those of `generate` by name, and may hold others."""
        return Job(self._native, self._prepare(prompts, options))

    async def _watch(
        self, prompts: Iterable[Prompt], options: Mapping[str, Any], *, wants_text: bool
    ) -> Watch:
        # Templates and tokenizers would block the loop. Nothing is queued until they are done, so
        # a task that is cancelled meanwhile leaves nothing behind.
        groups = await asyncio.to_thread(self._prepare, prompts, options)
        return self._driver.watch(Job(self._native, groups), wants_text=wants_text)

    def _prepare(self, prompts: Iterable[Prompt], options: Mapping[str, Any]) -> list[Group]:
        """Reads the options that concern text. The native module reads and checks the rest."""
        prompts = _listed("prompt", prompts)
        if isinstance(options.get("stop"), Iterator):  # Several groups may read it.
            options = {**options, "stop": list(options["stop"])}
        own = options_of_each(options, len(prompts))
        if own is None:
            chat = ChatOptions.among(options)
            encoded = self._encode_all("prompt", prompts, [chat] * len(prompts), reply=True)
            return [self._group(encoded, options, chat)]
        chats = list(map(ChatOptions.among, own))
        encoded = self._encode_all("prompt", prompts, chats, reply=True)
        return list(map(self._group, ([ids] for ids in encoded), own, chats))

    def _group(
        self, prompts: list[list[int]], options: Mapping[str, Any], chat: ChatOptions
    ) -> Group:
        given = () if options.get("stop") is None else options["stop"]
        stop = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must hold strings that are not empty, got {brief(stop)}")
        stops = Stops(stop, self._needed_tokenizer("stop").special) if stop else None
        tokenizer = None if isinstance(self._tokenizer, str) else self._tokenizer
        requests = []
        for ids in prompts:
            splitter = None
            if chat.finds_calls or chat.split_reasoning:
                splitter = AnswerSplitter(self._needed_tokenizer("split_reasoning"), ids, chat)
            requests.append(Request(ids, tokenizer, stops, splitter))
        return Group(prompts, dict(options), requests)

    def _needed_tokenizer(self, what: str) -> Tokenizer:
        if isinstance(self._tokenizer, str):
            raise ValueError(f"{what} needs a tokenizer, and {self._tokenizer}")
        return self._tokenizer

    def _encode_all(
        self, kind: str, prompts: list[Any], options: Sequence[ChatOptions], *, reply: bool
    ) -> list[list[int]]:
        encoded = []
        for number, (prompt, its) in enumerate(zip(prompts, options, strict=True), 1):
            try:
                encoded.append(self._encode(prompt, its, self._info["max_context"], reply))
            except TooLongError as error:
                which = f"{kind} {number} of {len(prompts)}: " if len(prompts) > 1 else ""
                raise ValueError(f"{which}{error}") from None
        return encoded

    def _encode(
        self, prompt: Any, options: ChatOptions, context: int | None, reply: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            options.check_for_plain_prompt()
            ids = self._needed_tokenizer("a text prompt").encode(prompt, context=context)
        elif isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
            raise TypeError(
                "a prompt must be a string, a list of chat messages or a list of token ids, "
                f"got {brief(prompt)}; generate and score take a list of prompts"
            )
        else:
            items = (
                prompt
                if isinstance(prompt, Sized)
                else list(islice(prompt, context and context + 1))
            )
            if not (len(items) and all(isinstance(item, Mapping) for item in items)):
                options.check_for_plain_prompt()
                return self._token_ids(items, context)
            tokenizer = self._needed_tokenizer("a chat")
            ids = encode_chat(tokenizer, list(items), options, reply=reply, context=context)
        if context is not None and len(ids) > context:
            raise TooLongError(f"{len(ids)} tokens do not fit the context of {context}")
        return ids

    def _token_ids(self, tokens: Iterable[Any], context: int | None) -> list[int]:
        try:
            ids = list(map(operator.index, islice(tokens, context and context + 1)))
        except TypeError as error:
            raise TypeError(f"token ids must be a list of integers: {error}") from None
        if context is not None and len(ids) > context:
            count = len(tokens) if isinstance(tokens, Sized) else len(ids)
            raise TooLongError(f"{count} tokens do not fit the context of {context}")
        vocab = self._info["vocab"]
        for token in ids:
            if not 0 <= token < vocab:
                raise ValueError(f"token ids must be from 0 to {vocab - 1}, got {token}")
        return ids
