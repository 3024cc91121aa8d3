"""A plan's decoder layers as a flow of values, in which every step's result has a place of its own."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.backends.cuda.split_matmul import has_layer_norm
from pentode.core.torch_private import tree_leaves
from pentode.formula import epilogues
from pentode.ir.plan import DecodeAttention, Embed, Linear, Plan, Step
from pentode.ir.slots import Slots


class Place(NamedTuple):
    """Columns of one long row for each slot, which starts with the residual stream as it enters."""

    start: int
    end: int
    is_wide: bool = False  # it has two columns for each value, so that it stays float32 where the others are 16 bits


class Node(NamedTuple):
    step: Linear | DecodeAttention
    input: Place
    second: Place  # any new keys and values or residual that it reads, or normalized input that it writes
    out: Place


@dataclass(frozen=True)
class Run:
    """The steps from a plan's first matmul, which reads the residual stream, to the last that adds to that.

    A step that keeps its normalized input moves the stream to that buffer.
    """

    before: Plan  # only lookups, which can run again if the driver refuses the launch after them
    nodes: list[Node]
    after: Plan
    entering: Tensor
    slots: Slots

    @property
    def leaving(self) -> Tensor:
        return self.nodes[-1].step.out

    @classmethod
    def within(cls, plan: Plan) -> "Run | None":
        """None unless those steps are one position of some slots, and the residual is all that enters and leaves."""
        matmuls = {place: step for place, step in enumerate(plan) if isinstance(step, Linear)}
        attentions = [step for step in plan if isinstance(step, DecodeAttention)]
        if not matmuls or not attentions or any(step.slots is not attentions[0].slots for step in attentions):
            return None
        entering, first = matmuls[min(matmuls)].x, min(matmuls)
        if not all(isinstance(step, Embed) for step in plan[:first]):
            return None
        end = 1 + max((place for place, step in matmuls.items() if _adds(step)), default=-1)
        if entering.dtype != torch.float32 or not (nodes := _nodes(plan[first:end], entering)):
            return None
        written = (x for step, *_ in nodes for x in (step.out, _normed(step)) if x is not None)
        passing = {id(x.untyped_storage()) for x in written} - {id(nodes[-1].step.out.untyped_storage())}
        later = (x for step in plan[end:] for x in tree_leaves(vars(step)) if isinstance(x, Tensor))
        if any(id(x.untyped_storage()) in passing for x in later):
            return None
        return cls(plan[:first], nodes, plan[end:], entering, attentions[0].slots)


def _nodes(steps: Plan, residual: Tensor) -> list[Node] | None:
    # Rounded before a LayerNorm, a row with a large mean would lose its deviations.
    is_wide = any(isinstance(step, Linear) and has_layer_norm(step) for step in steps)
    written, nodes = [(residual, _place_for(residual, 0, is_wide))], list[Node]()

    def write(x: Tensor) -> Place:
        written.append((x, place := _place_for(x, written[-1][1].end, is_wide and x is residual)))
        return place

    for step in steps:
        if isinstance(step, Linear) and _adds(step) == (step.out is residual):
            reads = step.x, residual if _adds(step) else step.x
        elif isinstance(step, DecodeAttention):
            reads = step.queries, step.queries if step.new_kv is None else step.new_kv
        else:
            return None
        first, second = (_place_of(x, written) for x in reads)
        if not first or not second or (isinstance(step, DecodeAttention) and (first.is_wide or second.is_wide)):
            return None
        if (normed := _normed(step)) is not None:
            if _adds(step) or normed.shape != residual.shape:
                return None
            residual = normed
            second = write(normed)
        nodes.append(Node(step, first, second, write(step.out)))
    return nodes


def _normed(step: Step) -> Tensor | None:
    return step.normed if isinstance(step, Linear) else None


def _adds(step: Step) -> bool:
    return isinstance(step, Linear) and epilogues.reads_residual(step.epilogue)


def _place_for(x: Tensor, start: int, is_wide: bool) -> Place:
    return Place(start, start + x.shape[1] * (2 if is_wide else 1), is_wide)


def _place_of(x: Tensor, written: list[tuple[Tensor, Place]]) -> Place | None:
    """None unless one step wrote all of it."""
    for out, place in reversed(written):
        start = int(x.storage_offset() - out.storage_offset())
        if x is out:
            return place
        if x.untyped_storage() is out.untyped_storage() and -x.shape[1] < start < out.shape[1]:
            is_inside = 0 <= start <= out.shape[1] - x.shape[1] and x.stride() == out.stride()
            return _place_for(x, place.start + start, False) if is_inside and not place.is_wide else None
    return None
