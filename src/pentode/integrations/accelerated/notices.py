"""Say once, for each model, what is left to transformers."""

import itertools
import logging
from collections.abc import Iterable

from torch.nn import Module

from pentode.core.torch_private import constant_when_compiled

log = logging.getLogger("pentode")

_numbers = itertools.count()
_said: set[tuple[int, str]] = set()


def enrol(modules: Iterable[Module]) -> None:
    """As parts of one model."""
    number = next(_numbers)
    for module in modules:
        vars(module).setdefault("_pentode_model", number)


def say_once(module: Module, reason: str) -> None:
    _say_once(getattr(module, "_pentode_model", -1), reason)


@constant_when_compiled
def _say_once(model: int, reason: str) -> None:
    if (model, reason) not in _said:
        _said.add((model, reason))
        log.warning("Pentode leaves part of this model to transformers: %s", reason)
