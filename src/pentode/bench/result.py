"""What is known of a case once it has run."""

from dataclasses import dataclass
from typing import NamedTuple

from pentode.bench.timing import Spread
from pentode.core.facts import Cost

OURS = "pentode"


class Side(NamedTuple):
    """Pentode's figures, or a rival's."""

    seconds: Spread  # of one call
    first: float  # the seconds of the first call, which compiles kernels or loads them
    error: float  # scaled so that a result of zeros has about 1


@dataclass(frozen=True)
class Result:
    name: str
    inputs: str
    cost: Cost
    traffic: str  # the names of the two limits that apply
    arithmetic: str
    sides: dict[str, Side]
    tolerance: float
    quality: dict[str, float]  # what quantization lost

    @property
    def seconds(self) -> float:
        return self.sides[OURS].seconds.median

    def is_correct(self, side: str = OURS) -> bool:
        return self.sides[side].error <= self.tolerance
