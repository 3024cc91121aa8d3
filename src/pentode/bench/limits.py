"""What a device can do at best, measured, and the least time that this leaves for a cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from pentode.backends.cpu import isa
from pentode.backends.select import backend_for
from pentode.bench.peaks import peak_probe
from pentode.bench.timing import Rotation, Runner, time_calls
from pentode.core.facts import Cost, dtype_name

_ROUNDS = 11
_MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
_LEAST_BYTES, _MOST_BYTES = 2**27, 2**30  # a virtual machine reports the caches of its whole host


@dataclass(frozen=True)
class Limits:
    bandwidth: dict[str, float]  # bytes read and written each second, in a "read", a "copy" and an "update" in place
    arithmetic: dict[str, float]  # operations each second, by the factors' type
    working_set: int  # bytes that the caches cannot hold

    def binding(self, cost: Cost, traffic: str, arithmetic: str) -> tuple[str, float]:
        """The limit that takes longest over this cost, and its seconds."""
        floors = {traffic: cost.bytes / self.bandwidth[traffic]}
        floors[arithmetic] = cost.operations / self.arithmetic[arithmetic]
        return max(floors.items(), key=lambda floor: floor[1])


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    working_set = min(max(4 * _cache_bytes(device), _LEAST_BYTES), _MOST_BYTES)
    bandwidth = _best_rates(list(_streams(device, working_set)), device)
    arithmetic = _best_rates(list(_multipliers(device, dtype)), device)
    # Halves can always be widened.
    arithmetic[dtype_name(dtype)] = max(arithmetic[dtype_name(dtype)], arithmetic["float32"])
    return Limits(bandwidth, arithmetic, working_set)


_Probe = tuple[str, Runner, int]  # a limit, something that strives for it, and its bytes or operations


def _streams(device: torch.device, nbytes: int) -> Iterator[_Probe]:
    source, target = (backend_for(device).empty(nbytes // 4).fill_(1) for _ in range(2))
    yield "read", source.sum, nbytes
    yield "copy", partial(target.copy_, source), 2 * nbytes
    yield "update", target.neg_, 2 * nbytes


def _multipliers(device: torch.device, dtype: torch.dtype) -> Iterator[_Probe]:
    size = _MATRIX_SIZES[device.type]
    for kind in dict.fromkeys([torch.float32, dtype]):
        a, b, out = torch.randn(3, size, size, dtype=kind, device=device)
        yield dtype_name(kind), partial(torch.mm, a, b.T, out=out), 2 * size**3
    if device.type == "cpu":
        yield "float32", *peak_probe(isa.chosen(), on_bytes=False)
        yield "int8", *peak_probe(isa.chosen(), on_bytes=True)
    else:
        a, b = torch.randint(-128, 128, (2, size, size), dtype=torch.int8, device=device)
        yield "int8", partial(torch._int_mm, a, b.T), 2 * size**3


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
