"""From a checkpoint's name to a Model."""

import os

import torch

from pentode.backends.base import Backend
from pentode.backends.select import backend_for, resolve_device
from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS, dtype_name, require_float
from pentode.files.stored import Blocks
from pentode.files.tokenizer import Tokenizer
from pentode.formats import FORMATS, WritableFormat, named_format
from pentode.model.model import Model
from pentode.model.opening import open_checkpoint
from pentode.t5.checkpoint import Checkpoint
from pentode.t5.network import Network
from pentode.t5.weights import load_weights

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def load(
    source: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    quant: str | None = None,
    dtype: torch.dtype | str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a T5 checkpoint.

    Args:
        source: A Hugging Face hub id or a folder, of a model or a diffusers pipeline; a GGUF; or an encoder's one file.
        device: The GPU if there is one, unless given.
        quant: "q8_0" or "q4_0" to quantise while loading. With "q4_0" the head and the embedding are Q8_0.
        dtype: Of the arithmetic on what is not quantised: float32 on the CPU and bfloat16 on a GPU, unless given.
        tokenizer: A hub id, a folder, a tokenizer.json, a spiece.model or a GGUF, in place of the checkpoint's own.
    """
    block_format = None if quant is None else named_format(quant, FORMATS)
    backend = backend_for(resolve_device(device))
    return load_on(backend, source, block_format, resolve_dtype(dtype, backend), tokenizer)


def load_on(
    backend: Backend,
    source: str | os.PathLike[str],
    quant: WritableFormat | None = None,
    dtype: torch.dtype = torch.float32,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Model:
    checkpoint, text_codec = open_checkpoint(source, tokenizer)
    return model_of(checkpoint, text_codec, backend, quant, dtype)


def model_of(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    backend: Backend,
    quant: WritableFormat | None,
    dtype: torch.dtype,
    expands: bool = False,
) -> Model:
    weights = load_weights(checkpoint, backend, quant, dtype, expands)
    keeps_blocks = not expands and any(isinstance(tensor, Blocks) for tensor in checkpoint.tensors.values())
    dtypes = backend.activation_dtype(dtype), backend.cache_dtype(dtype, bool(quant) or keeps_blocks)
    network = Network(checkpoint.config, weights, backend, *dtypes)
    return Model(network, tokenizer, dtype)


def resolve_dtype(dtype: torch.dtype | str | None, backend: Backend) -> torch.dtype:
    if isinstance(dtype, str):
        if dtype.lower() not in _DTYPES:
            raise ArgumentError(f"unknown dtype {dtype!r}: choose from {', '.join(_DTYPES)}")
        return _DTYPES[dtype.lower()]
    if dtype is None:
        return backend.default_dtype
    require_float("dtype", dtype)
    return dtype
