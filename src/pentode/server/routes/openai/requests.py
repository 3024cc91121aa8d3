"""The bodies of OpenAI's requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from pentode.server.bodies import ANY, Body, GenerationBody, Inputs, LanguageBody, Many
from pentode.server.errors import HttpError

Rivals = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    neutral: ClassVar = {"include_obfuscation": (False,)}


class SharedRequest(GenerationBody):
    model: str | None = None
    max_tokens: int | None = None
    n: int | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    synonyms: ClassVar = {"max_tokens": "max_new_tokens", "n": "num_return_sequences"}
    neutral: ClassVar = {"frequency_penalty": (0,), "presence_penalty": (0,), "user": ANY}

    def options(self) -> tuple[dict[str, Any], dict[str, str]]:
        options, fields = super().options()
        if options.get("top_k") == -1:  # vLLM's way to turn it off
            options["top_k"] = 0
        if self.logit_bias:
            if "sequence_bias" in options:
                raise HttpError(400, "give logit_bias or sequence_bias, not both", "logit_bias")
            options["sequence_bias"] = {(int(id),): bias for id, bias in self.logit_bias.items()}
            fields["sequence_bias"] = "logit_bias"
        return options, fields


class CompletionRequest(SharedRequest):
    prompt: Inputs
    logprobs: Rivals | None = None
    best_of: int | None = None
    neutral: ClassVar = {**SharedRequest.neutral, "echo": (False,), "suffix": ("",)}


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Many[TextPart]
    neutral: ClassVar = {"name": ANY, "tool_calls": ([],), "annotations": ([],)}

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class ChatRequest(SharedRequest):
    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Rivals = 0

    synonyms: ClassVar = {**SharedRequest.synonyms, "max_completion_tokens": "max_new_tokens"}
    neutral: ClassVar = {
        **SharedRequest.neutral,
        **dict.fromkeys(("metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"), ANY),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }


class EmbeddingRequest(LanguageBody):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: str | None = None
    normalize: bool | None = None
    max_input_tokens: int | None = None
    neutral: ClassVar = {"user": ANY}
