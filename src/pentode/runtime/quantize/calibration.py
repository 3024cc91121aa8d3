"""Rounds a checkpoint's layers in the order that they run, each against the inputs that it will really get.

The network's plan runs twice, side by side: with the original weights, and with those rounded so far. Only one
matrix's floats and statistics are held at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.backends.twin.layers import normed
from pentode.core.errors import ArgumentError
from pentode.formats import WritableFormat
from pentode.formula.epilogues import reads_residual
from pentode.ir.plan import Embed, Linear
from pentode.runtime.files.stored import format_of
from pentode.runtime.language_pair import LanguagePair
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import BY_TOKEN
from pentode.runtime.quantize.compensation import compensated_blocks
from pentode.runtime.quantize.convert import formats_in_file, require_sound
from pentode.runtime.quantize.lazy_network import LazyNetwork
from pentode.runtime.quantize.objective import Residual, objective_of
from pentode.runtime.quantize.samples import samples_of


def calibrated_blocks(
    checkpoint: Checkpoint, prompts: list[list[int]], languages: LanguagePair, quant: WritableFormat, backend: Backend
) -> Iterator[tuple[str, Tensor]]:
    """The name and canonical bytes of each matrix that can be in blocks, but for the embedding and the head."""
    for name, tensor in checkpoint.tensors.items():
        if format_of(tensor) == quant and name not in BY_TOKEN:
            cure = "calibrate from the original weights"
            raise ArgumentError(f"{checkpoint.where} has {name} already in {quant.name}: {cure}")
    require_sound(checkpoint, quant)
    samples = samples_of(checkpoint, prompts, languages, backend)
    network, formats = LazyNetwork(checkpoint, backend.device), formats_in_file(checkpoint, quant)
    for exact, rounded in zip(network.plan(*samples), network.plan(*samples), strict=True):
        if isinstance(exact, Embed) and isinstance(rounded, Embed):
            rows = backend.lay_out(network.embedded(exact).to(backend.device), torch.float32)
            in_order = torch.arange(rows.rows, dtype=torch.int32, device=backend.device)
            backend.compile([replace(step, table=rows, ids=in_order) for step in (exact, rounded)])()
        elif isinstance(exact, Linear) and isinstance(rounded, Linear):
            weights, parts = network.values(exact.weight), network.parts(exact.weight)
            if isinstance(stored_as := formats[next(iter(parts))], WritableFormat):
                blocks = _round_and_run(backend, weights, exact, rounded, stored_as).cpu()
                yield from ((name, blocks[rows]) for name, rows in parts.items())
            else:
                _run(backend, weights, exact, rounded)
        else:
            backend.compile([exact, rounded])()


def _round_and_run(backend: Backend, weights: Tensor, exact: Linear, rounded: Linear, quant: WritableFormat) -> Tensor:
    residual = Residual(exact.out - rounded.out, exact.out) if reads_residual(exact.epilogue) else None
    _run(backend, weights, exact)
    inputs = normed(exact.x, exact.norm), normed(rounded.x, rounded.norm)
    blocks = compensated_blocks(*objective_of(weights, *inputs, residual), quant)
    _run(backend, quant.decode(blocks), rounded)
    return blocks


def _run(backend: Backend, weights: Tensor, *steps: Linear) -> None:
    matrix = backend.lay_out(weights, torch.float32)
    backend.compile([replace(step, weight=matrix) for step in steps])()
