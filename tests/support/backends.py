"""The backends under test."""

from functools import cache

import numpy as np
import pytest
import torch

from pentode.backends.cpu import CpuBackend, isa
from pentode.backends.twin import TwinBackend

# AMX adds only matmuls of many rows to VNNI, and has tests of its own.
COMPILED = [*(name for name, one in isa.ISAS.items() if not one.has_amx), "cuda"]
BACKENDS = [*COMPILED, "triton"]
# All that run here but the best instruction set and a real GPU. They share out the cases of a test marked `sweep`.
SECONDARY = [one.name for one in isa.runnable() if not one.has_amx][1:] + ["triton"] * (not torch.cuda.is_available())
TWIN = TwinBackend(torch.device("cpu"))


def seed_range(count, usual):
    """Those past the usual ones wait for --exhaustive, unless there is a GPU to test."""
    marks = [] if torch.cuda.is_available() else [pytest.mark.exhaustive]
    return [*range(usual), *(pytest.param(seed, marks=marks) for seed in range(usual, count))]


def open_backend(name):
    if name in isa.ISAS and isa.ISAS[name] not in isa.runnable():
        pytest.skip(f"this processor has no {name}")
    if name in ("cuda", "sm_80") and (torch.version.hip or not torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")
    if name == "triton":
        pytest.importorskip("triton")
    return _open(name)


@cache
def _open(name):
    if name in isa.ISAS:
        return CpuBackend(isa.ISAS[name])
    if name == "sm_80":
        from support.older_card import sm_80_backend

        return sm_80_backend(108)
    assert name in ("cuda", "triton"), f"nothing opens the backend {name!r}"
    if not torch.cuda.is_available():
        return _interpreter()
    from pentode.backends.cuda import CudaBackend
    from pentode.backends.rocm import RocmBackend

    # AMD's backend is Triton's kernels and launcher alone, so it runs on either maker's cards.
    return (CudaBackend if name == "cuda" else RocmBackend)(torch.device("cuda", 0))


def _interpreter():
    from triton.runtime import interpreter

    from pentode.backends.triton.backend import TritonBackend

    # It labels a comparison with its operands' type, and would spread a scalar's as a float.
    splat = interpreter.InterpreterBuilder.create_splat
    interpreter.InterpreterBuilder.create_splat = lambda self, kind, x: (
        interpreter.TensorHandle(np.full(kind.shape, x.data[0]), interpreter.tl.int1)
        if x.data.dtype == bool
        else splat(self, kind, x)
    )

    class Interpreter(TritonBackend):
        device = torch.device("cpu")

        def bind(self, launches):
            def run():
                with np.errstate(all="ignore"):  # as on a GPU, overflow is silent
                    for launch in launches:
                        overlap = {"OVERLAP": False} if "OVERLAP" in launch.kernel.arg_names else {}
                        launch.kernel[launch.grid](**launch.arguments, **overlap)

            return run

        def launcher(self, kernel):
            def queue(programs, values):
                types = kernel.parameters.values()
                values = [float(x) if t == torch.float32 else x for x, t in zip(values, types, strict=True)]
                with np.errstate(all="ignore"):
                    kernel.function[(programs,)](*values)

            return queue

        def queue(self, lower, *operands):
            self.bind(lower(*operands))()

        def upload(self, words):
            return torch.from_numpy(words)

    return Interpreter()
