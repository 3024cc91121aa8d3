"""Load, launch and capture kernels through the CUDA driver. Triton's and NVRTC's kernels take the same path."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from torch import Tensor

from pentode.backends.cuda.compilers import CudaKernel, Kernel, binary_of, kernel_of
from pentode.backends.cuda.tapes import record_launch
from pentode.backends.tape import Address, Recording, active
from pentode.backends.triton.compiler import TritonKernel, overlaps
from pentode.backends.triton.launch import Launch, Tiled

_C_TYPES = {"i32": ctypes.c_int32, "fp32": ctypes.c_float}  # the others have 64 bits
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
_QUEUED_COPY_BYTES = 2**16  # up to this, the driver copies from pageable memory without waiting for the device
_ANY_ADDRESS = 2**32  # for a tensor that has none yet
# Besides COOPERATIVE_LAUNCH_TOO_LARGE, which a process gets if it has only a share of the card, as under MPS.
_COOPERATIVE_REFUSALS = {
    driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,
    driver.CUresult.CUDA_ERROR_NOT_PERMITTED,
    driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
    driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
}


class CooperativeLaunchError(RuntimeError):
    """The driver will not run all of a kernel's thread blocks at once. None has run, and the context is unharmed."""


def _checked(result: tuple[Any, ...], is_cooperative: bool = False) -> Any:
    if not result[0]:
        return result[-1]
    is_too_large = result[0] == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
    if is_too_large or (is_cooperative and result[0] in _COOPERATIVE_REFUSALS):
        raise CooperativeLaunchError(f"the CUDA driver refused a cooperative launch with {result[0].name}")
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU has no memory left for a kernel or a graph")
    raise RuntimeError(f"the CUDA driver reported {result[0].name}")


class Gpu:
    """One card's context, shared with PyTorch, and the kernels loaded into it. `with` makes it current."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        card = torch.cuda.get_device_properties(device)
        self.architecture, self.sm_count = 10 * card.major + card.minor, card.multi_processor_count
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        self._functions: dict[Kernel, tuple[Any, int]] = {}
        self._captured: list[np.ndarray] = []

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def load(self, kernel: Kernel) -> tuple[Any, int]:
        """The kernel's handle, and the shared memory that its compiler asked for."""
        if kernel not in self._functions:
            binary = binary_of(kernel, self.architecture)
            with self:
                module = _checked(driver.cuModuleLoadData(binary.cubin))
                function = _checked(driver.cuModuleGetFunction(module, binary.entry.encode()))
                if binary.shared_bytes:
                    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    _checked(driver.cuFuncSetAttribute(function, limit, binary.shared_bytes))
            self._functions[kernel] = function, binary.shared_bytes
        return self._functions[kernel]

    def stream(self) -> int:
        """PyTorch's current one."""
        return int(torch._C._cuda_getCurrentRawStream(self.device.index))

    def upload(self, words: np.ndarray) -> Tensor:
        """Queue a copy, without waiting for the stream. It may be captured in a user's CUDA graph."""
        table, stream = torch.empty(words.shape, dtype=torch.int64, device=self.device), self.stream()
        with self:
            if _checked(driver.cuStreamIsCapturing(stream)) != _NOT_CAPTURING:
                self._captured.append(words)  # each replay reads it again, and nothing tells us of the last
            for start in range(0, words.nbytes, _QUEUED_COPY_BYTES):
                nbytes = min(_QUEUED_COPY_BYTES, words.nbytes - start)
                _checked(driver.cuMemcpyHtoDAsync(table.data_ptr() + start, words.ctypes.data + start, nbytes, stream))
        return table


class Launcher:
    """Queues a formula's kernel on PyTorch's current stream, with a new size and new numbers each time."""

    def __init__(self, gpu: Gpu, kernel: TritonKernel) -> None:
        self._gpu, self._threads = gpu, 32 * kernel.warps
        self._function, self._shared_bytes = gpu.load(kernel)
        fields = [
            (name, _C_TYPES.get(kind, ctypes.c_int64)) for name, kind, _ in kernel.signature if kind != "constexpr"
        ]
        self._converters = [_converter(name, kind) for name, kind in fields]
        fields += [("scratch", ctypes.c_int64), ("profile", ctypes.c_int64)]  # Triton's own, unused
        layout = type("Arguments", (ctypes.Structure,), {"_fields_": fields})
        self._arguments, self._lock = layout(), threading.Lock()
        addresses = [ctypes.addressof(self._arguments) + getattr(layout, name).offset for name, _ in fields]
        self._addresses = (ctypes.c_void_p * len(fields))(*addresses)

    def __call__(self, programs: int, values: Sequence[float]) -> None:
        shape = programs, 1, 1, self._threads, 1, 1, self._shared_bytes
        if active.recording is not None:
            words = [convert(x) for convert, x in zip(self._converters, values, strict=False)]
            return record_launch(active.recording, self._gpu, self._function, shape, [*words, 0, 0])
        with self._lock, self._gpu:
            self._arguments.__init__(*values)
            addresses = ctypes.addressof(self._addresses)
            _checked(driver.cuLaunchKernel(self._function, *shape, self._gpu.stream(), addresses, 0))
        return None


class _TensorMap:
    """The copy engine's description of a matrix. The driver reads it when a launch is queued."""

    def __init__(self, tiled: Tiled) -> None:
        x, swizzle = tiled.tensor, getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tiled.box_bytes}B")
        self._map = _checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
                2,
                x.data_ptr() or _ANY_ADDRESS,
                [driver.cuuint64_t(x.shape[1] * x.itemsize), driver.cuuint64_t(len(x))],
                [driver.cuuint64_t(x.stride(0) * x.itemsize)],
                [driver.cuuint32_t(tiled.box_bytes), driver.cuuint32_t(tiled.box_rows)],
                [driver.cuuint32_t(1)] * 2,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        self.address = self._map.getPtr()

    def aim(self, address: int) -> None:
        _checked(driver.cuTensorMapReplaceAddress(self._map, address))


