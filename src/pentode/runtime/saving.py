"""From loaded weights back to a file."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.formats import BlockFormat
from pentode.ir.plan import Matrix
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf_writer import Pending
from pentode.runtime.files.output import require_writable
from pentode.runtime.files.stored import Blocks, require_finite, slabs
from pentode.runtime.models.gguf import write_model
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.models.weights import Part


def gguf_path(name: str | os.PathLike[str]) -> Path:
    """The suffix keeps a slip from replacing a checkpoint's own files."""
    if not isinstance(name, str | os.PathLike):
        raise ArgumentTypeError(f"a file is named by a path, not by {name!r}")
    if (path := Path(os.path.expanduser(name))).suffix.lower() != ".gguf":
        raise ArgumentError(f"the file to write must end in .gguf, but is {str(name)!r}")
    require_writable(path)
    return path


def save_network(path: Path, network: Transformer, assets: Assets) -> None:
    canonical = lru_cache(maxsize=1)(network.backend.canonical)  # a joined matrix's parts are written in a row
    tensors = {
        name: _checked(_pending(held, canonical, network.activation_dtype), name)
        for name, held in network.weights.by_name.items()
    }
    write_model(path, network.config, tensors, assets)


def _checked(pending: Pending, name: str) -> Pending:
    def make() -> Tensor:
        data, stored_as = pending.make(), pending.format
        for values in slabs(Blocks(data, stored_as)) if isinstance(stored_as, BlockFormat) else [data]:
            require_finite(values, name)
        return data

    return pending._replace(make=make)


def _pending(held: Part | Tensor, canonical: Callable[[Matrix], Tensor], dtype: torch.dtype) -> Pending:
    if isinstance(held, Tensor):
        return Pending(held.shape, torch.float32, lambda: held)
    shape = len(range(held.matrix.rows)[held.rows]), held.matrix.columns
    if held.matrix.is_packed and (stored_as := held.matrix.block_format).code_dtype:  # GGUF has no 8-bit floats
        return Pending(shape, dtype, lambda: stored_as.decode(canonical(held.matrix)[held.rows]).to(dtype))
    return Pending(shape, held.matrix.format, lambda: canonical(held.matrix)[held.rows])
