"""The bodies of OpenAI's responses."""

from dataclasses import dataclass
from typing import Generic, TypeVar

Choice = TypeVar("Choice")


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class Completion(Generic[Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None


@dataclass
class TextLogprobs:
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


@dataclass
class TextChoice:
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None


@dataclass
class Rival:
    token: str
    logprob: float
    bytes: list[int]


@dataclass
class ChatToken(Rival):
    top_logprobs: list[Rival]


@dataclass
class ChatLogprobs:
    content: list[ChatToken]
    refusal: None = None


@dataclass
class ChatChoice:
    index: int
    message: dict[str, str]
    logprobs: ChatLogprobs | None
    finish_reason: str | None


@dataclass
class ChatDelta:
    index: int
    delta: dict[str, str]
    logprobs: ChatLogprobs | None
    finish_reason: str | None


@dataclass
class Embedding:
    index: int
    embedding: list[float] | str
    object: str = "embedding"


@dataclass
class Embeddings:
    model: str
    data: list[Embedding]
    usage: Usage
    object: str = "list"


@dataclass
class ModelCard:
    id: str
    created: int
    object: str = "model"
    owned_by: str = "pentode"


@dataclass
class ModelList:
    data: list[ModelCard]
    object: str = "list"
