"""A checkpoint's tensors: safetensors or PyTorch files, whole or in shards, mapped into memory rather than read."""

import warnings
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from pentode.core.errors import ModelError
from pentode.runtime.files.source import Source, damaged, read_json

Tensors = dict[str, Tensor]

_SAFETENSORS, _PICKLES = (".safetensors", ".sft"), (".pth", ".pt", ".bin")
WEIGHT_SUFFIXES = *_SAFETENSORS, *_PICKLES, ".gguf"
_VARIANTS = "", ".fp32", ".bf16", ".fp16"  # as in model.fp16.safetensors


def find_weights(source: Source, stem: str = "model", pickle_stem: str = "pytorch_model") -> Path | None:
    """The file, or the index of its shards, in transformers' order. One that is here spares a second download."""
    for variant in _VARIANTS:
        filenames = [
            filename
            for base, suffix in ((stem, ".safetensors"), (pickle_stem, ".bin"))
            for filename in (f"{base}{variant}{suffix}", f"{base}{suffix}.index{variant}.json")
        ]
        if path := next(filter(None, map(source.find, sorted(filenames, key=lambda x: not source.is_here(x)))), None):
            return path
    return None


def read_tensors(source: Source, path: Path | None = None) -> Tensors:
    """From one of the source's files or indices, or else from its usual one."""
    if not (path := path or find_weights(source)):
        raise source.lacks("weights: expected model.safetensors, pytorch_model.bin or shards")
    return _read_shards(source, path) if path.suffix == ".json" else read_file(path)


def read_file(path: Path) -> Tensors:
    if path.suffix.lower() in _SAFETENSORS:
        return _read_safetensors(path)
    if path.suffix.lower() in _PICKLES:
        return _read_pickle(path)
    raise ModelError(f"{path} is no GGUF, .safetensors or .pth file: give one, or the folder that holds config.json")


def _read_shards(source: Source, index: Path) -> Tensors:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(f, str) and Path(f).name == f for f in homes.values()):
        raise ModelError(f"{index} needs a weight_map from tensor names to the names of files beside it")
    shards = {filename: read_file(source.require(filename)) for filename in sorted(set(homes.values()))}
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
