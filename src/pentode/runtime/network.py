"""All that the engine knows of a network. Its methods describe work as plans, and run nothing."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple, Protocol

from torch import Tensor

from pentode.backends.base import Backend
from pentode.ir.plan import Plan, Spans
from pentode.ir.slots import Slots


class Tokens(NamedTuple):
    """Sequences packed end to end."""

    ids: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]: within each sequence
    spans: Spans
    key_mask: Tensor | None = None  # float32 [rows]: 0, or minus infinity to hide a token from attention


class Targets(NamedTuple):
    """The decoder's inputs under teacher forcing. Those of one source are adjacent."""

    tokens: Tokens
    by_source: Spans  # the rows of each source's targets, which share its cross-attention
    sources: Spans  # each source's own rows, in the encoder or in the KV cache


class Classifier(NamedTuple):
    """A classification head, in float64 on the host: logits = output(tanh(dense(x)))."""

    dense: tuple[Tensor, Tensor]  # a weight and a bias
    output: tuple[Tensor, Tensor]
    labels: tuple[str, ...]
    problem_type: str | None


class Stack(NamedTuple):
    """The layers of the encoder or the decoder, up to its last norm."""

    plan: Plan
    states: Tensor  # [rows, width], once the plan has run
    spare: Tensor  # a buffer that the plan has then finished with


class Screening(Enum):
    """For which of a step's slots the head may be screened."""

    NONE = auto()
    SOME = auto()
    ALL = auto()


class NetworkConfig(Protocol):
    @property
    def vocabulary(self) -> int: ...
    @property
    def source_vocabulary(self) -> int: ...
    @property
    def max_tokens(self) -> int:
        """Of a source, and of an answer with its prefix."""

    @property
    def skipped_token(self) -> int:
        """One that does not count towards the positions of a source or a target; or -1."""

    @property
    def wraps_labels(self) -> bool:
        """Whether a source that is classified starts the decoder with its own last token."""

    @property
    def width(self) -> int: ...
    @property
    def start_token(self) -> int: ...
    @property
    def end_tokens(self) -> tuple[int, ...]: ...
    @property
    def pad_token(self) -> int: ...


class Network(ABC):
    config: NetworkConfig
    backend: Backend
    has_decoder: bool
    screens: bool  # whether it gains by `Screening`
    classifier: Classifier | None  # in place of the head
    kv_bytes: int  # of one token, over all decoder layers
    activation_bytes: int  # of one token: an estimate, with room for the backend's scratch

    @abstractmethod
    def encoder(self, source: Tokens) -> Stack: ...

    @abstractmethod
    def encoder_output(self, encoder: Stack, out: Tensor) -> Plan:
        """out: [source rows, width]"""

    @abstractmethod
    def decoder(self, targets: Targets, source: Tokens, encoder: Stack) -> Stack:
        """Every position of the targets at once, with no KV cache."""

    @abstractmethod
    def cached_decoder(self, targets: Targets, cache_rows: Tensor, kv_cache: Tensor) -> Stack:
        """The same, for sources that are in the cache. Each token's own keys and values go to its row there."""

    @abstractmethod
    def decoder_output(self, states: Tensor, out: Tensor) -> Plan:
        """What a classifier reads. out: [rows, width]"""

    @abstractmethod
    def head(self, states: Tensor, logits: Tensor) -> Plan:
        """From the decoder's states. logits: float32 [rows, vocabulary]"""

    @abstractmethod
    def kv_cache(self, rows: int) -> Tensor:
        """[decoder layers, rows, keys and values]. A row serves self-attention or cross-attention alike."""

    @abstractmethod
    def store_cross_kv(self, encoder: Stack, cache_rows: Tensor, kv_cache: Tensor) -> Plan:
        """Each source token's cross-attention keys and values go to its row of the cache, unless that is negative."""

    @abstractmethod
    def step(
        self,
        slots: Slots,
        beams: int,
        kv_cache: Tensor,
        logits: Tensor,
        screening: Screening = Screening.NONE,
        has_forks: bool = False,
    ) -> Plan:
        """One position of every slot, of which each `beams` share a source. logits: float32 [slots, vocabulary]"""
