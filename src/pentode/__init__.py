"""Fused tensor kernels for PyTorch, written in Python, and a runtime for encoder-decoder models built from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pentode import math, nn, ops, optim, qat
    from pentode.core.errors import PentodeError
    from pentode.integrations.accelerated import accelerate
    from pentode.jobs.batch_map import BatchMap
    from pentode.kernels import kernel
    from pentode.ops.analysis import cost, facts
    from pentode.ops.packed import PackedTensor, pack
    from pentode.runtime.generation import Generation
    from pentode.runtime.load import load
    from pentode.runtime.model import Model
    from pentode.runtime.scoring import Ranked
    from pentode.runtime.submitted import Request

__version__ = "0.1.0"
__all__ = [
    "BatchMap",
    "Generation",
    "Model",
    "PackedTensor",
    "PentodeError",
    "Ranked",
    "Request",
    "accelerate",
    "cost",
    "facts",
    "kernel",
    "load",
    "math",
    "nn",
    "ops",
    "optim",
    "pack",
    "qat",
]

# Names load on first use, so that `pentode --help` does not wait for PyTorch.
_HOMES = {
    "BatchMap": "pentode.jobs.batch_map",
    "Generation": "pentode.runtime.generation",
    "Model": "pentode.runtime.model",
    "PackedTensor": "pentode.ops.packed",
    "PentodeError": "pentode.core.errors",
    "Ranked": "pentode.runtime.scoring",
    "Request": "pentode.runtime.submitted",
    "accelerate": "pentode.integrations.accelerated",
    "cost": "pentode.ops.analysis",
    "facts": "pentode.ops.analysis",
    "kernel": "pentode.kernels",
    "load": "pentode.runtime.load",
    "pack": "pentode.ops.packed",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'pentode' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name) if name in _HOMES else import_module(f"pentode.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
