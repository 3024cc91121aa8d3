"""A checkpoint's plan without its matrices, which are read one at a time as a walk through the plan reaches them."""

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from pentode.backends.twin import TwinBackend
from pentode.formats import Format
from pentode.ir.plan import Embed, Matrix, Plan
from pentode.runtime.engine.packing import TargetGroups, packed, packed_targets, spans_of
from pentode.runtime.engine.request import Ids, Source, start_of
from pentode.runtime.files.pages import page_out
from pentode.runtime.files.stored import data_of, floats, slabs
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.models.weights import Part, load_weights


class LazyNetwork:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        is_table = checkpoint.naming.is_table
        blanks = {n: x if is_table(n) else torch.zeros(()).expand(x.shape) for n, x in checkpoint.tensors.items()}
        blank = copy(checkpoint)  # a new one would take the blank embeddings for equal
        blank.tensors = blanks
        weights = load_weights(blank, _ShapesOnly(device), None, torch.float32)
        self._network = Transformer(checkpoint.config, weights, TwinBackend(device), torch.float32, torch.float32)

    def plan(self, sources: Sequence[Ids], answers: Sequence[Ids]) -> Plan:
        """Every layer, over new buffers, without the last norm or the head. The arguments are `Samples`."""
        network = self._network
        encoder = network.encoder(source := packed(network, [*map(Source, sources)]))
        if not self._checkpoint.has_decoder:
            return encoder.plan
        each, start = len(answers) // len(sources), network.config.start_token
        inputs = [[start_of(ids, start), *ids[:-1]] for ids in answers]
        by_source = [inputs[first : first + each] for first in range(0, len(inputs), each)]
        targets = packed_targets(network, TargetGroups(by_source, spans_of([*map(len, sources)])))
        return encoder.plan + network.decoder(targets, source, encoder).plan

    def parts(self, matrix: Matrix) -> dict[str, slice]:
        """The checkpoint's matrices that were joined into this one, and their rows in it."""
        held = self._network.weights.by_name.items()
        return {name: part.rows for name, part in held if isinstance(part, Part) and part.matrix is matrix}

    def values(self, matrix: Matrix) -> Tensor:
        values = torch.empty(matrix.rows, matrix.columns, device=self._device)
        for name, rows in self.parts(matrix).items():
            stored = self._checkpoint.tensors[name]
            values[rows] = floats(stored).to(self._device)
            page_out(data_of(stored))
        return values

    def embedded(self, step: Embed) -> Tensor:
        """The rows of its table that it looks up."""
        (name,) = self.parts(step.table)
        table, ids, first = self._checkpoint.tensors[name], step.ids.cpu(), 0
        rows = torch.empty(len(ids), table.shape[1])
        for slab in slabs(table):
            inside = (first <= ids) & (ids < first + len(slab))
            rows[inside] = slab[ids[inside] - first].float()
            first += len(slab)
        page_out(data_of(table))
        return rows


class _ShapesOnly(TwinBackend):
    def encode(self, values: Tensor, stored_as: Format) -> Tensor:
        return values.to("meta")

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")
