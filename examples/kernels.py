"""Kernels that are often written by hand. Each runs on the CPU and the GPU, and has a derived backward pass."""

import torch

import pentode
from pentode import math


@pentode.kernel
def add_and_norm(x, residual, weight, eps=1e-6):
    """The new residual stream, and its RMS norm."""
    total = x + residual
    return total, total * math.rsqrt(math.mean(total * total, axis=-1) + eps) * weight


@pentode.kernel
def rotary(first, second, base=10_000.0):
    """Rotary embedding of a head's two halves, each [..., positions, pairs]."""
    pair = math.index(first, -1)
    angle = math.index(first, -2) * base ** (-pair / (math.max(pair, axis=-1) + 1))
    cos, sin = math.cos(angle), math.sin(angle)
    return first * cos - second * sin, first * sin + second * cos


@pentode.kernel
def swiglu(gate, up):
    return gate * math.sigmoid(gate) * up


@pentode.kernel
def distillation_loss(student, teacher, temperature=2.0):
    """The mean KL divergence of the student's softened logits from the teacher's."""
    softened = (x * (1 / temperature) for x in (math.detach(teacher), student))
    p, q = (x - math.logsumexp(x, axis=-1) for x in softened)
    return math.mean(math.cast(math.sum(math.exp(p) * (p - q), axis=-1) * temperature**2, torch.float32))


if __name__ == "__main__":
    student, teacher = torch.randn(8, 32_128, requires_grad=True), torch.randn(8, 32_128)
    distillation_loss(student, teacher).backward()
    print(distillation_loss.lower(student, teacher).backward().source("cuda"))