class _BoundLaunch:
    def __init__(self, gpu: Gpu, launch: Launch, follows_ours: bool) -> None:
        kernel, self._arguments = kernel_of(launch)
        self._function, shared_bytes = gpu.load(kernel)
        self._reached = launch.reached
        self._words = (ctypes.c_int64 * len(self._arguments))(*map(_word, self._arguments))
        addresses = [ctypes.addressof(self._words) + 8 * place for place in range(len(self._words))]
        self.aims: list[Callable[[int], None]] = []  # each takes a new address for one of the tensors
        for place, argument in enumerate(self._arguments):
            if isinstance(argument, Tensor):
                self.aims.append(partial(self._words.__setitem__, place))
            elif isinstance(argument, Tiled):
                with gpu:
                    tensor_map = _TensorMap(argument)
                addresses[place] = tensor_map.address
                self.aims.append(tensor_map.aim)
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)

        self._is_plain = launch.cluster == 1 and not any(isinstance(x, Tiled) for x in self._arguments)
        self._shape = *(*launch.grid, 1, 1)[:3], 32 * launch.warps, 1, 1, shared_bytes
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._shape[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = self._shape[3:6]
        config.sharedMemBytes = shared_bytes
        attributes = []
        if overlaps(gpu.architecture) and _may_start_early(kernel, follows_ours):
            attributes.append(early := _attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            early.value.programmaticStreamSerializationAllowed = 1
        self._is_cooperative = isinstance(kernel, CudaKernel) and kernel.is_cooperative
        if self._is_cooperative:
            attributes.append(together := _attribute("COOPERATIVE"))
            together.value.cooperative = 1
        if launch.cluster > 1:
            attributes.append(cluster := _attribute("CLUSTER_DIMENSION"))
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = 1, 1, launch.cluster
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def queue(self, stream: Any) -> None:
        self._config.hStream = stream
        result = driver.cuLaunchKernelEx(self._config, self._function, ctypes.addressof(self._addresses), 0)
        _checked(result, self._is_cooperative)

    def record(self, recording: Recording, gpu: Gpu, addresses: Iterator[int]) -> None:
        assert self._is_plain, "a tape takes no cluster and no tensor map"
        words = [Address(next(addresses)) if isinstance(x, Tensor) else _word(x) for x in self._arguments]
        record_launch(recording, gpu, self._function, self._shape, words)


class Chain:
    """Launches in a row. The first awaits all earlier work, so the others may at once read what that wrote."""

    def __init__(self, gpu: Gpu, launches: list[Launch]) -> None:
        self._gpu = gpu
        self._launches = [_BoundLaunch(gpu, launch, follows_ours=index > 0) for index, launch in enumerate(launches)]
        self._aims = [aim for launch in self._launches for aim in launch.aims]

    def queue(self, stream: Any) -> None:
        for launch in self._launches:
            launch.queue(stream)

    def queue_at(self, addresses: list[int]) -> None:
        """On PyTorch's current stream, with the launches' tensors moved to these addresses."""
        if active.recording is not None:
            remaining = iter(addresses)
            for launch in self._launches:
                launch.record(active.recording, self._gpu, remaining)
            return
        with self._gpu:
            for aim, address in zip(self._aims, addresses, strict=True):
                aim(address)
            self.queue(self._gpu.stream())


class Graph:
    """Queues a plan on PyTorch's current stream: kernel by kernel the first time, and after that as one CUDA graph."""

    def __init__(self, gpu: Gpu, launches: list[Launch]) -> None:
        self._gpu = gpu
        self._chain = Chain(gpu, launches)
        self._has_run = False
        self._graph: Any = None

    def __call__(self) -> None:
        stream = driver.CUstream(self._gpu.stream())
        with self._gpu:
            if self._has_run:
                self._graph = self._graph or self._capture()
                _checked(driver.cuGraphLaunch(self._graph, stream))
            else:
                self._chain.queue(stream)
                self._has_run = True

    def _capture(self) -> Any:
        # On a stream of its own and in the relaxed mode, so that other threads' work is neither caught nor refused.
        stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            _checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self._chain.queue(stream)
            finally:
                captured = driver.cuStreamEndCapture(stream)
            graph = _checked(driver.cuGraphInstantiate(_checked(captured), 0))
            driver.cuGraphDestroy(captured[-1])
        finally:
            driver.cuStreamDestroy(stream)
        weakref.finalize(self, driver.cuGraphExecDestroy, graph).atexit = False
        return graph


def _may_start_early(kernel: Kernel, follows_ours: bool) -> bool:
    """Whether it waits by itself for all that the kernel before it might write."""
    if isinstance(kernel, TritonKernel):
        return follows_ours and any(name == "OVERLAP" for name, _, _ in kernel.signature)
    return (follows_ours or kernel.awaits_first) and not kernel.is_cooperative


def _attribute(name: str) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute


def _converter(name: str, kind: Any) -> Callable[[Any], int]:
    """From the value of a formula's parameter to its word."""
    if name.endswith("_address"):
        return Address
    return (lambda number: _word(float(number))) if kind is ctypes.c_float else int


def _word(argument: Tensor | Tiled | float | None) -> int:
    """An argument in the low bytes of 64 bits."""
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument if isinstance(argument, int) else 0
