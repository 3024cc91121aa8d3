"""The backends under test."""

from functools import cache

import numpy as np
import pytest
import torch

from pentode.backends.cpu import CpuBackend, isa
from pentode.backends.twin import TwinBackend

COMPILED = [*isa.ISAS, "cuda"]
BACKENDS = [*COMPILED, "triton"]
TWIN = TwinBackend(torch.device("cpu"))


def open_backend(name):
    if name in isa.ISAS and isa.ISAS[name] not in isa.runnable():
        pytest.skip(f"this processor has no {name}")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if name == "triton":
        pytest.importorskip("triton")
    return _open(name)


@cache
def _open(name):
    if name in isa.ISAS:
        return CpuBackend(isa.ISAS[name])
    if not torch.cuda.is_available():
        return _interpreter()
    from pentode.backends.cuda import CudaBackend
    from pentode.backends.triton.backend import TritonBackend

    class TritonOnly(CudaBackend):
        routes = TritonBackend.routes

    return (CudaBackend if name == "cuda" else TritonOnly)(torch.device("cuda", 0))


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
                        launch.kernel[launch.grid](**launch.arguments, OVERLAP=False)

            return run

        def launcher(self, kernel):
            def queue(programs, values):
                types = kernel.parameters.values()
                values = [float(x) if t == torch.float32 else x for x, t in zip(values, types, strict=True)]
                with np.errstate(all="ignore"):
                    kernel.function[(programs,)](*values)

            return queue

        def relauncher(self, launch, changing):
            def queue(tensors):
                with np.errstate(all="ignore"):
                    launch.kernel[launch.grid](**launch.arguments | dict(zip(changing, tensors, strict=True)))

            return queue

        def upload(self, words):
            return torch.from_numpy(words)

    return Interpreter()
