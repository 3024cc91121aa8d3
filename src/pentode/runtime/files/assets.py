"""What a checkpoint holds besides its network."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pentode.runtime.files.sentence_modules import SentenceModules
from pentode.runtime.files.tokenizer import Tokenizer


@dataclass(frozen=True)
class Assets:
    tokenizer: Tokenizer | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)  # settings, under transformers' names
    sentence_modules: SentenceModules | None = None
