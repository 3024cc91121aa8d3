"""The same values, laid out in other ways."""

import torch

from support.rig import SENTINEL


def scrambled(values, draw):
    """With its axes in a random order, and perhaps gaps and an odd start. `._base` is otherwise full of sentinels."""
    order = draw.sample(range(values.dim()), values.dim()) if draw.random() < 0.6 else range(values.dim())
    strides, step = [0] * values.dim(), draw.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis], step = step, step * values.shape[axis] + draw.choice([0, 0, 3, 16])
    start = draw.choice([0, 16, 1])
    frame = torch.full([start + step + 16], SENTINEL, device=values.device).to(torch.int8).to(values.dtype)
    return frame.as_strided(values.shape, strides, start).copy_(values)
