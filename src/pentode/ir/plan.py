"""The fused steps that a model is written in. A plan is a list of them: plain data over preallocated buffers.

Sequences are packed end to end, one token a row, so there is no padding to compute. Rows of a buffer may be any
distance apart, but each row is contiguous. Arithmetic accumulates in float32 whatever the buffers hold.
A result that only passes from one step to others of the same plan need never reach its buffer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.formats import BlockFormat, Format
from pentode.formula import Formula, epilogues
from pentode.formula.tracing import TensorType, names_of, trace
from pentode.ir.slots import Candidates, Hypotheses, Slots

RUN, RESCORED_RUNS = 32, 16  # of a `Screen`. Twice as many runs take only a third off the error in scores.


@dataclass(frozen=True)
class Matrix:
    """Weights [rows, columns] in one backend's private layout."""

    rows: int
    columns: int
    format: Format
    data: Tensor
    is_finite_float8: bool = False  # known to be, so that a kernel need not look for NaN

    @property
    def is_packed(self) -> bool:
        return isinstance(self.format, BlockFormat)

    @property
    def has_integer_codes(self) -> bool:
        return self.is_packed and not self.block_format.code_dtype

    @property
    def block_format(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format


@dataclass(frozen=True)
class Norm:
    """RMSNorm: x / sqrt(mean(x^2) + epsilon) * weight, along each row.

    With a bias it is LayerNorm, which takes the row's mean from x first and adds the bias last.
    """

    weight: Tensor  # [columns]; float32, if it is part of a Linear
    epsilon: float
    bias: Tensor | None = None  # like the weight


@dataclass(frozen=True)
class Spans:
    """Where each packed sequence lies."""

    table: Tensor  # int32 [sequences, 2]: first row and length
    longest: int  # a bound on the lengths, known to the host


@dataclass(frozen=True)
class Positions:
    """Each row's absolute position, as the vector table[indices[i]]. An index past the table reads its last row."""

    table: Tensor  # float32 [positions, width]
    indices: Tensor  # int32 [rows], with any stride
    skipped_token: int = -1  # an id that reads the last row too, wherever it is


@dataclass(frozen=True)
class Embed:
    """out[i] = norm(table[ids[i]] * scale + positions[i])"""

    table: Matrix
    ids: Tensor  # int32 [rows], with any stride
    out: Tensor
    scale: float = 1.0
    positions: Positions | None = None
    norm: Norm | None = None


@dataclass(frozen=True)
class Normalize:
    x: Tensor
    norm: Norm
    out: Tensor


@dataclass(frozen=True)
class Apply:
    """Any formula, for a part of a network that no other step fuses yet. Each result overwrites one of the tensors."""

    formula: Formula
    tensors: tuple[Tensor, ...]  # which broadcast. One that is overwritten shares no memory with another.

    @classmethod
    def of(cls, function: Callable[..., Any], *tensors: Tensor, results: int = 1) -> "Apply":
        """The function is written as for `pentode.kernel`, and its results go to its first tensors."""
        types = [TensorType(x.dtype, x.dim() > 0) for x in tensors]
        formula = trace(function, types, names_of(function, len(tensors))[:results]).formula
        if len(formula.results) > results:
            raise ArgumentError(
                f"{formula.name} has {len(formula.results)} results, and there are tensors for {results}"
            )
        return cls(formula, tensors)


@dataclass(frozen=True)
class Screen:
    """A quicker head, for the rows whose slots are IS_PLAIN. It is given only to a backend that `screens`.

    Coarser weights score every token. The head's own then score the RESCORED_RUNS runs of RUN tokens whose best coarse
    scores are highest. The other tokens keep their coarse scores, which serve only in the softmax's sum.
    """

    coarse: Matrix
    norm: Norm
    means: Tensor  # float32 [columns]. Coarse scores are norm(x) @ coarse.T + the step's own norm(x) @ means and bias.
    slots: Slots
    is_for_all: bool  # that are not done, so the whole head need not be read


@dataclass(frozen=True)
class Linear:
    """out = epilogue(norm(x) @ weight.T + bias)"""

    x: Tensor
    weight: Matrix
    out: Tensor
    norm: Norm | None = None
    epilogue: Formula = epilogues.plain
    precision: torch.dtype = torch.float32  # a backend may round both operands to this; with integer codes, to bfloat16
    fine_input: bool = False  # a backend may round the input of integer codes to blocks of 8 bits, or with this of 16
    screen: Screen | None = None
    bias: Tensor | None = None  # float32 [weight.rows]
    normed: Tensor | None = None  # float32, apart from x and out: gets norm(x), which is a post-norm layer's residual

    @property
    def may_round_input(self) -> bool:
        return self.weight.has_integer_codes and not self.fine_input

    @property
    def is_aligned(self) -> bool:
        return has_aligned_rows(self.x)


@dataclass(frozen=True)
class Attend:
    """out = softmax(queries @ keys.T * scale + bias) @ values, for each sequence and head; zero with no key to see."""

    queries: Tensor  # [rows, heads * head size], as are keys, values and out
    keys: Tensor
    values: Tensor
    out: Tensor
    heads: int
    query_spans: Spans
    key_spans: Spans
    bias: Tensor | None = None  # a `bias_line`
    causal: bool = False
    key_mask: Tensor | None = None  # float32 [key rows]: 0, or minus infinity to hide the key
    may_round: bool = False  # the operands of both matmuls to 16-bit integers, with scales that a sequence's keys share
    scale: float = 1.0


@dataclass(frozen=True)
class StoreKV:
    """kv_cache[cache_rows[i]] = new_kv[i], unless that row is negative."""

    new_kv: Tensor  # [rows, 2 * heads * head size]: keys, then values
    cache_rows: Tensor  # int32 [rows]
    kv_cache: Tensor  # of the same width


@dataclass(frozen=True)
class DecodeAttention:
    """Attention for the one new query of each slot; zero for a slot that is done.

    Without `new_kv` it is cross-attention, over the slot's span of `kv_cache`. With it, it is self-attention over the
    rows that the slot's cache indirection gives, and `new_kv` is stored in that of the slot's position. Earlier steps
    of the same plan must leave those rows and `slots` alone, so a backend may start to read them early.
    """

    queries: Tensor  # [slots, heads * head size], as is out
    kv_cache: Tensor  # [rows, 2 * heads * head size]: keys, then values
    out: Tensor
    heads: int
    slots: Slots
    new_kv: Tensor | None = None  # [slots, 2 * heads * head size]
    bias: Tensor | None = None
    beams: int = 1  # adjacent slots that have one span and are done together, so that a backend may read it once
    has_forks: bool = False  # of `Draft`, so a slot may read the rows that the slots before it store in this step
    scale: float = 1.0  # of the scores, as in `Attend`


@dataclass(frozen=True)
class Sample:
    """Apply each slot's logits processors, and find its best tokens. Ties go to the lowest id.

    A candidate's score is its log-probability under the model. For beams, as in transformers, it is that
    log-probability after the processors. Logits that are not numbers give a score of NaN.
    """

    logits: Tensor  # float32 [slots, vocabulary]
    scratch: Tensor  # the same shape
    gathered: Tensor  # more scratch, in the shape of `Slots.logprobs`
    tables: Tensor  # int32: those of every slot, after two zeros
    slots: Slots
    candidates: Candidates
    may_sample: bool = True  # without it no slot has DO_SAMPLE, and a smaller kernel will do
    has_controls: bool = True  # likewise for `SamplingParams.has_controls`


@dataclass(frozen=True)
class Advance:
    """Append each slot's first candidate."""

    candidates: Candidates
    slots: Slots


@dataclass(frozen=True)
class AdvanceBeams:
    """One round of beam search. The beams of an input are adjacent slots, and are done together.

    If too few candidates go on, the last beams keep their own past, with token 0 and a score of minus infinity.
    """

    candidates: Candidates
    slots: Slots
    beams: int
    finished: Hypotheses


Step = Embed | Normalize | Apply | Linear | Attend | StoreKV | DecodeAttention | Sample | Advance | AdvanceBeams
Plan = list[Step]


def has_aligned_rows(x: Tensor) -> bool:
    """Whether each lies in one piece of its own, on a 16-byte boundary."""
    between, along = x.stride()
    return along == 1 and between >= x.shape[1] and (x.data_ptr() | between * x.itemsize) % 16 == 0
