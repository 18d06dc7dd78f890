"""The bodies of requests: reading them, checking them, and turning them into the engine's options.

A field that is not known here might change the answer, so it is refused. The engine checks what
only it can, such as token ids and schemas.
"""

import json
import sys
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from starlette.requests import Request

from trine._serve import limits
from trine._serve.errors import ApiError, to_json
from trine._text.untrusted import brief, quote

# These cannot change an answer. The server has one model, and each answer names it.
_HARMLESS = {
    "cache_prompt",
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These are not supported, but clients often send the value that asks for nothing.
_NEUTRAL = {
    "add_generation_prompt": True,
    "best_of": 1,
    "echo": False,
    "functions": [],
    "include_stop_str_in_output": False,
    "min_tokens": 0,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}
_ROLES = ("system", "developer", "user", "assistant", "tool")

Count = Annotated[int, Field(ge=0, lt=2**63)]
Alternatives = Annotated[int, Field(ge=0, le=limits.ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Pattern = Annotated[str, Field(max_length=limits.SCHEMA_CHARACTERS)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
TokenIds = Annotated[list[int], Field(fail_fast=True, max_length=limits.TOKENS)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Biases = Annotated[dict[Annotated[int, Field(strict=False)], Bias], Field(fail_fast=True)]


def _check_schema_size(value: Any) -> None:
    if len(to_json(value)) > limits.SCHEMA_CHARACTERS:
        raise ValueError(f"its JSON is past the limit of {limits.SCHEMA_CHARACTERS} characters")


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        """A null counts as absent."""
        if not isinstance(given, dict):
            raise ValueError(f"it must be a JSON object, got {brief(given)}")
        known = cls.model_fields
        fields = {name: value for name, value in given.items() if value is not None}
        for name, value in fields.items():
            if not (name in known or name in _HARMLESS or value == _NEUTRAL.get(name)):
                allowed = f", except as {to_json(_NEUTRAL[name])}" if name in _NEUTRAL else ""
                message = f"{name[:100]} is not supported{allowed}"
                raise ApiError(400, message, name[:100], "unsupported_parameter")
        return fields


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # OpenAI pads its events with a field that clients ignore.


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "ResponseFormat":
        has_schema = isinstance((self.json_schema or {}).get("schema"), dict)
        if (self.type == "json_schema") != has_schema:
            raise ValueError('the type "json_schema" and json_schema.schema go together')
        _check_schema_size(self.json_schema)
        return self

    def enforced(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return dict(self.json_schema["schema"])
        return {"type": "object"} if self.type == "json_object" else None


class Sampling(_Fields):
    """The fields that both kinds of completion have."""

    prompt_field: ClassVar[str]

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.SAMPLES)] = 1
    max_tokens: Count = sys.maxsize
    max_completion_tokens: Count | None = None
    seed: int = -1
    stop: Annotated[list[Stop], Field(max_length=limits.STOPS, fail_fast=True)] = []
    response_format: ResponseFormat | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    # The engine takes the rest as they are.
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    regex: Pattern | None = None
    grammar: Pattern | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        """Some clients send an empty string for no stop string."""
        listed = [stop] if isinstance(stop, str) else stop
        return [text for text in listed if text != ""] if isinstance(listed, list) else listed

    @property
    def echoes(self) -> bool:
        return False

    @property
    def most_tokens(self) -> int:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def options(self) -> dict[str, Any]:
        """The keywords for `Model.generate`. Those that the client left out are absent."""
        options = {
            "n": self.n,
            "max_tokens": self.most_tokens,
            # In llama.cpp and vLLM, -1 means a random seed, and no limit for top_k.
            "seed": None if self.seed == -1 else self.seed % 2**63,
            "top_k": self.top_k and max(self.top_k, 0),
            # In OpenAI's API, a top_p of 0 keeps the likeliest token alone.
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "stop": self.stop,
            "json_schema": self.response_format and self.response_format.enforced(),
            "temperature": self.temperature,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "regex": self.regex,
            "grammar": self.grammar,
        }
        return {name: value for name, value in options.items() if value is not None}


class Chat(_Fields):
    """The fields that shape a chat's prompt."""

    messages: Annotated[Objects, Field(min_length=1)]
    tools: Objects | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_vllms_flag(cls, given: Any) -> Any:
        """vLLM's clients have to switch the generation prompt off to continue a message."""
        if isinstance(given, dict) and given.get("continue_final_message"):
            return given | {"add_generation_prompt": None}
        return given

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, message in enumerate(messages):
            # Templates build control tokens from the role, so it cannot be any text.
            if (role := message.get("role")) not in _ROLES:
                roles = ", ".join(_ROLES)
                raise ValueError(
                    f"the role of message {index} is {brief(role)}, not one of {roles}"
                )
            if not isinstance(content := message.get("content"), str | list | None):
                raise ValueError(f"the content of message {index} is not text: {brief(content)}")
            for name in ("audio", "function_call"):
                if message.get(name) is not None:
                    raise ValueError(f"message {index} has {name}, which is not supported")
            if content is None:
                message["content"] = ""
        return messages

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        _check_schema_size(tools)
        for tool in tools:
            if tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
                raise ValueError(f'each needs the type "function" and a function: {brief(tool)}')
        return tools

    def chat_options(self) -> dict[str, Any]:
        return {
            "tools": self.tools,
            "template_args": self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
            "sanitize_control_tokens": True,
        }


class ChatBody(Sampling, Chat):
    prompt_field = "messages"

    tool_choice: Any = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return {
            **super().options(),
            **self.chat_options(),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "split_reasoning": True,
            "logprobs": self.alternatives,
        }


class TextBody(Sampling):
    prompt_field = "prompt"

    prompt: list[Any]
    max_tokens: Count = 16
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        return self.prompt

    @property
    def echoes(self) -> bool:
        return self.echo

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, given: Any) -> list[Any]:
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_several else [given]
        if len(prompts) > limits.CHOICES:
            raise ValueError(f"{len(prompts)} prompts are past the limit of {limits.CHOICES}")
        for prompt in prompts:
            is_ids = isinstance(prompt, list) and {*map(type, prompt)} == {int}
            if not (is_ids or isinstance(prompt, str)):
                raise ValueError(f"each must be a string or a list of token ids: {brief(prompt)}")
        return list(prompts)

    def options(self) -> dict[str, Any]:
        options = super().options() | {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None:
            options["prompt_logprobs"] = self.logprobs
            # Scoring clients ask for one token and drop the last entry. A stop token has no entry,
            # so they would drop the last token of the prompt.
            if self.most_tokens == 1:
                options["ignore_eos"] = True
        return options


class TokenizeText(_Fields):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(_Fields):
    tokens: TokenIds


async def read_json(request: Request) -> Any:
    too_large = ApiError(413, f"the body is past the limit of {limits.BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > limits.BODY_BYTES:
            raise too_large
    try:
        return json.loads(data)
    except (RecursionError, ValueError) as error:
        raise ApiError(400, f"the body is not valid JSON: {quote(error)}") from None


_Body = TypeVar("_Body", bound=_Fields)


def checked(kind: type[_Body], given: Any) -> _Body:
    try:
        return kind.model_validate(given)
    except RecursionError:
        raise ApiError(400, "the body nests too deeply") from None
    except pydantic.ValidationError as errors:
        error = errors.errors(include_url=False, include_input=False)[0]
        path = ".".join(map(str, error["loc"]))[:100]
        message = error["msg"].removeprefix("Value error, ")
        param = str(error["loc"][0]) if path else None
        raise ApiError(400, f"{path or 'the body'}: {message}", param) from None
