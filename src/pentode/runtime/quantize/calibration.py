"""Rounds a checkpoint's layers in the order that they run, each against the inputs that it will really get.

The network's plan runs twice, side by side: with the original weights, and with those rounded so far. Only one
matrix's floats and statistics are held at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pentode.backends.base import Backend
from pentode.backends.twin.layers import rms_norm
from pentode.core.errors import ArgumentError
from pentode.formats import BLOCK, WritableFormat
from pentode.formula.epilogues import reads_residual
from pentode.ir.plan import Embed, Linear
from pentode.runtime.files.stored import format_of
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import BY_TOKEN
from pentode.runtime.quantize.compensation import compensated_blocks
from pentode.runtime.quantize.convert import require_sound
from pentode.runtime.quantize.lazy_network import LazyNetwork
from pentode.runtime.quantize.objective import Residual, objective_of
from pentode.runtime.quantize.samples import samples_of


def calibrated_blocks(
    checkpoint: Checkpoint, prompts: list[list[int]], quant: WritableFormat, backend: Backend
) -> Iterator[tuple[str, Tensor]]:
    """The name and canonical bytes of each matrix that can be in blocks, but for the embedding and the head."""
    for name, tensor in checkpoint.tensors.items():
        if format_of(tensor) == quant and name not in BY_TOKEN:
            cure = "calibrate from the original weights"
            raise ArgumentError(f"{checkpoint.where} has {name} already in {quant.name}: {cure}")
    require_sound(checkpoint, quant)
    samples, network = samples_of(checkpoint, prompts, backend), LazyNetwork(checkpoint, backend.device)
    for exact, rounded in zip(network.plan(*samples), network.plan(*samples), strict=True):
        if isinstance(exact, Embed) and isinstance(rounded, Embed):
            rounded.out.copy_(exact.out.copy_(network.embedded(exact)))
        elif isinstance(exact, Linear) and isinstance(rounded, Linear):
            weights = network.values(exact.weight)
            if exact.weight.columns % BLOCK:
                _run(backend, weights, exact, rounded)
            else:
                blocks = _round_and_run(backend, weights, exact, rounded, quant).cpu()
                yield from ((name, blocks[rows]) for name, rows in network.parts(exact.weight).items())
        else:
            backend.compile([exact, rounded])()


def _round_and_run(backend: Backend, weights: Tensor, exact: Linear, rounded: Linear, quant: WritableFormat) -> Tensor:
    residual = Residual(exact.out - rounded.out, exact.out) if reads_residual(exact.epilogue) else None
    _run(backend, weights, exact)
    blocks = compensated_blocks(*objective_of(weights, _input(exact), _input(rounded), residual), quant)
    _run(backend, quant.decode(blocks), rounded)
    return blocks


def _input(step: Linear) -> Tensor:
    return rms_norm(step.x, step.norm) if step.norm else step.x


def _run(backend: Backend, weights: Tensor, *steps: Linear) -> None:
    matrix = backend.lay_out(weights, torch.float32)
    backend.compile([replace(step, weight=matrix) for step in steps])()
