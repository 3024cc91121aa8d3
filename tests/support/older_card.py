"""The routes of compute capability 8.0, run on a later card: the driver assembles their PTX for it."""

from functools import cache
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget

from pentode.backends.cuda import CudaBackend, compilers, driver
from pentode.backends.cuda.compilers import Binary, CudaKernel, nvrtc


@cache
def _ptx_of(kernel, architecture):
    if isinstance(kernel, CudaKernel):
        with patch.multiple(nvrtc, nvrtcGetCUBINSize=nvrtc.nvrtcGetPTXSize, nvrtcGetCUBIN=nvrtc.nvrtcGetPTX):
            return Binary(compilers._run_nvrtc(kernel, architecture), kernel.entry, kernel.shared_bytes)
    compiled = kernel.compile(GPUTarget("cuda", architecture, 32))
    return Binary(compiled.asm["ptx"].encode() + b"\0", compiled.metadata.name, compiled.metadata.shared)


class _OlderGpu(driver.Gpu):
    def load_all(self, kernels):
        [*map(self.load, kernels)]

    def load(self, kernel):
        with patch.object(driver, "binary_of", _ptx_of):
            return super().load(kernel)


def sm_80_backend(most_sms):
    gpu = _OlderGpu(torch.device("cuda", 0))
    gpu.architecture, gpu.sm_count = 80, min(gpu.sm_count, most_sms)
    return CudaBackend(gpu.device, gpu)
