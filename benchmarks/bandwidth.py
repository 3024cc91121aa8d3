"""The CPU's operators that only stream memory, as a share of the speed of PyTorch's `copy_` and `fill_`.

An operator returns new memory, whose pages the system must first zero, so its rivals write to new memory too:

- same traffic: a copy of its input, and a fill of the rest of its result. It reads and writes what the operator must.
- copy: a copy that moves as many bytes in all. Beside an operator that expands, it has fewer pages to zero.
"""

import argparse
from functools import partial

import torch
from workloads import time_in_turns

from pentode import ops
from pentode.backends.select import backend_for
from pentode.formats import GGML_FORMATS

ROWS, COLUMNS = 6144, 10240
GROUPS = {"whole columns": 64, "parts of a column": 20480 * 48, "straddling groups": 96}


def cases():
    """Each one's name, its call and the bytes that it must read."""
    codes, weight = torch.randint(-128, 128, (ROWS, COLUMNS), dtype=torch.int8), torch.randn(ROWS, COLUMNS)
    for dtype in torch.float32, torch.float16:
        for kind, groups in GROUPS.items():
            scales, name = torch.rand(groups), f"{kind}, {str(dtype).removeprefix('torch.')}"
            expand = partial(ops.dequantize, codes, scales, COLUMNS, ROWS, groups, 0, dtype)
            yield f"dequantize, {name}", expand, codes.nbytes + scales.nbytes
            yield f"quantize_grouped, {name}", partial(ops.quantize_grouped, x := weight.to(dtype), groups), x.nbytes
    for name, block_format in GGML_FORMATS.items():
        data = torch.randint(0, 64, (2**25 // block_format.values * block_format.block_bytes,), dtype=torch.uint8)
        yield f"ggml_dequantize, {name}", partial(ops.ggml_dequantize, data, name), data.nbytes
    for length in 2048, 4096:
        table = torch.randn(32, 12, dtype=torch.float16)
        yield f"relative_position_bias, {length}", partial(ops.relative_position_bias, table, length), 0


def rivals(read, written):
    def new(count):
        return backend_for(torch.device("cpu")).result([count], torch.float32)

    def copy_then_fill():
        out = new(written // 4)
        out[: read // 4].copy_(source[: read // 4])
        out[read // 4 :].fill_(1)

    source = torch.rand((read + written) // 8)
    copy = {"copy": lambda: new(len(source)).copy_(source)}
    return copy if read > written else {"same traffic": copy_then_fill, **copy}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names have this text")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(f"{'':<48}{'ms':>8}{'same traffic':>14}{'copy':>8}")
    for name, call, read in cases():
        if options.only in name:
            written = (result[0] if isinstance(result := call(), tuple) else result).nbytes
            times = time_in_turns({"ours": call, **rivals(read, written)}, options.rounds)
            ours = times.pop("ours").median
            shares = {rival: f"{spread.median / ours:.0%}" for rival, spread in times.items()}
            print(f"{name:<48}{ours * 1e3:8.2f}{shares.get('same traffic', ''):>14}{shares['copy']:>8}", flush=True)


if __name__ == "__main__":
    main()
