"""The routes of a linear step through warpgroup_product.cu. Triton's matrix product is their partner."""

from dataclasses import dataclass

import torch

from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.epilogues import epilogue_defines
from pentode.backends.plan import Linear
from pentode.backends.triton.launch import Launch, Scratch, Tiled
from pentode.backends.triton.linear import normalized
from pentode.backends.triton.planes import weight_arguments
from pentode.core.facts import dtype_name
from pentode.core.sizes import ceil_div
from pentode.formats import BLOCK

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
_PROCESSORS = 132
_MOST_SHARES = 8  # thread blocks in a cluster
_BARRIER_BYTES = 1024


@dataclass(frozen=True)
class WarpgroupProduct:
    tokens: int
    groups: int  # of four warps, each with 64 features
    stage_bytes: int  # shared memory for the ring
    resident: int  # thread blocks that fit on a processor
    depth: int = 128
    shares: int = 0

    @property
    def rows(self) -> int:
        return self.tokens

    def suits(self, step: Linear) -> bool:
        return len(step.x) <= self.tokens

    def launches(self, step: Linear, scratch: Scratch) -> list[Launch]:
        (x, before), weights = normalized(step, scratch), weight_arguments(step.weight)
        features, bits = 64 * self.groups, weights["BITS"]
        depth = min(self.depth, 1024 // bits)
        stage = depth * (2 * self.tokens + features * bits // 8)
        stages = self.stage_bytes // stage
        defines = (
            *epilogue_defines(step),
            ("Input", dtype_name(x.dtype)),
            ("INPUT_PAIR", f'"{_PTX_TYPES[x.dtype]}x2"'),
            ("Scale", dtype_name(weights["scales"].dtype)),
            ("BITS", bits),
            ("GROUPS", self.groups),
            ("TOKENS", self.tokens),
            ("DEPTH", depth),
            ("STAGES", stages),
            ("RESIDENT", self.resident),
            ("MULTIPLY(a, b, c, d, x)", _instruction(self.tokens, _PTX_TYPES[x.dtype])),
        )
        shared_bytes = max(stages * stage, 4 * self.tokens * (features + 4)) + _BARRIER_BYTES
        arguments = {
            "x": Tiled(x, self.tokens, 128),
            "codes": Tiled(weights["weights"].flatten(1), features, depth * bits // 8),
            "scales": weights["scales"],
            "blocks": step.weight.columns // BLOCK,
            "tokens": len(x),
            "features": step.weight.rows,
            "out": step.out,
            "out_stride": step.out.stride(0),
        }
        across, down = ceil_div(step.weight.rows, features), ceil_div(len(x), self.tokens)
        shares = self.shares or self._shares(across * down, ceil_div(step.weight.columns, depth))
        kernel = CudaKernel("warpgroup_product.cu", "warpgroup_product", defines, shared_bytes)
        return [*before, Launch(kernel, (across, down, shares), arguments, 4 * self.groups, cluster=shares)]

    def _shares(self, tiles: int, steps: int) -> int:
        return max(1, min(_PROCESSORS * self.resident // tiles, steps // 2, _MOST_SHARES))


WARPGROUP_ROUTES = (
    WarpgroupProduct(32, 2, 108 * 1024, 2),
    WarpgroupProduct(128, 2, 200 * 1024, 1),
    WarpgroupProduct(256, 2, 224 * 1024, 1),
)


def accepts(step: Linear) -> bool:
    if step.norm:
        return step.weight.is_packed and step.precision in _PTX_TYPES
    return step.weight.is_packed and step.x.dtype in _PTX_TYPES and step.is_aligned


def _instruction(tokens: int, kind: str) -> str:
    """Inline assembly must name each of its registers."""
    count = tokens // 2
    sums, weights = (", ".join(f"%{i}" for i in run) for run in (range(count), range(count, count + 4)))
    text = f"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind} {{{sums}}}, {{{weights}}}, %{count + 4}"
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f'asm volatile("{text}, 1, 1, 1, 0;" : {outputs} : "r"(a), "r"(b), "r"(c), "r"(d), "l"(x))'
