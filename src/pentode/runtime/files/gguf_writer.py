"""Writes a GGUF whole or not at all, holding one tensor at a time."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pentode.formats import BlockFormat, Format
from pentode.runtime.files.gguf import ALIGNMENT, DENSE
from pentode.runtime.files.output import whole_file

Metadata = dict[str, str | bool | int | float | bytes | list[str] | list[int] | list[float]]
_DENSE_NAMES = {dtype: name for name, dtype in DENSE.items()}


class Pending(NamedTuple):
    """A tensor that is made when its turn comes."""

    shape: tuple[int, ...]
    format: Format
    make: Callable[[], Tensor]  # dense values or canonical bytes, on any device

    @property
    def kind(self) -> str:
        return self.format.name if isinstance(self.format, BlockFormat) else _DENSE_NAMES[self.format]

    @property
    def nbytes(self) -> int:
        values = prod(self.shape)
        return self.format.bytes_for(values) if isinstance(self.format, BlockFormat) else values * self.format.itemsize


def write_gguf(path: Path, architecture: str, metadata: Metadata, tensors: Mapping[str, Pending]) -> None:
    with whole_file(path) as file:
        _write_header(file.name, architecture, metadata, tensors)
        file.seek(0, os.SEEK_END)
        # The library would write these with NumPy's tofile, which can overlook a full disk.
        for pending in tensors.values():
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(pending.make().cpu().contiguous().view(torch.uint8).numpy().data)
        file.write(bytes(-file.tell() % ALIGNMENT))


def _write_header(filename: str, architecture: str, metadata: Metadata, tensors: Mapping[str, Pending]) -> None:
    import gguf  # which loading need not wait for

    with closing(gguf.GGUFWriter(filename, architecture)) as writer:
        for key, value in metadata.items():
            if type(value) is int and value >= 0:
                writer.add_uint32(key, value)
            elif isinstance(value, bytes):
                writer.add_array(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, pending in tensors.items():
            kind = gguf.GGMLQuantizationType[pending.kind.upper()]
            writer.add_tensor_info(name, pending.shape, np.dtype(np.float32), pending.nbytes, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
