"""Sublayers under torch.compile, which sees each pass as one opaque operator, and so runs the same tapes.

The operators take a form as text, so a cached graph needs nothing from the process that traced it.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pentode.backends.tape import Pass, Tensors
from pentode.core.torch_private import constant_when_compiled, specialized
from pentode.kernels.dispatch import library
from pentode.ops.sublayers import forms, nodes, passes
from pentode.ops.sublayers.projections import gradient_dtype

Blank = tuple[Sequence[int], torch.dtype] | None

_PASSES: dict[str, Pass] = {
    function.__name__: function
    for function in (passes.attend, passes.attention_gradients, passes.feed_forward, passes.feed_forward_gradients)
}

library.define("sublayer(str form, Tensor?[] tensors) -> Tensor")
library.define("sublayer_pass(str name, str form, str wanted, Tensor?[] tensors) -> Tensor[]")


def sublayer(form: forms.Form, tensors: Sequence[Tensor | None]) -> Tensor:
    out: Tensor = torch.ops.pentode.sublayer(_text_of(_constants(form)), list(tensors))
    return out


def _constants(value: Any) -> Any:
    """Dynamo may have made a rate or a size symbolic."""
    if isinstance(value, tuple):
        return tuple([_constants(x) for x in value])
    return specialized(value) if isinstance(value, int | float) else value


@constant_when_compiled
def _text_of(form: tuple[Any, ...]) -> str:
    return forms.text_of(form)


def _apply(text: str, tensors: list[Tensor | None]) -> Any:
    form = forms.parse(text)
    return nodes.NODES[type(form)].apply(_dispatch, form, *tensors)


def _dispatch(function: Pass, settings: Any, tensors: Tensors) -> Tensors:
    """An operator can return no None, so those are put back here."""
    form, wanted = (settings, ()) if isinstance(settings, forms.Form) else settings
    flags = "".join(str(int(flag)) for flag in wanted)
    results = torch.ops.pentode.sublayer_pass(function.__name__, forms.text_of(form), flags, list(tensors))
    remaining = iter(results)
    return [blank and next(remaining) for blank in _blanks(function, form, wanted, tensors)]


@lru_cache(256)
def _pass_of(name: str, text: str, flags: str) -> tuple[Pass, Any]:
    form = forms.parse(text)
    return _PASSES[name], (form, tuple(flag == "1" for flag in flags)) if flags else form


def _run(name: str, text: str, flags: str, tensors: list[Tensor | None]) -> list[Tensor]:
    return [x for x in nodes.run_pass(*_pass_of(name, text, flags), tensors) if x is not None]


def _allocate(name: str, text: str, flags: str, tensors: list[Any]) -> list[Tensor]:
    blanks = _blanks(_PASSES[name], forms.parse(text), [flag == "1" for flag in flags], tensors)
    return [tensors[-1].new_empty(blank[0], dtype=blank[1]) for blank in blanks if blank]


def _blanks(function: Pass, form: Any, wanted: Sequence[bool], tensors: Tensors) -> list[Blank]:
    """The shape and dtype of each of a pass's results."""
    residual: forms.Residual = form.residual
    count = sum(linear.tensors for linear in residual.linears)
    *before, memory, x, gain = tensors[:-count]
    own = [*_own_gradients(residual, tensors[-count:], wanted[-count:])] if wanted else []
    rows, keys = (one.shape[0] * one.shape[1] for one in (x, x if memory is None else memory))
    out = x.shape, torch.promote_types(x.dtype, residual.last_dtype)
    first = [((rows, linear.shape[0]), residual.dtype) for linear in residual.linears[:-1]]
    if function is passes.feed_forward:
        return [out, first[0], first[1] if first[1:] else None]
    if function is passes.feed_forward_gradients:
        return [(x.shape, x.dtype), (gain.shape, gain.dtype), *own]
    if function is passes.attend:
        k, v = (((keys, linear.shape[0]), residual.dtype) for linear in residual.linears[1:3])
        return [out, first[0], k, v, first[0], ((x.shape[0], form.heads, x.shape[1]), torch.float32)]
    table, _noise = before[-2:]
    shared = (table.shape, table.dtype) if wanted[0] else None, (memory.shape, residual.dtype) if wanted[1] else None
    return [*shared, (x.shape, x.dtype), (gain.shape, gain.dtype), *own]


def _own_gradients(form: forms.Residual, tensors: Tensors, wanted: Sequence[bool]) -> Iterator[Blank]:
    dtypes = [dtype for linear, dtype in zip(form.linears, form.dtypes, strict=True) for _ in range(linear.tensors)]
    for x, dtype, is_wanted in zip(tensors, dtypes, wanted, strict=True):
        yield (x.shape, gradient_dtype(x, dtype)) if is_wanted else None


library.impl("sublayer", _apply, "CompositeImplicitAutograd")
library.impl("sublayer_pass", _run, "CompositeExplicitAutograd")
torch.library.register_fake("pentode::sublayer_pass", _allocate, lib=library)
