"""The user's calibration file: UTF-8 text with one prompt a line."""

import logging
import os
import random

from pentode.core.errors import ArgumentError
from pentode.runtime.inputs import InputReader, Row, Truncated, sound

log = logging.getLogger("pentode")

_LEAST_TOKENS = 1024
# A layer's activations are held for all of them, and for their answers, at once.
_MOST_TOKENS, MOST_PROMPTS = 2**15, 1024
_MOST_CHARACTERS = 2**24


def read_prompts(name: str, reader: InputReader, longest: int) -> list[list[int]]:
    """The ids of its distinct prompts, or of a fixed random choice of them if there are too many."""
    rows = [Row(f"line {number} of {name}", line, None, longest) for line, number in _distinct_lines(name).items()]
    sources = sound(reader.sources(rows))
    if count := sum(isinstance(source.ids, Truncated) for source in sources):
        log.warning("%d of the lines of %s were cut to the model's limit of %d tokens", count, name, longest)
    prompts = [[*source.ids] for source in sources]
    total = sum(map(len, prompts))
    if total < _LEAST_TOKENS:
        found = f"{total} tokens in its distinct lines" if prompts else "no text"
        raise ArgumentError(f"{name} has {found}, and calibration needs {_LEAST_TOKENS} tokens: add more prompts")
    if total > _MOST_TOKENS or len(prompts) > MOST_PROMPTS:
        random.Random(0).shuffle(prompts)
        while total > _MOST_TOKENS or len(prompts) > MOST_PROMPTS:
            total -= len(prompts.pop())
        log.warning("%s has more text than calibration takes: using %d of its lines, at random", name, len(prompts))
    return prompts


def _distinct_lines(name: str) -> dict[str, int]:
    """With the number of each one's first appearance."""
    try:
        with open(os.path.expanduser(name), encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{name} is not UTF-8 text: save it as UTF-8") from None
    if "\0" in text:  # UTF-16 with no byte order mark passes for UTF-8
        raise ArgumentError(f"{name} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8 without them")
    if len(text) > _MOST_CHARACTERS:
        raise ArgumentError(f"{name} has over {_MOST_CHARACTERS} characters: a few hundred of its lines are enough")
    numbers: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if prompt := line.strip():
            numbers.setdefault(prompt, number)
    return numbers
