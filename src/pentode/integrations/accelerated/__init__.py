"""`pentode.accelerate`: a transformers T5, mT5 or UMT5 on Pentode's kernels, with its own modules and parameters."""

from typing import TypeVar

from torch.nn import Module

from pentode.core.errors import ArgumentTypeError, ModelError
from pentode.core.torch_private import DDP_IGNORES
from pentode.integrations.accelerated import notices
from pentode.integrations.accelerated.packing import ignored_by_ddp, packed_layers
from pentode.integrations.accelerated.patching import ESSENTIAL, is_as_written, kind_of, patch

M = TypeVar("M", bound=Module)


def accelerate(model: M, quant: str | None = None) -> M:
    """Move every T5, mT5 or UMT5 in `model` onto Pentode's kernels, in place, and return it.

    With `quant`, the frozen linear layers of the blocks are packed in that format: all of them, if none is frozen.
    """
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"accelerate takes a model of transformers, not {type(model).__name__}")
    modules = {name: module for name, module in model.named_modules() if kind_of(type(module))}
    essential = {name: module for name, module in modules.items() if kind_of(type(module)) in ESSENTIAL}
    if "Stack" not in (kind_of(type(module)) for module in essential.values()):
        raise ModelError(f"accelerate takes a T5, mT5 or UMT5, and this {type(model).__name__} holds none")
    if changed := [name for name, module in essential.items() if not is_as_written(module)]:
        raise ModelError(f"accelerate: {changed[0] or 'the model'} has methods of its own, which would be lost")
    replacements = [] if quant is None else packed_layers(modules.values(), quant)

    for parent, name, layer in replacements:
        setattr(parent, name, layer)
    notices.enrol(modules.values())
    for module in modules.values():
        patch(module)
    if replacements and not hasattr(model, DDP_IGNORES):  # it is a module of the user's own
        setattr(model, DDP_IGNORES, ignored_by_ddp(model))
    return model
