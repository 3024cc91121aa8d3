"""A checkpoint's tensors: safetensors or PyTorch files, whole or in shards, mapped into memory rather than read."""

import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pentode.core.errors import ModelError
from pentode.files.source import Source, damaged, read_json

Tensors = dict[str, Tensor]


def read_tensors(source: Source) -> Tensors:
    for filename, read in (("model.safetensors", _read_safetensors), ("pytorch_model.bin", _read_pickle)):
        if whole := source.find(filename):
            return read(whole)
        if index := source.find(f"{filename}.index.json"):
            return _read_shards(source, index, read)
    raise source.lacks("weights: expected model.safetensors, pytorch_model.bin or shards")


def read_file(path: Path) -> Tensors:
    if path.suffix.lower() in (".safetensors", ".sft"):
        return _read_safetensors(path)
    if path.suffix.lower() in (".pth", ".pt", ".bin"):
        return _read_pickle(path)
    raise ModelError(f"{path} is no GGUF, .safetensors or .pth file: give one, or the folder that holds config.json")


def _read_shards(source: Source, index: Path, read: Callable[[Path], Tensors]) -> Tensors:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(f, str) and Path(f).name == f for f in homes.values()):
        raise ModelError(f"{index} needs a weight_map from tensor names to the names of files beside it")
    shards = {filename: read(source.require(filename)) for filename in sorted(set(homes.values()))}
    return {name: shards[filename][name] for name, filename in homes.items() if name in shards[filename]}


def _read_safetensors(path: Path) -> Tensors:
    try:
        return load_file(path)
    except (SafetensorError, OSError, RuntimeError) as error:
        raise damaged(path, error) from None


def _read_pickle(path: Path) -> Tensors:
    try:
        with warnings.catch_warnings(action="ignore"):
            # Only the zip format of PyTorch 1.6 and later can be mapped.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle can raise anything, and PyTorch's advice is to switch the safeguard off
        raise ModelError(f"{path} is truncated or damaged, or holds more than weights: download it again") from None
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise ModelError(f"{path} should hold a state dict: tensors by name, and nothing else")
    for name, tensor in content.items():
        if tensor.layout != torch.strided or not tensor.is_cpu or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise ModelError(f"{path} does not hold every value of {name}: it is sparse, expanded or a meta tensor")
    return {name: tensor.detach() for name, tensor in content.items()}
