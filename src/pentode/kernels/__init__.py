"""Formulas on tensors: planning a call, autograd, torch.compile, and the `kernel` decorator."""

from pentode.kernels.kernel import Kernel, kernel

__all__ = ["Kernel", "kernel"]
