"""Turns the prompts and options of a call into token ids and requests."""

import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice, product
from typing import Any

from trine import _core
from trine._engine.constraints import Constraint, Grammar, Masker
from trine._engine.job import Group
from trine._engine.options import (
    has_each,
    options_of_each,
    samples_in,
)
from trine._engine.request import Request
from trine._text.answer import AnswerSplitter
from trine._text.chat import ChatOptions, encode_chat
from trine._text.grammars import grammar_for, is_constrained
from trine._text.long_text import TooLongError
from trine._text.stops import Stops
from trine._text.tokenizer import Tokenizer
from trine._text.untrusted import brief


def listed(kind: str, prompts: Iterable[Any]) -> list[Any]:
    if isinstance(prompts, str | bytes):
        raise TypeError(f"{kind}s must be a list of {kind}s, got a string; write [{kind}]")
    return list(prompts)


class Preparer:
    """`tokenizer` is the model's, or the reason why it has none. Threads may share one."""

    def __init__(self, native: _core.Model, tokenizer: Tokenizer | str) -> None:
        self._native = native
        self._tokenizer = tokenizer
        self._info = native.info()
        self._masker: Masker | None = None  # It takes a moment to make, so it waits for a need.
        self._masker_lock = threading.Lock()

    def prepare(self, prompts: Iterable[Any], options: Mapping[str, Any]) -> list[Group]:
        """Reads the options that concern text. The native module reads and checks the rest."""
        prompts = listed("prompt", prompts)
        if isinstance(options.get("stop"), Iterator):  # Several groups may read it.
            options = {**options, "stop": list(options["stop"])}
        if not has_each(options):
            chat = ChatOptions.among(options)
            # A prompt that opens a block of reasoning changes the grammar of its answer.
            if not (prompts and chat.splits_answer and is_constrained(options, chat)):
                encoded = self.encode_all("prompt", prompts, [chat] * len(prompts), reply=True)
                return [self._group(encoded, options, chat)]
        own = options_of_each(options, len(prompts))
        chats = list(map(ChatOptions.among, own))
        encoded = self.encode_all("prompt", prompts, chats, reply=True)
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
        stops = Stops(stop, self.needed_tokenizer("stop").special) if stop else None
        tokenizer = None if isinstance(self._tokenizer, str) else self._tokenizer
        samples = samples_in(options)
        grammar = None
        if is_constrained(options, chat):
            grammar = self._compile(prompts[0] if prompts else [], options, chat)
        requests = []
        for ids, _ in product(prompts, range(samples)):
            splitter = None
            if chat.splits_answer:
                splitter = AnswerSplitter(self.needed_tokenizer("split_reasoning"), ids, chat)
            constraint = None if grammar is None else Constraint(grammar)
            requests.append(Request(ids, options, tokenizer, stops, splitter, constraint))
        return Group(prompts, dict(options), grammar, requests)

    def _compile(self, prompt: list[int], options: Mapping[str, Any], chat: ChatOptions) -> Grammar:
        tokenizer = self.needed_tokenizer("constrained output")
        text, name = grammar_for(tokenizer, prompt, options, chat)
        with self._masker_lock:
            if self._masker is None:
                self._masker = Masker(tokenizer, self._info["vocab"], self._native.stop_tokens())
        return Grammar(self._masker, text, name)

    def needed_tokenizer(self, what: str) -> Tokenizer:
        if isinstance(self._tokenizer, str):
            raise ValueError(f"{what} needs a tokenizer, and {self._tokenizer}")
        return self._tokenizer

    def encode_all(
        self, kind: str, prompts: list[Any], options: Sequence[ChatOptions], *, reply: bool
    ) -> list[list[int]]:
        encoded = []
        for number, (prompt, its) in enumerate(zip(prompts, options, strict=True), 1):
            try:
                encoded.append(self.encode(prompt, its, self._info["max_context"], reply))
            except TooLongError as error:
                which = f"{kind} {number} of {len(prompts)}: " if len(prompts) > 1 else ""
                raise TooLongError(f"{which}{error}") from None
        return encoded

    def encode(
        self, prompt: Any, options: ChatOptions, context: int | None, reply: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            options.check_for_plain_prompt()
            ids = self.needed_tokenizer("a text prompt").encode(prompt, context=context)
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
                return self.token_ids(items, context)
            tokenizer = self.needed_tokenizer("a chat")
            ids = encode_chat(tokenizer, list(items), options, reply=reply, context=context)
        if context is not None and len(ids) > context:
            raise TooLongError(f"{len(ids)} tokens do not fit the context of {context}")
        return ids

    def token_ids(self, tokens: Iterable[Any], context: int | None) -> list[int]:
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
