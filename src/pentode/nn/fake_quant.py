"""A module that rounds as a quantized model will, so that training can allow for it."""

from collections.abc import Callable
from typing import Literal, Self

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.core.facts import FLOATS
from pentode.core.torch_private import is_in_backward
from pentode.formula import Expr
from pentode.formula.functions import cast, clamp, isfinite, maximum, where, with_gradient
from pentode.kernels import kernel
from pentode.ops.checks import plain, require_device, require_tensor
from pentode.ops.fake_quant import fake_quantize

_RANGES = ("fixed", "moving_average", "learnt")


@kernel
def _round(
    x: Expr, low: Expr, high: Expr, bits: Expr, narrow: bool, per_tensor: bool, is_learnt: bool, dtype: torch.dtype
) -> Expr:
    if is_learnt:  # the ends may meet or cross, and must still get gradients
        high = with_gradient(maximum(high, low + maximum(abs(low) * 2**-20, 1e-20)), high)
    return cast(fake_quantize(x, low, high, bits, narrow, divides=per_tensor), dtype)


@kernel(inplace=("low", "high", "has_seen_data"))
def _follow(low: Expr, high: Expr, has_seen_data: Expr, least: Expr, most: Expr, weight: Expr) -> tuple[Expr, ...]:
    is_usable = isfinite(least) & isfinite(most)

    def moved(end: Expr, seen: Expr) -> Expr:
        new = where(has_seen_data, (1 - weight) * end + weight * seen, seen)
        # A dead channel's range decays. It becomes 0 before its inverse would overflow.
        return where(is_usable, where(abs(new) < 1e-30, 0, new), end)

    return moved(low, clamp(least, -1e38, 0)), moved(high, clamp(most, 0, 1e38)), has_seen_data | is_usable


class FakeQuant(torch.nn.Module):
    """Rounds its input to 2^num_bits levels over a range, and passes the gradient of whatever lies within it.

    With `channels`, each index of `axis` has a range of its own. A range starts as [min, max], and is then "fixed",
    "learnt" by gradient, or a "moving_average" of the training batches' extremes, the newest weighing `momentum`.
    """

    min: Tensor
    max: Tensor
    has_seen_data: Tensor

    def __init__(
        self,
        num_bits: int = 8,
        *,
        range: Literal["fixed", "moving_average", "learnt"] = "moving_average",
        min: float | Tensor = -6.0,
        max: float | Tensor = 6.0,
        channels: int | None = None,
        axis: int = -1,
        narrow_range: bool = False,
        momentum: float = 0.01,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        num_bits, axis = plain("FakeQuant: num_bits", num_bits, int), plain("FakeQuant: axis", axis, int)
        channels = None if channels is None else plain("FakeQuant: channels", channels, int)
        narrow_range = plain("FakeQuant: narrow_range", narrow_range, bool)
        momentum = plain("FakeQuant: momentum", momentum, float, int)
        shape = () if channels is None else (channels,)
        for holds, rule, given in [
            (2 <= num_bits <= 16, "num_bits must be from 2 to 16", num_bits),
            (range in _RANGES, f"range must be one of {_RANGES}", range),
            (0 < momentum <= 1, "momentum must be above 0 and at most 1", momentum),
            (channels is None or channels > 0, "channels must be above 0", channels),
        ]:
            if not holds:
                raise ArgumentError(f"FakeQuant: {rule}, not {given!r}")
        low, high = _end("min", min, shape), _end("max", max, shape)
        if not ((low < high) & (high - low).isfinite()).all():
            raise ArgumentError("FakeQuant: min must be below max, and both finite")

        self.num_bits, self.range, self.channels, self.axis = num_bits, range, channels, axis
        self.narrow_range, self.momentum = narrow_range, momentum
        self._first_range, holder = (
            (low.clone(), high.clone()),
            torch.nn.Parameter if range == "learnt" else torch.nn.Buffer,
        )
        self.min, self.max = (holder(torch.empty(shape, dtype=torch.float32, device=device)) for _ in self._first_range)
        self.has_seen_data = torch.nn.Buffer(torch.empty(shape, dtype=torch.bool, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.min.copy_(self._first_range[0])
            self.max.copy_(self._first_range[1])
            self.has_seen_data.zero_()

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        low, high = self.min, self.max
        if self.training and self.range == "moving_average":
            # Not when activation checkpointing runs this again, inside the backward pass.
            if torch.compiler.is_compiling() or not is_in_backward():
                self._observe(x, self.momentum)
            low, high = low.clone(), high.clone()  # a second call may move them before this one's backward pass
        if self.channels is not None and (after := x.dim() - 1 - self.axis % x.dim()):
            low, high = low.view(-1, *[1] * after), high.view(-1, *[1] * after)
        y: Tensor = _round(
            x, low, high, self.num_bits, self.narrow_range, self.channels is None, self.range == "learnt", x.dtype
        )
        return y

    def calibrate(self, x: Tensor) -> None:
        """Set the range to that of `x`, widened to hold 0."""
        self._check(x)
        self._observe(x, 1.0)

    def extra_repr(self) -> str:
        per = "" if self.channels is None else f", channels={self.channels}, axis={self.axis}"
        return f"num_bits={self.num_bits}, range={self.range!r}{per}{', narrow_range=True' * self.narrow_range}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The range stays float32 when the model is cast: a half-precision average would not move."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        return self

    def _check(self, x: Tensor) -> None:
        require_tensor("FakeQuant: the input", x, FLOATS)
        require_device("FakeQuant: the input", x, self.min)
        if self.channels is not None and not (-x.dim() <= self.axis < x.dim() and x.shape[self.axis] == self.channels):
            raise ArgumentError(f"FakeQuant: axis {self.axis} of {list(x.shape)} must have {self.channels} channels")

    def _observe(self, x: Tensor, weight: float) -> None:
        if not x.numel():
            return
        with torch.no_grad():
            if self.channels is None:
                least, most = x.aminmax()
            else:
                others = [axis for axis in range(x.dim()) if axis != self.axis % x.dim()]
                least, most = (x.amin(others), x.amax(others)) if others else (x, x)
            _follow(self.min, self.max, self.has_seen_data, least, most, weight)


def _end(name: str, value: float | Tensor, shape: tuple[int, ...]) -> Tensor:
    value = plain(f"FakeQuant: {name}", value, float, int, Tensor)
    end = torch.as_tensor(value, dtype=torch.float32, device="cpu").detach()
    if end.shape != shape and end.numel() != 1:
        raise ArgumentError(f"FakeQuant: {name} is {list(end.shape)}, but needs one value, or one for each channel")
    return end if end.shape == shape else end.reshape(())
