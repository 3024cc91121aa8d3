"""A linear layer inside a pass: dense or packed, with or without an adapter."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pentode.backends.select import backend_for
from pentode.backends.work import Expansion
from pentode.formats import PACKED_FORMATS
from pentode.formula import Expr
from pentode.formula.functions import cast
from pentode.kernels import kernel
from pentode.ops.dropout import NO_DROPOUT, Dropout, add_dropped, dropped_as
from pentode.ops.sublayers.forms import Linear


class Projection:
    def __init__(self, form: Linear, given: Sequence[Tensor], ready: Sequence[Tensor], dropout: Dropout) -> None:
        """Its tensors as given, and as floats of the dtype that it computes in. The dropout is its adapter's."""
        self._weight, *self._adapter = ready
        self._scale, self._dropout = form.adapter.scale if form.adapter else 1.0, dropout
        self._gradient_dtypes = [gradient_dtype(x, self._weight.dtype) for x in given]

    def __call__(self, x: Tensor) -> Tensor:
        out = matmul(x, self._weight.T)
        if self._adapter:
            down, up = self._adapter
            _accumulate(out, matmul(self._dropped(x), down.T), up.T, self._scale)
        return out

    def receive(self, grad_output: Tensor) -> "Projection":
        """The gradient of its result."""
        self._grad_output = grad_output
        if self._adapter:
            self._grad_low_rank = matmul(grad_output, self._adapter[1], scale=self._scale)
        return self

    def input_gradient(self, total: Tensor | None = None) -> Tensor:
        """Added to that from other layers with the same input, which it may overwrite."""
        total = (
            matmul(self._grad_output, self._weight)
            if total is None
            else _accumulate(total, self._grad_output, self._weight)
        )
        if not self._adapter:
            return total
        if self._dropout is NO_DROPOUT:
            return _accumulate(total, self._grad_low_rank, self._adapter[0])
        added: Tensor = add_dropped(total, matmul(self._grad_low_rank, self._adapter[0]), *self._dropout)
        return added

    def own_gradients(self, x: Tensor, wanted: Iterator[bool]) -> Iterator[Tensor | None]:
        """It takes a flag for each of its tensors."""
        dtypes = self._gradient_dtypes
        yield matmul(self._grad_output.T, x, dtypes[0]) if next(wanted) else None
        if self._adapter:
            x = self._dropped(x)
            yield matmul(self._grad_low_rank.T, x, dtypes[1]) if next(wanted) else None
            yield (
                matmul(self._grad_output.T, matmul(x, self._adapter[0].T), dtypes[2], self._scale)
                if next(wanted)
                else None
            )

    def _dropped(self, x: Tensor) -> Tensor:
        return dropped_as(x, x.dtype, self._dropout)


def gradient_dtype(x: Tensor, computed_in: torch.dtype) -> torch.dtype:
    """Under autocast, a float32 matrix's gradient is never rounded."""
    return torch.float32 if x.dtype == torch.float32 else computed_in


def projections(
    forms: Sequence[Linear], tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], dropouts: Sequence[Dropout]
) -> list[Projection]:
    remaining = iter(tensors)
    given = [[next(remaining) for _ in range(form.tensors)] for form in forms]
    floats = [
        (_expanded(form, x, dtype) if x.dtype == torch.uint8 else x, dtype)
        for form, own, dtype in zip(forms, given, dtypes, strict=True)
        for x in own
    ]
    ready = iter(cast_all(floats))
    return [
        Projection(form, own, [next(ready) for _ in own], dropout)
        for form, own, dropout in zip(forms, given, dropouts, strict=True)
    ]


def cast_all(wanted: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """With one launch for all those of a size."""
    results, alike = [x for x, _ in wanted], dict[tuple[int, torch.dtype], list[int]]()
    for place, (x, dtype) in enumerate(wanted):
        if x.dtype != dtype:
            alike.setdefault((x.numel(), dtype), []).append(place)
    for (_, dtype), places in alike.items():
        for place, flat in zip(places, _cast(dtype, *(results[place].view(-1) for place in places)), strict=True):
            results[place] = flat.view(results[place].shape)
    return results


def cast_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else cast_all([(x, dtype)])[0]


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
    backend = backend_for(a.device)
    backend.multiply(a, b, out := backend.result((a.shape[0], b.shape[1]), dtype or a.dtype), scale)
    return out


def _accumulate(total: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    backend_for(a.device).multiply(a, b, total, scale, accumulates=True)
    return total


def _expanded(form: Linear, laid_out: Tensor, dtype: torch.dtype) -> Tensor:
    backend = backend_for(laid_out.device)
    out = backend.result(form.shape, dtype)
    backend.perform(Expansion(laid_out, out, PACKED_FORMATS[str(form.format)], form.shape[0], 0))
    return out


@kernel
def _cast(dtype: torch.dtype, *values: Expr) -> list[Expr]:
    return [cast(x, dtype) for x in values]
