"""From a checkpoint to a quantized GGUF, a few rows at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import filterfalse
from pathlib import Path

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.formats import Format, WritableFormat
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf_writer import Pending
from pentode.runtime.files.pages import page_out
from pentode.runtime.files.stored import Stored, data_of, floats, format_of, require_finite, slabs
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.gguf import write_model
from pentode.runtime.models.precision import outliers_of, quantized_format


def write_quantized(
    path: Path,
    checkpoint: Checkpoint,
    assets: Assets,
    quant: WritableFormat,
    calibrated: Mapping[str, Tensor],
    advance: Callable[[], None],
) -> None:
    """The weights are the `calibrated` blocks, and otherwise those that `load` makes with `quant`.

    `advance` is called for each of the checkpoint's names.
    """

    def made(name: str, stored_as: Format) -> Tensor:
        result = calibrated[name] if name in calibrated else _converted(checkpoint, name, stored_as)
        advance()
        return result

    def pending(name: str, stored_as: Format) -> Pending:
        return Pending(checkpoint.tensors[name].shape, stored_as, partial(made, name, stored_as))

    tensors = {name: pending(name, stored_as) for name, stored_as in formats_in_file(checkpoint, quant).items()}
    write_model(path, checkpoint.config, tensors, assets)


def require_sound(checkpoint: Checkpoint, quant: WritableFormat) -> None:
    """To refuse before long work the weights that writing would refuse after it."""
    for name, stored_as in formats_in_file(checkpoint, quant).items():
        _converted(checkpoint, name, stored_as)


def formats_in_file(checkpoint: Checkpoint, quant: WritableFormat) -> dict[str, Format]:
    formats: dict[str, Format] = dict.fromkeys(checkpoint.names, torch.float32)
    outliers = outliers_of(checkpoint)
    for name in filterfalse(checkpoint.naming.is_table, checkpoint.names):
        formats[name] = quantized_format(name, checkpoint.tensors[name].shape[1], quant, outliers) or torch.float32
    return formats


def _converted(checkpoint: Checkpoint, name: str, stored_as: Format) -> Tensor:
    stored = checkpoint.tensors[name]
    if isinstance(stored_as, WritableFormat):
        result = _blocks(stored, name, stored_as)
    else:
        result = require_finite(
            checkpoint.table(name) if checkpoint.naming.is_table(name) else floats(stored).float(), name
        )
    page_out(data_of(stored))
    return result


def _blocks(stored: Stored, name: str, quant: WritableFormat) -> Tensor:
    """A block's codes would hide a NaN, and its scale overflows long before float32 does."""
    if format_of(stored) == quant:
        blocks = data_of(stored).clone()  # or writing it would map the source's pages again
    else:
        backend, (rows, columns), first = backend_for(torch.device("cpu")), stored.shape, 0
        blocks = backend.empty(rows, quant.bytes_for(columns), dtype=torch.uint8)
        for slab in slabs(stored):
            blocks[first : first + len(slab)] = backend.encode(require_finite(slab, name), quant)
            first += len(slab)
    require_finite(quant.split(blocks)[0], name)
    return blocks
