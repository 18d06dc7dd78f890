"""Taking reasoning and tool calls out of an answer as it arrives.

The result never depends on how the text was cut into pieces, so a stream and a whole answer agree.
"""

from collections.abc import Callable
from types import SimpleNamespace

from trine._text import tool_calls
from trine._text.chat import REASONING_ENDS, ChatOptions
from trine._text.messages import tools_for_template
from trine._text.stops import Scanner
from trine._text.tokenizer import Tokenizer

# An opened block of reasoning is looked for in so many of a prompt's last tokens.
_PROMPT_ENDING = 16


def open_reasoning(tokenizer: Tokenizer, prompt: list[int], options: ChatOptions) -> str | None:
    """The tag that will end the reasoning, if the prompt has begun some."""
    if not options.continue_final_message:
        ending = tokenizer.decode(prompt[-_PROMPT_ENDING:], special_tokens=True).rstrip()
        return next((end for tag, end in REASONING_ENDS.items() if ending.endswith(tag)), None)
    # The unfinished message is what follows the last special token, other than these tags.
    tags = {*REASONING_ENDS, *REASONING_ENDS.values()}
    bounds = {index for name, index in tokenizer.special.items() if name not in tags}
    start = max((place for place, token in enumerate(prompt) if token in bounds), default=0)
    text = tokenizer.decode(prompt[start:], special_tokens=True)
    opened = (end for tag, end in REASONING_ENDS.items() if text.rfind(tag) > text.rfind(end))
    return next(opened, None)


class AnswerSplitter:
    """An answer is reasoning, then text, then calls, and may lack any of the three.

    Each state is a method that takes new text and returns what the user is to see of it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], options: ChatOptions) -> None:
        self.thoughts: list[str] = []
        """The pieces of the reasoning so far, without the white space around it."""
        self.tool_calls: list[SimpleNamespace] = []
        self._splits_reasoning = options.split_reasoning
        self._names = tools_for_template(options.tools)[1] if options.finds_calls else []
        self._opener = tool_calls.opener_in(options.template(tokenizer)) if self._names else None
        self._held: list[str] = []
        self._space: list[str] = []  # White space that is dropped if a tag comes next.
        self._scanner = Scanner([])
        self._state: Callable[[str, bool], str] = self._at_start
        self._end_tag = ""
        if end_tag := open_reasoning(tokenizer, prompt, options):
            self._begin_reasoning(end_tag)
        markers = [*REASONING_ENDS, *REASONING_ENDS.values()] if options.split_reasoning else []
        markers += tool_calls.MARKERS if self._opener else ()
        special = tokenizer.special
        self.spelled = {special[marker]: marker for marker in markers if marker in special}
        """The special tokens that it needs to see, though an answer's text leaves those out."""

    @property
    def reasoning(self) -> str | None:
        return "".join(self.thoughts) or None

    def push(self, text: str, last: bool) -> str:
        return self._state(text, last)

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _take_held(self) -> str:
        held, self._held = "".join(self._held), []
        return held

    def _at_start(self, text: str, last: bool) -> str:
        text = self._take_held() + text
        words = text.lstrip()
        self._space.append(text[: len(text) - len(words)])
        for tag, end_tag in REASONING_ENDS.items():
            if words.startswith(tag):
                self._begin_reasoning(end_tag)
                opening = self._take_space() + tag
                shown = self.push(words[len(tag) :], last)
                return shown if self._splits_reasoning else opening + shown
            if tag.startswith(words) and not last:
                self._held.append(words)
                return ""
        self._state = self._before_text
        return self.push(words, last)

    def _begin_reasoning(self, end_tag: str) -> None:
        self._state, self._end_tag, self._scanner = self._in_reasoning, end_tag, Scanner([end_tag])

    def _in_reasoning(self, text: str, last: bool) -> str:
        shown, rest = self._scanner.push(text, last)
        if self._splits_reasoning:
            self._think(shown)
            shown = ""
        elif rest is not None:
            shown += self._end_tag
        if rest is None:
            return shown
        self._state, self._held = self._before_text, []
        return shown + self.push(rest[len(self._end_tag) :], last)

    def _think(self, text: str) -> None:
        if words := text.rstrip():
            thought = self._take_held() + words
            self.thoughts.append(thought if self.thoughts else thought.lstrip())
        self._held.append(text[len(words) :])

    def _before_text(self, text: str, last: bool) -> str:
        words = text.lstrip()
        if not (self._splits_reasoning and self._end_tag):
            self._space.append(text[: len(text) - len(words)])
        if not (words or last):
            return ""
        is_json = self._names and self._opener is None and words.startswith("{")
        self._state = self._in_calls if is_json else self._in_text
        self._scanner = Scanner([self._opener] if self._opener else [])
        return self.push(words, last)

    def _in_text(self, text: str, last: bool) -> str:
        text, rest = self._scanner.push(text, last)
        words = text.rstrip() if self._opener else text
        shown = self._take_space() + words if words else ""
        self._space.append(text[len(words) :])
        if rest is not None:
            self._state = self._in_calls
            return shown + self.push(rest, last)
        return shown + self._take_space() if last else shown

    def _in_calls(self, text: str, last: bool) -> str:
        self._held.append(text)
        if not last:
            return ""
        text, self.tool_calls = tool_calls.split_calls(self._take_held(), self._opener, self._names)
        return self._take_space() + text if text else ""
