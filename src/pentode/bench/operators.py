"""Time one operator's case beside PyTorch, and check each side's result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pentode.bench.case import Case, Setting
from pentode.bench.checks import Reference, cloned, quality, tensors_in
from pentode.bench.limits import matmul_arithmetic, working_set
from pentode.bench.result import OURS, Result, Side
from pentode.bench.timing import Rotation, repeated, seconds_of, time_calls
from pentode.core.errors import DeviceError, first_line
from pentode.core.facts import Cost, dtype_name
from pentode.core.sizes import ceil_div
from pentode.core.torch_private import dynamo_error, tree_leaves
from pentode.ops import analysis
from pentode.ops.packed import PackedTensor

_ROUNDS = 7


def time_case(case: Case, setting: Setting, compiles: bool) -> Result:
    torch.manual_seed(0)
    inputs, device = case.inputs(setting), setting.device
    cost = analysis.cost(case.operator, *inputs.ours)
    calls = {OURS: (case.operator, inputs.ours), "PyTorch": (case.plain, inputs.for_pytorch)}
    if compiles:
        calls["compiled"] = _compiled(case.plain), inputs.for_pytorch

    def rotation(function: Callable[..., Any], arguments: Sequence[Any]) -> Rotation:
        dense = sum(x.nbytes for x in tensors_in(arguments) if not isinstance(x, PackedTensor))
        copies = ceil_div(working_set(device), max(cost.bytes, dense))
        return Rotation(function, [cloned(arguments) for _ in range(copies)])

    rotations = {side: rotation(*call) for side, call in calls.items()}
    firsts = {side: seconds_of(repeated(call, [], 1, device.type)) for side, call in rotations.items()}
    times = time_calls(rotations, device.type, _ROUNDS, in_graph=case.in_graph and device.type == "cuda")
    rotations.clear()

    # Checked last, so that a call takes the same path as those that were timed.
    reference = Reference(case, inputs)
    return Result(
        name=case.name,
        inputs=", ".join(map(_described, tensors_in(inputs.ours))),
        cost=cost,
        traffic=_traffic(case, inputs.ours, cost),
        arithmetic=matmul_arithmetic(device, setting.dtype, case.matmul == "packed") if case.matmul else "float32",
        sides={side: Side(times[side], firsts[side], reference.error(*call)) for side, call in calls.items()},
        tolerance=reference.tolerance,
        quality=quality(case, inputs),
    )


def _described(x: torch.Tensor) -> str:
    return f"{x.format if isinstance(x, PackedTensor) else dtype_name(x.dtype)}{list(x.shape)}"


def _traffic(case: Case, arguments: Sequence[Any], cost: Cost) -> str:
    if case.in_place:
        return "update"
    written = sum(fact.nbytes for fact in tree_leaves(analysis.facts(case.operator, *arguments)))
    return "read" if written < cost.bytes / 10 else "write"


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # cases share functions, and PyTorch compiles each only a few times
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except dynamo_error() as error:
            raise DeviceError(f"torch.compile fails here: leave out --compile ({first_line(error)})") from None

    return call
