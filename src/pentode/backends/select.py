"""From a device to its backend."""

import logging
from functools import cache
from importlib import import_module

import torch

from pentode.backends.base import Backend
from pentode.core.errors import ArgumentTypeError, DeviceError, first_line

log = logging.getLogger("pentode")

backends: dict[torch.device, Backend] = {}  # those opened so far


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Check that a device exists, and give it its index. None is the GPU if Pentode has kernels for it."""
    if device is None:
        device = _default_device()
    if not isinstance(device, str | torch.device):
        raise ArgumentTypeError(f"device must be a string such as 'cpu' or 'cuda:0', not {device!r}")
    try:
        device = torch.device(device)
    except RuntimeError:
        raise DeviceError(f"there is no device called {device!r}: choose from {_present()}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if torch.device(device.type, device.index or 0) not in devices():
        raise DeviceError(f"this machine has no device '{device}': choose from {_present()}")
    return torch.device(device.type, torch.accelerator.current_device_index()) if device.index is None else device


def devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    others = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    return [torch.device("cpu"), *others]


def backend_for(device: torch.device) -> Backend:
    return backends.get(device) or backends.setdefault(device, _open(device))


def _open(device: torch.device) -> Backend:
    # Imported here, so that each user loads only the compiler that their device needs.
    if device.type == "cpu":
        from pentode.backends.cpu import CpuBackend

        return CpuBackend()
    if (reason := _unserved(device)) is None:
        if missing := _missing_libraries():
            raise DeviceError(f"{missing}, or choose the device 'cpu'")
        return _gpu_backend(device)
    from pentode.backends.twin import TwinBackend

    log.warning("Running plain PyTorch on %s, which is slow: %s", device, reason)
    return TwinBackend(device)


def _default_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if reason := _unserved(torch.device("cuda")) or _missing_libraries():
        _warn_once(f"Running on the CPU, not the GPU: {reason}")
        return "cpu"
    return "cuda"


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _missing_libraries() -> str | None:
    packages = {"triton": "triton"} | ({} if torch.version.hip else {"cuda-bindings": "cuda.bindings.driver"})
    try:
        for module in packages.values():
            import_module(module)
    except ImportError as error:
        return f"the GPU kernels cannot load ({first_line(error)}): install {' and '.join(packages)}"
    return None


def _gpu_backend(device: torch.device) -> Backend:
    if torch.version.hip:
        from pentode.backends.rocm import RocmBackend

        return RocmBackend(device)
    from pentode.backends.cuda import CudaBackend

    return CudaBackend(device)


def _unserved(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "Pentode's GPU kernels need an NVIDIA or AMD card"
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        major, minor = capability
        return f"Pentode's GPU kernels need compute capability 8.0 or later, and this card has {major}.{minor}"
    return None


def _present() -> str:
    return ", ".join(map(str, devices()))
