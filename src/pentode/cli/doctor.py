"""pentode doctor"""

import os
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import get_args

from pentode import __version__
from pentode.cli.tables import Rows, print_sections
from pentode.core.errors import DeviceError


def doctor() -> None:
    """Show the devices, the instruction set, the kernels that each operator takes, and the cache folder."""
    print_sections(_sections())


def _sections() -> Iterator[tuple[str, Rows]]:
    import torch  # loaded here, and not for --help

    from pentode.backends.cache import cache_folder
    from pentode.backends.select import backend_for, devices, resolve_device
    from pentode.formula import Formula
    from pentode.ir.plan import Step

    libraries = [("python", platform.python_version()), ("torch", torch.__version__)]
    yield (
        f"pentode {__version__}",
        libraries + [(name, _version(name)) for name in ("llvmlite", "triton", "cuda-bindings")],
    )

    kinds = {"formulas": Formula} | {step.__name__: step for step in get_args(Step)}
    for device in devices():
        heading = f"device {device}" + (" (default)" if device == resolve_device(None) else "")
        try:
            backend = backend_for(device)
        except DeviceError as error:
            yield heading, [("unusable", str(error))]
        else:
            yield heading, [*backend.describe().items(), *((name, backend.route(step)) for name, step in kinds.items())]

    folder = cache_folder()
    writable = "yes" if _is_writable(folder) else "no, so every run compiles: set PENTODE_CACHE to another folder"
    kernels = str(sum(1 for _ in folder.glob("*.bin")))
    yield "kernel cache", [("folder", str(folder)), ("kernels", kernels), ("writable", writable)]


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed (only GPUs need it)"


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK)
