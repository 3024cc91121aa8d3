"""Compile every GPU kernel of a real-shaped model, for cards that need not be present.

Run as a script: Triton cannot compile in a process that has used its interpreter.
"""

import json
import sys
from collections import Counter

import torch

from pentode.backends.cuda import CudaBackend
from pentode.backends.cuda.compilers import specialize
from pentode.backends.triton.backend import TritonBackend
from pentode.formats import FORMATS
from pentode.model.load import load_on


class OfflineGpu:
    def __init__(self, architecture):
        self.architecture, self.binaries = architecture, {}

    def load(self, kernel):
        if kernel not in self.binaries:
            self.binaries[kernel] = kernel.compile(self.architecture)


class OfflineBackend(CudaBackend):
    """Compiles what the real backend would, and runs nothing."""

    look = TritonBackend.look

    def __init__(self, architecture):
        self.device, self._gpu, self._budget, self._prepared = (
            torch.device("cpu"),
            OfflineGpu(architecture),
            2**30,
            set(),
        )

    def empty(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype)

    def bind(self, launches):
        for launch in launches:
            self._gpu.load(specialize(launch)[0])
        return lambda: None


def main(folder, architecture, quant, dtype):
    backend = OfflineBackend(int(architecture))
    model, binaries = load_on(backend, folder, FORMATS.get(quant), getattr(torch, dtype)), backend._gpu.binaries
    model.generate([[5, 6, 1]], max_new_tokens=3)
    first_call = len(binaries)
    for batch, length, new_tokens in [(1, 1, 1), (2, 16, 70), (7, 33, 5), (16, 128, 5), (64, 17, 5), (130, 200, 2)]:
        model.generate([[5] * length] * batch, max_new_tokens=new_tokens)
    other_sizes = len(binaries) - first_call
    model.generate([[5, 6, 1]], max_new_tokens=3, num_beams=4, do_sample=True)
    model.encode([[5, 6, 1]], attention_mask=[[1, 0, 1]])
    model.score([[5, 6, 1]], [[7, 1]])
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in binaries.values())
    report = {
        "kernels": Counter(binary.entry for binary in binaries.values()),
        "new for other sizes": other_sizes,
        "most shared bytes": max(binary.shared_bytes for binary in binaries.values()),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
