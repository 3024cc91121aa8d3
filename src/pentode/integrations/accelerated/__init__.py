"""`pentode.accelerate`: a transformers T5, mT5 or UMT5 on Pentode's kernels, with its own modules and parameters."""

from collections.abc import Iterable
from typing import TypeVar

from torch.nn import Module

from pentode.core.errors import ArgumentTypeError, ModelError
from pentode.core.torch_private import DDP_IGNORES
from pentode.integrations.accelerated import head, notices
from pentode.integrations.accelerated.packing import ignored_by_ddp, packed_layers
from pentode.integrations.accelerated.patching import ESSENTIAL, is_as_written, kind_of, patch
from pentode.ops.labels import checked_smoothing

M = TypeVar("M", bound=Module)


def accelerate(model: M, quant: str | None = None, *, label_smoothing: float | None = None) -> M:
    """Move every T5, mT5 or UMT5 in `model` onto Pentode's kernels, in place, and return it.

    With `quant`, the frozen linear layers of the blocks are packed in that format: all of them, if none is frozen.
    With `label_smoothing`, the loss that the model gives for `labels` is smoothed by so much.
    """
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"accelerate takes a model of transformers, not {type(model).__name__}")
    modules = {name: module for name, module in model.named_modules() if kind_of(type(module))}
    essential = {name: module for name, module in modules.items() if kind_of(type(module)) in ESSENTIAL}
    if "Stack" not in (kind_of(type(module)) for module in essential.values()):
        raise ModelError(f"accelerate takes a T5, mT5 or UMT5, and this {type(model).__name__} holds none")
    if changed := [name for name, module in essential.items() if not is_as_written(module)]:
        raise ModelError(f"accelerate: {changed[0] or 'the model'} has methods of its own, which would be lost")
    smoothed = [] if label_smoothing is None else _with_losses(modules.values())
    smoothing = checked_smoothing("accelerate", label_smoothing or 0)
    replacements = [] if quant is None else packed_layers(modules.values(), quant)

    for parent, name, layer in replacements:
        setattr(parent, name, layer)
    notices.enrol(modules.values())
    for module in modules.values():
        patch(module)
    for module in smoothed:
        setattr(module, head.SMOOTHING, smoothing)
    if replacements and not hasattr(model, DDP_IGNORES):  # it is a module of the user's own
        setattr(model, DDP_IGNORES, ignored_by_ddp(model))
    return model


def _with_losses(modules: Iterable[Module]) -> list[Module]:
    found = [module for module in modules if kind_of(type(module)) == "ForConditionalGeneration"]
    if not (found and all(map(is_as_written, found))):
        raise ModelError("accelerate: label_smoothing needs a model with an LM head, and no forward method of its own")
    return found
