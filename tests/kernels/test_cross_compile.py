"""Code for hardware that this machine may lack must at least compile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import TINY, random_t5

from pentode.backends.cpu import CpuBackend, isa, jit
from pentode.formats import Q4_0
from pentode.model.load import load_on

GPU_KERNELS = {
    *("packed_product", "round_rows", "vector_product", "matrix_product", "look_up", "normalize"),
    *("attend", "attend_slots", "nominate", "advance", "advance_beams"),
}


def report_of(script, *arguments):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    command = [sys.executable, Path(__file__).parents[1] / "support" / script, *arguments]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_attention_kernels_fit_the_smallest_card():
    names, shared_bytes = zip(*report_of("cross_compile_attention.py", "80"), strict=True)
    assert set(names) == {"attend_batch", "query_gradients", "key_gradients", "dense_bias"}
    assert max(shared_bytes) <= 99 * 1024


def test_formula_kernels_are_wide_and_exact():
    report = report_of("cross_compile_formulas.py", "80")
    for name in ("flat", "list", "sums"):
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(report[name])
    arithmetic = {instruction for instruction in report["flat"] if "global" not in instruction}
    assert arithmetic == {"div.rn.f32", "sqrt.rn.f32", "cvt.rmi.f32.f32"}


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(("quant", "dtype"), [("q4_0", "bfloat16"), ("q8_0", "float16"), ("none", "float32")])
def test_gpu_kernels(tmp_path, architecture, quant, dtype):
    shapes = {"vocab_size": 32128, "d_model": 512, "d_kv": 64, "num_heads": 6, "d_ff": 1024, "num_layers": 1}
    random_t5(tmp_path, feed_forward_proj="gated-gelu", **shapes)
    report = report_of("cross_compile.py", tmp_path, str(architecture), quant, dtype)
    assert set(report["kernels"]) == GPU_KERNELS - ({"packed_product", "round_rows"} if quant == "none" else set())
    assert report["new for other sizes"] == 0
    assert report["most shared bytes"] <= 99 * 1024


@pytest.mark.skipif(isa.AVX2 not in isa.runnable(), reason="LLVM is set up for this processor's family only")
def test_avx512_kernels():
    variants = set()

    class Recorder(CpuBackend):
        def compile(self, plan):
            variants.update(task.variant for task in CpuBackend(isa.AVX512_VNNI).lower(plan, threads=2))
            return super().compile(plan)

    load_on(Recorder(isa.AVX2), TINY, Q4_0).generate([[5, 2]], max_new_tokens=2, num_beams=2)
    code = [jit.assembly(variant, isa.AVX512_VNNI) for variant in variants]
    assert sum("vpdpbusd" in text and "%zmm" in text for text in code) >= 3
