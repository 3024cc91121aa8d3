"""Backends that compile what the real ones would, for cards that need not be present, and run nothing.

They are for scripts: Triton cannot compile in a process that has used its interpreter. With FIRST_VARIANTS_ONLY
in the environment, they compile one variant of each kernel and only count the others.
"""

import os
import re
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pentode.backends.base import Backend
from pentode.backends.cuda import CudaBackend
from pentode.backends.cuda.compilers import binary_of
from pentode.backends.rocm import RocmBackend
from pentode.backends.triton.compiler import specialize_loop

CPU = torch.device("cpu")


def _family(name):
    """Generated kernels are variants of their generator."""
    return "formula" if "_kernel_" in name else re.sub(r"^decode_(?!attention).*", "decode", name)


class _Offline:
    copy_to_device, copy_to_host, memory_budget = Backend.copy_to_device, Backend.copy_to_host, Backend.memory_budget
    on_engine_stream, hand_over = Backend.on_engine_stream, Backend.hand_over

    def empty(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype)

    def result(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)  # no kernel fills it, and a stray NaN would fail the request

    def bind(self, launches):
        self.relauncher(launches)
        return lambda: None

    def upload(self, words):
        return torch.from_numpy(words)

    def note(self, kernel):
        if kernel in self.kernels:
            return
        name = getattr(kernel, "entry", None) or kernel.function.__name__
        if "FIRST_VARIANTS_ONLY" in os.environ and _family(name) in {_family(x) for x, _ in self.kernels.values()}:
            self.kernels[kernel] = name, 0
            return
        binary, shared_bytes = self._compile(kernel)
        assert binary.startswith(b"\x7fELF")
        self.kernels[kernel] = name, shared_bytes


class _Nvidia(_Offline, CudaBackend):
    def __init__(self, architecture):
        self.architecture, self.kernels = architecture, {}
        loading = {"load": self.note, "load_all": lambda kernels: [*map(self.note, kernels)]}
        super().__init__(CPU, gpu=SimpleNamespace(architecture=architecture, sm_count=132, l2_bytes=2**26, **loading))

    def _compile(self, kernel):
        binary = binary_of(kernel, self.architecture)
        return binary.cubin, binary.shared_bytes

    def relauncher(self, launches):
        self.load(launches)
        return lambda addresses: None

    def launcher(self, kernel):
        self.note(specialize_loop(kernel))
        return lambda programs, values: None


class _Amd(_Offline, RocmBackend):
    def __init__(self, architecture):
        super().__init__(CPU)
        self.target, self.kernels = GPUTarget("hip", architecture, 64), {}
        self._folder = tempfile.TemporaryDirectory()
        triton.knobs.cache.dir = self._folder.name

    def _compile(self, kernel):
        compiled = kernel.compile(self.target)
        return compiled.kernel, compiled.metadata.shared

    def _queuer(self, kernel):
        self.note(kernel)
        return lambda grid, values: None


def offline_backend(card):
    """For "sm_90" or "gfx942", say. Its `kernels` gives the name and the shared memory of each."""
    return _Nvidia(int(card.removeprefix("sm_"))) if card.startswith("sm_") else _Amd(card)
