"""What a parameter group's settings may be."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError

Number = float | Tensor

_Rule = tuple[str, Callable[[float], bool]]
_FINITE: _Rule = "finite", math.isfinite
_NOT_NEGATIVE: _Rule = "at least 0", lambda x: 0 <= x < math.inf
_NOT_POSITIVE: _Rule = "at most 0", lambda x: -math.inf < x <= 0
_POSITIVE: _Rule = "at least 1e-37, which float32 holds", lambda x: 1e-37 <= x < math.inf
_FRACTION: _Rule = "at least 0 and below 1, in float32 too", lambda x: 0 <= x < 1 - 2**-25

_FLAGS = (
    *("centered", "warm_start", "scale_parameter", "relative_step", "warmup_init"),
    *("amsgrad", "maximize", "nesterov", "decoupled_weight_decay"),
)
_RULES = {
    **dict.fromkeys(("lr", "weight_decay", "l1", "l2", "l2_shrinkage", "initial_accumulator_value"), _NOT_NEGATIVE),
    **dict.fromkeys(("eps", "eps1", "clip_threshold"), _POSITIVE),
    **dict.fromkeys(("rho", "beta", "beta1", "beta2", "momentum"), _FRACTION),
    **dict.fromkeys(("lr_power", "decay_rate"), _NOT_POSITIVE),
    **dict.fromkeys(("alpha", "logbase", "sign_decay", "dampening"), _FINITE),
    "eps2": _NOT_NEGATIVE,
}


def read(title: str, group: Mapping[str, Any], kinds: Mapping[str, object]) -> dict[str, Any]:
    """A group's settings as floats, tensors on a GPU, and options. The pair `betas` becomes `beta1` and `beta2`."""
    settings: dict[str, Any] = {}
    for name, kind in kinds.items():
        if name not in group:
            raise ArgumentError(f"{title}: a parameter group has no {name}")
        value = group[name]
        if kind is tuple:
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise ArgumentTypeError(f"{title}: {name} must be a pair of numbers, not {value!r}")
            stem = "beta" if name == "betas" else name
            settings |= {f"{stem}{index}": _number(title, f"{stem}{index}", x) for index, x in enumerate(value, 1)}
        elif name in _FLAGS:
            if not isinstance(value, bool):
                raise ArgumentTypeError(f"{title}: {name} must be True or False, not {value!r}")
            settings[name] = value
        else:
            settings[name] = None if value is None and kind is None else _number(title, name, value)
    return settings


def _number(title: str, name: str, value: object) -> Number:
    if isinstance(value, Tensor) and value.numel() == 1:
        if not value.is_cpu:
            return value  # unchecked, since to look would stall the device
        value = value.item()
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise ArgumentTypeError(f"{title}: {name} must be a number or a tensor of one element, not {value!r}")
    words, holds = _RULES[name]
    number = 0.0 if -1e-12 < float(value) < 0 else float(value)  # a schedule that ends at 0 may round below it
    if not holds(number):
        raise ArgumentError(f"{title}: {name} must be {words}, not {number}")
    return number
