"""The golden vectors of the operators."""

import json
from pathlib import Path

import numpy as np
import torch

_FOLDER = Path(__file__).parents[1] / "data" / "golden"
_CASES = json.loads((_FOLDER / "manifest.json").read_text())["cases"]


def cases_of(*operators):
    return [case for case in _CASES if case["op"] in operators]


def arrays_of(case, device="cpu"):
    """The inputs and the outputs, by name."""
    if "file" not in case:
        return {}, {}
    with np.load(_FOLDER / case["file"]) as file:
        return tuple(
            {name: torch.from_numpy(file[f"{case['key']}/{side}/{name}"]).to(device) for name in case.get(names, [])}
            for side, names in (("in", "inputs"), ("out", "outputs"))
        )


def arguments_of(case, inputs):
    """By keyword. The inputs `data.0`, `data.1` and so on make the list `data`."""
    listed = [tensor for name, tensor in inputs.items() if name.startswith("data.")]
    attributes = {name: getattr(torch, x) if name == "dtype" else x for name, x in case["attrs"].items()}
    return ({"data": listed} if listed else inputs) | attributes
