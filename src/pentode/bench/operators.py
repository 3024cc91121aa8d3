"""Time one operator's case beside PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pentode.bench.case import Case, Setting
from pentode.bench.checks import check, cloned, tensors_in
from pentode.bench.limits import Limits
from pentode.bench.result import OURS, Result
from pentode.bench.timing import Rotation, repeated, seconds_of, time_calls
from pentode.core.errors import DeviceError, first_line
from pentode.core.facts import Cost, dtype_name
from pentode.core.sizes import ceil_div
from pentode.ops.analysis import cost as cost_of
from pentode.ops.analysis import facts
from pentode.ops.packed import PackedTensor


def time_case(case: Case, setting: Setting, limits: Limits, rounds: int, compiles: bool, graphs: bool) -> Result:
    torch.manual_seed(0)
    inputs, device = case.inputs(setting), setting.device.type
    tensors, plain = tensors_in(inputs.ours), inputs.plain or inputs.ours
    cost = cost_of(case.operator, *inputs.ours) if tensors else Cost(0, 0)

    def rotation(function: Callable[..., Any], arguments: Sequence[Any]) -> Rotation:
        dense = sum(x.nbytes for x in tensors_in(arguments) if not isinstance(x, PackedTensor))
        copies = ceil_div(limits.working_set, max(cost.bytes, dense)) if tensors else 1
        return Rotation(function, [cloned(arguments) for _ in range(copies)])

    rotations = {OURS: rotation(case.operator, inputs.ours), "PyTorch": rotation(case.plain, plain)}
    if compiles and tensors:
        rotations["compiled"] = rotation(_compiled(case.plain), plain)
    first_calls = {name: seconds_of(repeated(call, [], 1, device)) for name, call in rotations.items()}
    times = time_calls(rotations, device, rounds, in_graph=graphs and device == "cuda" and bool(tensors))
    rotations.clear()

    arithmetic = dtype_name(setting.dtype) if case.arithmetic == "dtype" else case.arithmetic
    limit, floor = limits.binding(cost, _traffic(case, inputs.ours, cost), arithmetic) if tensors else ("host", 0)
    shapes = [f"{x.format if isinstance(x, PackedTensor) else dtype_name(x.dtype)}{list(x.shape)}" for x in tensors]
    # Checked last, so that the call takes the same path as those that were timed.
    return Result(case.name, ", ".join(shapes), times, first_calls, cost, limit, floor, *check(case, inputs))


def _traffic(case: Case, arguments: Sequence[Any], cost: Cost) -> str:
    if case.in_place:
        return "update"
    results = facts(case.operator, *arguments)
    written = sum(fact.nbytes for fact in (results if isinstance(results, tuple | list) else [results]))
    return "read" if written < cost.bytes / 10 else "copy"


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.exc import TorchDynamoException  # which is slow to load

    torch.compiler.reset()  # cases share functions, and PyTorch compiles each only a few times
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except TorchDynamoException as error:
            raise DeviceError(f"torch.compile fails here: leave out --compile ({first_line(error)})") from None

    return call
