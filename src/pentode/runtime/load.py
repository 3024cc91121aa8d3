"""From a checkpoint's name to a Model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from pentode.backends.base import Backend
from pentode.backends.select import backend_for, resolve_device
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS, dtype_name, require_float
from pentode.formats import FORMATS, WritableFormat, named_format
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.locate import Name
from pentode.runtime.files.stored import Blocks
from pentode.runtime.model import Model
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.models.weights import load_weights
from pentode.runtime.opening import open_checkpoint

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def load(
    source: Name | Module,
    *,
    device: str | torch.device | None = None,
    quant: str | None = None,
    dtype: torch.dtype | str | None = None,
    tokenizer: object = None,
    revision: str | None = None,
    adapter: Name | None = None,
    generation_config: Mapping[str, Any] | None = None,
) -> Model:
    """Load a checkpoint of T5, BART, mBART, Marian, M2M100, NLLB or Pegasus.

    Args:
        source: A folder or a file, on this machine or on the Hugging Face hub; or a transformers or PEFT model.
        device: The GPU if there is one, unless given.
        quant: "q8_0" or "q4_0" to quantize while loading. With "q4_0" the head and the embedding are Q8_0.
        dtype: Of the arithmetic on what is not quantized: float32 on the CPU and bfloat16 on a GPU, unless given.
        tokenizer: A hub id, a folder, a tokenizer's file or a transformers tokenizer, in place of the checkpoint's own.
        revision: A branch, tag or commit of a source on the hub.
        adapter: The folder or hub id of a LoRA, to merge before quantizing.
        generation_config: Settings in place of the checkpoint's. The special ids that it omits stay as they are.
    """
    block_format = None if quant is None else named_format(quant, FORMATS)
    backend = backend_for(resolve_device(device))
    dtype = resolve_dtype(dtype, backend)
    opened = open_checkpoint(source, tokenizer, revision=revision, adapter=adapter, generation_config=generation_config)
    return model_of(*opened, backend, block_format, dtype)


def load_on(
    backend: Backend, source: Name, quant: WritableFormat | None = None, dtype: torch.dtype = torch.float32
) -> Model:
    return model_of(*open_checkpoint(source), backend, quant, dtype)


def model_of(
    checkpoint: Checkpoint,
    assets: Assets,
    backend: Backend,
    quant: WritableFormat | None,
    dtype: torch.dtype,
    expands: bool = False,
) -> Model:
    return Model(network_of(checkpoint, backend, quant, dtype, expands), assets, dtype)


def network_of(
    checkpoint: Checkpoint, backend: Backend, quant: WritableFormat | None, dtype: torch.dtype, expands: bool = False
) -> Transformer:
    weights = load_weights(checkpoint, backend, quant, dtype, expands)
    keeps_blocks = not expands and any(isinstance(tensor, Blocks) for tensor in checkpoint.tensors.values())
    dtypes = backend.activation_dtype(dtype), backend.cache_dtype(dtype, bool(quant) or keeps_blocks)
    return Transformer(checkpoint.config, weights, backend, *dtypes)


def resolve_dtype(dtype: torch.dtype | str | None, backend: Backend) -> torch.dtype:
    if isinstance(dtype, str):
        if dtype.lower() not in _DTYPES:
            raise ArgumentError(f"unknown dtype {dtype!r}: choose from {', '.join(_DTYPES)}")
        return _DTYPES[dtype.lower()]
    if dtype is None:
        return backend.default_dtype
    require_float("dtype", dtype)
    return dtype
