"""A plan's decoder layers as a flow of values, in which every step's result has a place of its own."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pentode.formula import epilogues
from pentode.ir.plan import DecodeAttention, Embed, Linear, Plan
from pentode.ir.slots import Slots


class Node(NamedTuple):
    """The places are columns of one long row for each slot, which starts with the residual stream as it enters."""

    step: Linear | DecodeAttention
    input: int
    second: int  # the new keys and values, if it reads any
    out: int


@dataclass(frozen=True)
class Run:
    """The steps from a plan's first matmul to the last that writes that matmul's input, the residual stream."""

    before: Plan  # only lookups, which can run again if the driver refuses the launch after them
    nodes: list[Node]
    after: Plan
    residual: Tensor
    slots: Slots

    @property
    def columns(self) -> int:
        return self.nodes[-1].out + self.residual.shape[1]

    @classmethod
    def within(cls, plan: Plan) -> "Run | None":
        """None unless those steps are one position of some slots, and the residual is all that enters and leaves."""
        matmuls = {place: step for place, step in enumerate(plan) if isinstance(step, Linear)}
        attentions = [step for step in plan if isinstance(step, DecodeAttention)]
        if not matmuls or not attentions or any(step.slots is not attentions[0].slots for step in attentions):
            return None
        residual, first = matmuls[min(matmuls)].x, min(matmuls)
        if not all(isinstance(step, Embed) for step in plan[:first]):
            return None
        end = 1 + max((place for place, step in matmuls.items() if step.out is residual), default=-1)
        if residual.dtype != torch.float32 or not (nodes := _nodes(plan[first:end], residual)):
            return None
        passing = {id(node.step.out.untyped_storage()) for node in nodes if node.step.out is not residual}
        later = (x for step in plan[end:] for x in vars(step).values() if isinstance(x, Tensor))
        if any(id(x.untyped_storage()) in passing for x in later):
            return None
        return cls(plan[:first], nodes, plan[end:], residual, attentions[0].slots)


def _nodes(steps: Plan, residual: Tensor) -> list[Node] | None:
    written, nodes = [(residual, 0)], list[Node]()
    for step in steps:
        if isinstance(step, Linear) and epilogues.reads_residual(step.epilogue) == (step.out is residual):
            reads = step.x, step.x
        elif isinstance(step, DecodeAttention):
            reads = step.queries, step.queries if step.new_kv is None else step.new_kv
        else:
            return None
        first, second = (_place_of(x, written) for x in reads)
        if first is None or second is None:
            return None
        last, place = written[-1]
        nodes.append(Node(step, first, second, place + last.shape[1]))
        written.append((step.out, nodes[-1].out))
    return nodes


def _place_of(x: Tensor, written: list[tuple[Tensor, int]]) -> int | None:
    """None unless one step wrote all of it."""
    for out, place in reversed(written):
        start = int(x.storage_offset() - out.storage_offset())
        if x.untyped_storage() is out.untyped_storage() and -x.shape[1] < start < out.shape[1]:
            return place + start if 0 <= start <= out.shape[1] - x.shape[1] and x.stride() == out.stride() else None
    return None
