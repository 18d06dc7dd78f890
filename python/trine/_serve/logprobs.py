"""Log-probabilities, which must cover the text that a client gets and no more."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trine._engine.request import Request
from trine._text.detokenizer import Detokenizer
from trine._text.stops import Scanner, Stops
from trine._text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Entry(NamedTuple):
    token: int
    offset: int  # Where its text starts.
    logprob: float | None
    alternatives: Mapping[int, float]


class NewEntries:
    """Follows a request's tokens. It holds back those that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, request: Request, stops: Stops) -> None:
        self._request = request
        self._stand_ins = stops.stand_ins
        self._detokenizer = Detokenizer(tokenizer.token_bytes, request.prompt, stops.stand_ins)
        self._scanner = Scanner(stops.strings)
        self._held: deque[tuple[int, Entry]] = deque()  # Each with its start in the scanned text.
        self._read = 0
        # Counts of characters. A special token in a stop string is scanned, but is not in the text.
        self._scanned = self._passed = self._offset = 0
        self._has_stopped = False

    def take(self, last: bool) -> list[Entry]:
        request, first = self._request, self._read
        # The engine's thread may be appending to these lists, so they can differ in length.
        lists = request.token_ids[first:], request.logprobs[first:], request.top_logprobs[first:]
        for token, logprob, alternatives in zip(*lists, strict=False):
            self._read += 1
            self._held.append((self._scanned, Entry(token, self._offset, logprob, alternatives)))
            text = self._detokenizer.push(token, False)
            self._scanned += len(text)
            self._offset += len(text) - (token in self._stand_ins)
            passed, stop = self._scanner.push(text, False)
            self._passed += len(passed)
            self._has_stopped |= stop is not None
        taken = []
        while self._held and (self._held[0][0] < self._passed or (last and not self._has_stopped)):
            taken.append(self._held.popleft()[1])
        return taken


class Spelling:
    """Writes entries in OpenAI's two shapes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {token: name for name, token in tokenizer.special.items()}

    def prompt_entries(self, request: Request, echoed: str) -> list[Entry]:
        prompt, scores = request.prompt, request.prompt_logprobs
        # The tokenizer may have put tokens, such as a BOS, before the text that is echoed.
        before, _ = self._tokenizer.frame
        lead = self._tokenizer.decode(before, special_tokens=True)
        was_added = list(prompt[: len(before)]) == before and not echoed.startswith(lead)
        detokenizer = Detokenizer(self._tokenizer.token_bytes, [], self._special)
        entries, offset = [], -len(lead) if was_added else 0
        for token, score in zip(prompt, scores, strict=True):
            start = min(max(offset, 0), len(echoed))
            entries.append(Entry(token, start, score[token] if score else None, score or {}))
            offset += len(detokenizer.push(token, False))
        return entries

    def for_chat(self, entries: Sequence[Entry]) -> dict[str, Any]:
        content = [
            self._described(entry.token, entry.logprob or 0.0)
            | {"top_logprobs": [self._described(*other) for other in entry.alternatives.items()]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def for_text(self, entries: Sequence[Entry]) -> dict[str, Any]:
        return {
            "tokens": [self._text(entry.token) for entry in entries],
            "token_logprobs": [
                entry.logprob and max(entry.logprob, _IMPOSSIBLE) for entry in entries
            ],
            "top_logprobs": list(map(self._by_text, entries)),
            "text_offset": [entry.offset for entry in entries],
        }

    def _by_text(self, entry: Entry) -> dict[str, float] | None:
        """The alternatives and the token itself. If two have one text, the likelier is kept."""
        if entry.logprob is None:
            return None
        scores: dict[str, float] = {}
        for token, logprob in (*entry.alternatives.items(), (entry.token, entry.logprob)):
            scores.setdefault(self._text(token), max(logprob, _IMPOSSIBLE))
        return scores

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self._text(token), list(self._bytes(token))
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": data}

    def _bytes(self, token: int) -> bytes:
        special = self._special.get(token)
        return self._tokenizer.token_bytes[token] if special is None else special.encode()

    def _text(self, token: int) -> str:
        """A token that holds a part of a character is spelled as OpenAI does it."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
