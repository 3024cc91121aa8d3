"""Register tiles: a few rows of activations times one block of a panel.

Activations are rewritten once, as a record for each block of 32, in the form that a tile's multiplier wants.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

from pentode.backends.cpu.ir import F32, Value, Variable, constant, pinned
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.panels import VECTORS, Block, CodedPanels, DensePanels, Panels, StagedPanels
from pentode.backends.cpu.pointer import Pointer
from pentode.formats import BLOCK

Sums = list[list[Variable]]  # [row][vector]

_CHAIN = 8  # columns that are summed one after another. Short chains overlap, which hides the adder's latency.


@dataclass(frozen=True)
class Tile(ABC):
    panels: Panels
    isa: Isa
    sums_in_memory = False

    @property
    @abstractmethod
    def height(self) -> int:
        """The most rows whose sums fit in registers."""

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @abstractmethod
    def write_record(self, values: Value, record: Pointer) -> None: ...

    @abstractmethod
    def accumulate(self, block: Block, records: list[Pointer], sums: Sums) -> None: ...

    @property
    @abstractmethod
    def staging(self) -> DensePanels | StagedPanels | None:
        """With many rows, the form to decode each panel into first, if that is quicker."""


def float_tile_height(isa: Isa) -> int:
    # Without a fused multiply-add, products need registers too.
    return 4 if isa.is_portable else 6 if isa.registers == 16 else 8


def rank_one_update(sums: Sums, scalars: Iterable[Value], vectors: list[Value]) -> None:
    for row_sums, scalar in zip(sums, scalars, strict=True):
        for total, vector in zip(row_sums, vectors, strict=True):
            total.value = pinned(fma(scalar, vector, total.value))


def zero_sums(rows: int, lanes: int, in_memory: bool = False) -> Sums:
    return [[Variable(constant(0, F32, lanes), in_memory) for _ in range(VECTORS)] for _ in range(rows)]


class FloatTile(Tile):
    """Float activations times weights of any format."""

    record_bytes = 4 * BLOCK

    @property
    def height(self) -> int:
        return float_tile_height(self.isa)

    def write_record(self, values: Value, record: Pointer) -> None:
        record.view(F32).store(values)

    def accumulate(self, block: Block, records: list[Pointer], sums: Sums) -> None:
        inputs = [record.view(F32) for record in records]
        if isinstance(self.panels, CodedPanels):
            for group in range(self.panels.format.groups):
                self._accumulate_group(self.panels, block, group, inputs, sums)
            return
        for column, weights in self.panels.values(block):
            rank_one_update(sums, (row[column] for row in inputs), weights)

    def _accumulate_group(
        self, panels: CodedPanels, block: Block, group: int, inputs: list[Pointer], sums: Sums
    ) -> None:
        """With few rows to share it, scaling each weight would be much of the work: scale the sum instead."""
        size, dots = panels.format.group, zero_sums(len(inputs), self.isa.lanes)
        columns = panels.float_codes(block, group)
        for _ in range(0, size, _CHAIN):
            chains = zero_sums(len(inputs), self.isa.lanes)
            for column, codes in islice(columns, _CHAIN):
                rank_one_update(chains, (row[column] for row in inputs), codes)
            for dot, part in zip(chain(*dots), chain(*chains), strict=True):
                dot.value += part.value
        input_sums, scales = [(row + group * size).load(size).sum() for row in inputs], panels.scales(block, group)
        for row_sums, row_dots, input_sum in zip(sums, dots, input_sums, strict=True):
            for total, dot, scale in zip(row_sums, row_dots, scales, strict=True):
                total.value = fma(dot.value - input_sum * panels.zero, scale, total.value)
        if minima := panels.minima(block, group):
            rank_one_update(sums, input_sums, minima)

    @property
    def staging(self) -> DensePanels | None:
        expanded = DensePanels(self.isa.lanes, F32)
        return None if self.panels == expanded else expanded
