"""What a checkpoint weighs, and what a token costs in its matmuls."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from pentode.core.facts import dtype_name
from pentode.runtime.files.stored import Blocks, Stored, data_of
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.names import BY_TOKEN, CROSS_ATTENTION, Sublayer


class Tally(NamedTuple):
    tensors: int
    weights: int
    nbytes: int


def total(checkpoint: Checkpoint) -> Tally:
    return _tally(checkpoint, checkpoint.names)


def by_format(checkpoint: Checkpoint) -> dict[str, Tally]:
    """The largest first."""
    groups: dict[str, list[str]] = {}
    for name in checkpoint.names:
        groups.setdefault(_format_of(checkpoint.tensors[name]), []).append(name)
    tallies = {kind: _tally(checkpoint, names) for kind, names in groups.items()}
    return dict(sorted(tallies.items(), key=lambda item: -item[1].nbytes))


def per_token(checkpoint: Checkpoint) -> tuple[Tally, Tally]:
    """The matrices that multiply each input token, and each output token."""
    body = [name for name in checkpoint.names if not checkpoint.naming.is_table(name) and name not in BY_TOKEN]
    crossing = (Sublayer("decoder", layer, CROSS_ATTENTION) for layer in range(checkpoint.config.decoder.depth))
    cross_kv = {checkpoint.naming.weight(sublayer, role) for sublayer in crossing for role in "kv"}
    of_input = {name for name in body if name.startswith("encoder.") or name in cross_kv}
    head = {checkpoint.head} if checkpoint.has_decoder else set()
    return _tally(checkpoint, of_input), _tally(checkpoint, set(body) - of_input | head)


def _tally(checkpoint: Checkpoint, names: Iterable[str]) -> Tally:
    tensors = [checkpoint.tensors[name] for name in names]
    return Tally(len(tensors), sum(prod(x.shape) for x in tensors), sum(data_of(x).nbytes for x in tensors))


def _format_of(stored: Stored) -> str:
    return stored.format.name if isinstance(stored, Blocks) else dtype_name(data_of(stored).dtype)
