"""What the attention kernels' running softmaxes share."""

import math

from pentode.backends.cpu.ir import Value, select
from pentode.backends.cpu.maths import exp_of_negative, log

NO_SCORE = -1e30  # a finite start for the running maximum, so that hidden keys give exp(-inf) and not NaN
_NEGLIGIBLE = -40.0  # weights below its exponential are zero: their products could be subnormal, and slow


def weight(score: Value, largest: Value) -> Value:
    return exp_of_negative(score - largest, _NEGLIGIBLE)


def logsumexp(largest: Value, total: Value) -> Value:
    return select(total.equals(0.0), math.inf, largest + log(total))
