"""What a device can do at best, measured, and how near a result comes to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from pentode.backends.cpu import isa
from pentode.backends.select import backend_for
from pentode.bench.peaks import amx_peak_rate, peak_rate
from pentode.bench.result import Result
from pentode.bench.timing import Rotation, Runner, time_calls
from pentode.core.facts import dtype_name

_ROUNDS = 11
_CPU_MATRIX, _GPU_MATRIX = 1024, 8192
_LEAST_BYTES, _MOST_BYTES = 2**27, 2**30  # a virtual machine may report no caches, or those of its whole host

_Probe = tuple[str, Runner, int]  # a limit, something that strives for it, and its bytes or operations


@dataclass(frozen=True)
class Limits:
    bandwidth: dict[str, float]  # bytes each second: to "read", to "write" results elsewhere, and to "update" in place
    arithmetic: dict[str, float]  # operations each second, by the factors' type

    def share(self, result: Result) -> tuple[str, float]:
        """The limit that allows the least speed, and the share of it that Pentode reached."""
        floors = {
            result.traffic: result.cost.bytes / self.bandwidth[result.traffic],
            result.arithmetic: result.cost.operations / self.arithmetic[result.arithmetic],
        }
        name = max(floors, key=floors.__getitem__)
        return name, floors[name] / result.seconds

    def raised_to(self, other: "Limits") -> "Limits":
        return Limits(
            {name: max(rate, other.bandwidth[name]) for name, rate in self.bandwidth.items()},
            {name: max(rate, other.arithmetic[name]) for name, rate in self.arithmetic.items()},
        )


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    arithmetic = _best_rates(list(_products(device, dtype)), device)
    if device.type == "cpu":
        arithmetic |= {"float32": max(arithmetic["float32"], peak_rate(False)), "int8": peak_rate(True)}
        if isa.chosen().has_amx:
            arithmetic["bfloat16"] = max(arithmetic.get("bfloat16", 0), amx_peak_rate())
    arithmetic[dtype_name(dtype)] = max(arithmetic[dtype_name(dtype)], arithmetic["float32"])  # halves can be widened
    return Limits(_best_rates(list(_streams(device)), device), arithmetic)


def matmul_arithmetic(device: torch.device, dtype: torch.dtype, is_packed: bool) -> str:
    """The limit on a matmul. With enough rows to meet it, a GPU and AMX decode packed weights to floats."""
    if is_packed and device.type == "cpu":
        return "bfloat16" if isa.chosen().has_amx else "int8"
    return dtype_name(dtype)


def working_set(device: torch.device) -> int:
    """So many bytes that the caches hold few of them."""
    return min(max(4 * _cache_bytes(device), _LEAST_BYTES), _MOST_BYTES)


def _streams(device: torch.device) -> Iterator[_Probe]:
    nbytes = working_set(device)
    # The backend's buffers, since on the CPU those have huge pages, as weights do.
    a, b, out = (backend_for(device).empty(nbytes // 4).fill_(1) for _ in range(3))
    yield "read", a.sum, nbytes
    yield "read", partial(torch.dot, a, b), 2 * nbytes
    yield "write", partial(out.copy_, a), 2 * nbytes
    yield "write", partial(torch.add, a, b, out=out), 3 * nbytes
    yield "update", out.neg_, 2 * nbytes


def _products(device: torch.device, dtype: torch.dtype) -> Iterator[_Probe]:
    size = _CPU_MATRIX if device.type == "cpu" else _GPU_MATRIX
    for kind in dict.fromkeys([torch.float32, dtype]):
        a, b, out = torch.randn(3, size, size, dtype=kind, device=device)
        yield dtype_name(kind), partial(torch.mm, a, b.T, out=out), 2 * size**3


def _best_rates(probes: list[_Probe], device: torch.device) -> dict[str, float]:
    """A limit is the quickest round of its quickest probe."""
    times = time_calls({run: Rotation(run, [[]]) for _, run, _ in probes}, device.type, _ROUNDS)
    rates: dict[str, float] = {}
    for name, run, amount in probes:
        rates[name] = max(rates.get(name, 0), amount / times[run].least)
    return rates


def _cache_bytes(device: torch.device) -> int:
    """Of the last level, or 0 where the system does not say."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    sizes = Path("/sys/devices/system/cpu").glob("cpu*/cache/index3/size")
    by_sharers = {size.with_name("shared_cpu_list").read_text(): size.read_text() for size in sizes}
    return sum(1024 * int(size.strip().removesuffix("K")) for size in by_sharers.values())
