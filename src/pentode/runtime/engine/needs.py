"""What a step must be able to do for the sequences that are running. Each kind of step is a program of its own."""

from typing import NamedTuple

from pentode.runtime.network import Screening


class Needs(NamedTuple):
    may_sample: bool
    has_controls: bool
    screening: Screening
