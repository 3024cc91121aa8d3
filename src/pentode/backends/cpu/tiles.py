"""Register tiles: a few rows of activations times one block of a panel.

Activations are rewritten once, as a record for each block of 32, in the form that a tile's multiplier wants.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from pentode.backends.cpu.ir import F32, Value, Variable, constant, pinned
from pentode.backends.cpu.isa import Isa
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.panels import VECTORS, Block, CodedPanels, DensePanels, Panels, StagedPanels
from pentode.backends.cpu.pointer import Pointer
from pentode.formats import BLOCK

Sums = list[list[Variable]]  # [row][vector]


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
        if len(records) == 1 and isinstance(self.panels, CodedPanels):
            self._accumulate_one_row(self.panels, block, records[0].view(F32), sums[0])
            return
        for column, weights in self.panels.values(block):
            rank_one_update(sums, (record.view(F32)[column] for record in records), weights)

    def _accumulate_one_row(self, panels: CodedPanels, block: Block, inputs: Pointer, sums: list[Variable]) -> None:
        """With no other row to share it, scaling each weight would be a quarter of the work: scale the sum instead."""
        for group in range(panels.format.groups):
            parts = zero_sums(4, self.isa.lanes)  # a chain for each byte of a quad, to hide the adder's latency
            for column, codes in panels.float_codes(block, group):
                rank_one_update([parts[column % 4]], [inputs[column]], codes)
            input_sum = (inputs + group * panels.format.group).load(panels.format.group).sum()
            for total, scale, *chains in zip(sums, panels.scales(block, group), *parts, strict=True):
                a, b, c, d = (chain.value for chain in chains)
                total.value = fma((a + b) + (c + d) - input_sum * panels.zero, scale, total.value)
            if minima := panels.minima(block, group):
                rank_one_update([sums], [input_sum], minima)

    @property
    def staging(self) -> DensePanels | None:
        expanded = DensePanels(self.isa.lanes, F32)
        return None if self.panels == expanded else expanded
