"""What is known of a case once it has run."""

from dataclasses import dataclass

from pentode.bench.timing import Spread
from pentode.core.facts import Cost

OURS = "pentode"


@dataclass(frozen=True)
class Result:
    name: str
    inputs: str
    times: dict[str, Spread]  # of one call: ours, then each rival's
    first_calls: dict[str, float]  # which compile kernels, or load them
    cost: Cost
    limit: str  # the one that binds
    floor: float  # the seconds that it allows
    error: float  # scaled so that a result of zeros has about 1
    tolerance: float
    quality: dict[str, float]  # what quantisation lost

    @property
    def is_correct(self) -> bool:
        return self.error <= self.tolerance

    @property
    def seconds(self) -> float:
        return self.times[OURS].median

    @property
    def share(self) -> float:
        return self.floor / self.seconds
