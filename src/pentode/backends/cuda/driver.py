"""Load, launch and capture kernels through the CUDA driver.

Every kernel, Triton's or NVRTC's, is launched by a `_Call`. A graph captures those calls, and a tape records them.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from torch import Tensor

from pentode.backends.cuda.bare import LaunchConfig, libcuda, quick_libcuda
from pentode.backends.cuda.compilers import CudaKernel, Kernel, binary_of, compile_together, kernel_of
from pentode.backends.tape import Address, Recording, active
from pentode.backends.triton.compiler import TritonKernel, overlaps
from pentode.backends.triton.launch import Launch, Tiled
from pentode.core import torch_private

_ADDRESS, _INTEGER, _FLOAT = ctypes.c_uint64, ctypes.c_int64, ctypes.c_float  # a 32-bit integer is the low half
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64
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


class _Thread(threading.local):
    def __init__(self) -> None:
        self.context = (ctypes.c_void_p * 1)()


class Gpu:
    """One card's context, shared with PyTorch, and the kernels loaded into it. `with` makes it current."""

    _thread = _Thread()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        card = torch.cuda.get_device_properties(device)
        self.architecture, self.sm_count = 10 * card.major + card.minor, card.multi_processor_count
        self.l2_bytes = card.L2_cache_size
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        self._context_address, self._get_current = int(self._context), quick_libcuda().cuCtxGetCurrent
        self._functions: dict[Kernel, tuple[Any, int]] = {}
        self._captured: list[np.ndarray] = []

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def is_current(self) -> bool:
        """Quicker than `with`."""
        self._get_current(context := self._thread.context)
        return bool(context[0] == self._context_address)

    def allocator(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        device, index, shape, strides = self.device, self.device.index, tuple(shape), tuple(strides)
        current_device, allocate = torch_private.current_device, torch_private.empty_strided_cuda

        def make() -> Any:
            if current_device() == index:
                return allocate(shape, strides, dtype)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        return make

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

    def load_all(self, kernels: list[Kernel]) -> None:
        compile_together({x for x in kernels if x not in self._functions}, self.architecture)
        for kernel in kernels:
            self.load(kernel)

    def stream(self) -> int:
        """PyTorch's current one."""
        stream: int = torch_private.current_raw_stream(self.device.index)
        return stream

    def upload(self, words: np.ndarray) -> Tensor:
        """Queue a copy, without waiting for the stream. It may be captured in a user's CUDA graph."""
        table, stream = torch.empty(words.shape, dtype=torch.int64, device=self.device), self.stream()
        with self:
            if is_capturing(stream):
                self._captured.append(words)  # each replay reads it again, and nothing tells us of the last
            for start in range(0, words.nbytes, _QUEUED_COPY_BYTES):
                nbytes = min(_QUEUED_COPY_BYTES, words.nbytes - start)
                _checked(driver.cuMemcpyHtoDAsync(table.data_ptr() + start, words.ctypes.data + start, nbytes, stream))
        return table


class _TensorMap:
    """TMA's description of a matrix. The driver reads it when a launch is queued."""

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
        self.address, self._matrix = self._map.getPtr(), 0

    def move_to(self, address: int) -> None:
        _checked(driver.cuTensorMapReplaceAddress(self._map, address))
        self._matrix = address

    def record(self, recording: Recording) -> Any:
        """A copy of the tape's own, which a call there moves."""
        room = ctypes.create_string_buffer(_TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
        copy = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _TENSOR_MAP_ALIGNMENT)
        ctypes.memmove(copy, self.address, _TENSOR_MAP_BYTES)
        recording.call(libcuda().cuTensorMapReplaceAddress, copy, Address(self._matrix))
        return copy


class _Call:
    """A loaded kernel, its configuration, and arguments that stay in place from one launch to the next."""

    def __init__(self, gpu: Gpu, kernel: Kernel, kinds: tuple[Any, ...], warps: int) -> None:
        self.config = driver.CUlaunchConfig()
        function, self.config.sharedMemBytes = gpu.load(kernel)
        self.config.gridDimX = self.config.gridDimY = self.config.gridDimZ = 1
        self.config.blockDimX, self.config.blockDimY, self.config.blockDimZ = 32 * warps, 1, 1
        self._is_cooperative = isinstance(kernel, CudaKernel) and kernel.is_cooperative
        layout = _layout(kinds)
        self.arguments, self.tensor_maps = layout(), dict[int, _TensorMap]()
        pointers = [ctypes.addressof(self.arguments) + getattr(layout, name).offset for name, _ in layout._fields_]
        self.pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self.bare_config, self._function = (
            LaunchConfig.from_address(self.config.getPtr()),
            ctypes.c_void_p(int(function)),
        )
        self._launch = partial(
            libcuda().cuLaunchKernelEx, ctypes.byref(self.bare_config), self._function, self.pointers, None
        )

    def queue(self) -> None:
        """On the configuration's stream."""
        if active.recording is not None:
            self._record(active.recording)
        elif status := self._launch():
            _checked((driver.CUresult(status),), self._is_cooperative)

    def _record(self, recording: Recording) -> None:
        words = [_word(getattr(self.arguments, name), kind) for name, kind in self.arguments._fields_]
        for place, tensor_map in self.tensor_maps.items():
            words[place] = tensor_map.record(recording)
        config = LaunchConfig.from_buffer_copy(self.bare_config)
        config.owner = self.config  # of the attributes
        recording.call(libcuda().cuLaunchKernelEx, ctypes.pointer(config), self._function, words, None)


class Launcher:
    """Queues a formula's kernel on PyTorch's current stream, with a new grid and new arguments each time."""

    def __init__(self, gpu: Gpu, kernel: TritonKernel, cluster: int = 1) -> None:
        kinds = [
            _ADDRESS if name.endswith("address") else _FLOAT if kind == "fp32" else _INTEGER
            for name, kind, _ in kernel.signature
        ]
        self._gpu, self._lock = gpu, threading.Lock()
        self._call = _Call(gpu, kernel, (*kinds, _INTEGER, _INTEGER), kernel.warps)  # Triton's two unused pointers
        if cluster > 1:
            sizes = (attribute := _attribute("CLUSTER_DIMENSION")).value.clusterDim
            sizes.x, sizes.y, sizes.z = cluster, 1, 1
            self._call.config.attrs, self._call.config.numAttrs = [attribute], 1

    def __call__(self, programs: int, values: Sequence[float]) -> None:
        call, gpu = self._call, self._gpu
        with self._lock:
            call.bare_config.grid_x, call.bare_config.stream = programs, gpu.stream()
            call.arguments.__init__(*values)
            if gpu.is_current():
                return call.queue()
            with gpu:
                return call.queue()


class Chain:
    """Launches in a row. The first awaits all earlier work, so the others may at once read what that wrote."""

    def __init__(self, gpu: Gpu, launches: list[Launch]) -> None:
        self._gpu, self._launches = gpu, launches  # which keep their tensors alive
        self._movers: list[Callable[[int], None]] = []  # each takes a new address for one of the tensors
        self._calls = [self._bind(launch, follows_ours=index > 0) for index, launch in enumerate(launches)]

    def queue(self, stream: int) -> None:
        for call in self._calls:
            call.bare_config.stream = stream
            call.queue()

    def queue_at(self, addresses: list[int]) -> None:
        """On PyTorch's current stream, with the launches' tensors moved to these addresses."""
        with self._gpu:
            for move, address in zip(self._movers, addresses, strict=True):
                move(address)
            self.queue(self._gpu.stream())

    def _bind(self, launch: Launch, follows_ours: bool) -> _Call:
        kernel, values = kernel_of(launch)
        kinds = tuple(
            _ADDRESS if isinstance(x, Tensor) else _FLOAT if isinstance(x, float) else _INTEGER for x in values
        )
        call = _Call(self._gpu, kernel, kinds, launch.warps)
        for place, value in enumerate(values):
            assign = partial(setattr, call.arguments, call.arguments._fields_[place][0])
            if isinstance(value, Tensor):
                assign(value.data_ptr())
                self._movers.append(assign)
            elif isinstance(value, Tiled):
                with self._gpu:
                    tensor_map = _TensorMap(value)
                call.pointers[place], call.tensor_maps[place] = tensor_map.address, tensor_map
                self._movers.append(tensor_map.move_to)
            elif value is not None:
                assign(value)

        config, attributes = call.config, []
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        if overlaps(self._gpu.architecture) and _may_start_early(kernel, follows_ours):
            attributes.append(early := _attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            early.value.programmaticStreamSerializationAllowed = 1
        if isinstance(kernel, CudaKernel) and kernel.is_cooperative:
            attributes.append(together := _attribute("COOPERATIVE"))
            together.value.cooperative = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return call


class Graph:
    """Queues a plan on PyTorch's current stream: kernel by kernel the first time, and after that as one CUDA graph.

    Its buffers never move, so one call to the driver replaces one for each kernel.
    """

    def __init__(self, gpu: Gpu, launches: list[Launch]) -> None:
        self._gpu = gpu
        self._chain = Chain(gpu, launches)
        self._has_run = False
        self._graph: Captured | None = None

    def __call__(self) -> None:
        stream = self._gpu.stream()
        with self._gpu:
            if self._has_run:
                self._graph = self._graph or Captured(self._chain.queue)
                self._graph.launch(stream)
            else:
                self._chain.queue(stream)
                self._has_run = True


class Captured:
    """What a function queues on the stream that it is given, as a CUDA graph. The context must be current."""

    def __init__(self, queue: Callable[[int], None]) -> None:
        # On a stream of its own and in the relaxed mode, so that other threads' work is neither caught nor refused.
        stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            _checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                queue(int(stream))
            finally:
                captured = driver.cuStreamEndCapture(stream)
            self._graph = _checked(driver.cuGraphInstantiate(_checked(captured), 0))
            driver.cuGraphDestroy(captured[-1])
        finally:
            driver.cuStreamDestroy(stream)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._graph).atexit = False

    def launch(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._graph, stream))


def is_capturing(stream: int) -> bool:
    return bool(_checked(driver.cuStreamIsCapturing(stream)) != _NOT_CAPTURING)


def _may_start_early(kernel: Kernel, follows_ours: bool) -> bool:
    """Whether it waits by itself for all that the kernel before it might write."""
    if isinstance(kernel, TritonKernel):
        return follows_ours and any(name == "OVERLAP" for name, _, _ in kernel.signature)
    return (follows_ours or kernel.awaits_first) and not kernel.is_cooperative


def _attribute(name: str) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute


@cache
def _layout(kinds: tuple[Any, ...]) -> Any:
    fields = [(f"argument{place}", kind) for place, kind in enumerate(kinds)]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def _word(argument: Any, kind: Any) -> Any:
    """For a tape: an argument in the low bytes of 64 bits."""
    if kind is _FLOAT:
        return int.from_bytes(struct.pack("<f", argument), "little")
    return Address(argument) if kind is _ADDRESS else int(argument)
