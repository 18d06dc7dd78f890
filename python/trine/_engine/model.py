"""The engine as Python sees it: text in and out. Decoding and sampling are native."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trine import _core
from trine._engine.hub import find_model
from trine._engine.request import Completion, Job, Request
from trine._ops.device import device_index
from trine._progress import loading_bar
from trine._streams import is_writable
from trine._text.chat import encode_chat
from trine._text.detokenizer import Detokenizer
from trine._text.folder_tokenizer import folder_tokenizer
from trine._text.gguf_tokenizer import gguf_tokenizer
from trine._text.long_text import TooLongError
from trine._text.stops import Stops
from trine._text.tokenizer import NoTokenizerError, Tokenizer
from trine._text.untrusted import brief

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]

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


def _read_tokenizer(path: Path) -> Tokenizer | str:
    """The model's tokenizer, or the reason why it has none."""
    try:
        if (file := _core.find_gguf(path)) is None:
            return folder_tokenizer(path)
        return gguf_tokenizer(_core.gguf_metadata(file), str(file))
    except NoTokenizerError as reason:
        return str(reason)


class Model:
    """A BitNet, Llama, Mistral, Qwen2 or Qwen3 model.

    Threads may share one, and their requests are batched together.
    """

    def __init__(self, native: _core.Model, tokenizer: Tokenizer | str) -> None:
        if not isinstance(native, _core.Model):
            raise TypeError("make a Model with Model.load")
        self._native = native
        self._tokenizer = tokenizer
        self._info = native.info()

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
        tokenizer = _read_tokenizer(path)  # A bad tokenizer fails before the weights are read.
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
        return cls(native, tokenizer)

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
        encoded = self._encode_all("sequence", sequences, {}, reply=False)
        return [np.array(row, np.float32) for row in self._native.score(encoded)]

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        sanitize_control_tokens: bool | None = None,
    ) -> list[Completion]:
        """Continues each prompt, many at a time. Returns the results in the same order.

        Args:
            prompts: A list. Each is a string, a list of chat messages or a list of token ids.
            temperature: 0 always takes the likeliest token.
            top_k, top_p: Keep only the likeliest tokens; 0 and 1.0 keep all.
            seed: Prompt i draws with `seed + i`.
            stop: Strings that end the text, and are left out of it.
            ignore_eos: Go on past the model's stop tokens.
            sanitize_control_tokens: Read control tokens that a chat's messages quote as plain
                text. By default the model's tokenizer settings decide.
        """
        with self._start(prompts, locals()) as job:
            return list(job.completions())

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
        sanitize_control_tokens: bool | None = None,
    ) -> Iterator[str]:
        """Yields one prompt's continuation as text, in whole characters. See `generate`."""
        options = dict(locals())
        self._needed_tokenizer("stream")

        def pieces() -> Iterator[str]:
            with self._start([prompt], options) as job:
                yield ""
                yield from filter(None, job.pieces())

        iterator = pieces()
        next(iterator)  # Bad arguments raise here, not at the first piece.
        return iterator

    def _start(self, prompts: Iterable[Prompt], options: Mapping[str, Any]) -> Job:
        """Queues the prompts. `options` holds those of `generate` by name, and may hold other keys.

        Only `stop` needs text. The native module reads and checks the rest.
        """
        given = options.get("stop", ())
        stop = [given] if isinstance(given, str) else list(given)
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must hold strings that are not empty, got {brief(stop)}")
        stops = Stops(stop, self._needed_tokenizer("stop").special) if stop else None
        encoded = self._encode_all("prompt", prompts, options, reply=True)
        table = None if isinstance(self._tokenizer, str) else self._tokenizer.token_bytes
        spelled = stops.stand_ins if stops else {}
        requests = [
            Request(None if table is None else Detokenizer(table, ids, spelled), stops)
            for ids in encoded
        ]
        return Job(self._native.start(encoded, dict(options)), requests)

    def _needed_tokenizer(self, what: str) -> Tokenizer:
        if isinstance(self._tokenizer, str):
            raise ValueError(f"{what} needs a tokenizer, and {self._tokenizer}")
        return self._tokenizer

    def _encode_all(
        self, kind: str, prompts: Iterable[Any], options: Mapping[str, Any], *, reply: bool
    ) -> list[list[int]]:
        if isinstance(prompts, str):
            raise TypeError(f"{kind}s must be a list of {kind}s, got a string; write [{kind}]")
        prompts = list(prompts)
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            try:
                encoded.append(self._encode(prompt, options, self._info["max_context"], reply))
            except TooLongError as error:
                which = f"{kind} {number} of {len(prompts)}: " if len(prompts) > 1 else ""
                raise ValueError(f"{which}{error}") from None
        return encoded

    def _encode(
        self, prompt: Any, options: Mapping[str, Any], context: int, reply: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            ids = self._needed_tokenizer("a text prompt").encode(prompt, context=context)
        elif isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
            raise TypeError(
                "a prompt must be a string, a list of chat messages or a list of token ids, "
                f"got {brief(prompt)}; generate and score take a list of prompts"
            )
        else:
            items = prompt if isinstance(prompt, Sized) else list(islice(prompt, context + 1))
            if not (len(items) and all(isinstance(item, Mapping) for item in items)):
                return self._token_ids(items, context)
            tokenizer = self._needed_tokenizer("a chat")
            ids = encode_chat(tokenizer, list(items), options, reply=reply, context=context)
        if len(ids) > context:
            raise TooLongError(f"{len(ids)} tokens do not fit the context of {context}")
        return ids

    def _token_ids(self, tokens: Iterable[Any], context: int) -> list[int]:
        try:
            ids = list(map(operator.index, islice(tokens, context + 1)))
        except TypeError as error:
            raise TypeError(f"token ids must be a list of integers: {error}") from None
        if len(ids) > context:
            count = len(tokens) if isinstance(tokens, Sized) else len(ids)
            raise TooLongError(f"{count} tokens do not fit the context of {context}")
        vocab = self._info["vocab"]
        for token in ids:
            if not 0 <= token < vocab:
                raise ValueError(f"token ids must be from 0 to {vocab - 1}, got {token}")
        return ids
