"""Code for hardware that this machine may lack must at least compile.

Without --exhaustive, that is one variant of each of a model's GPU kernels, for one card.
"""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from support.checkpoints import TINY, random_model, random_t5

import pentode
from pentode.backends.cpu import CpuBackend, isa, jit
from pentode.formats import Q4_0, Q8_0
from pentode.formats.k_quants import Q6_K
from pentode.ir.plan import Matrix
from pentode.runtime.load import load_on

# The smallest cards of compute capability 8 have 99 KB.
SHARED_KILOBYTES = {"sm_80": 99, "sm_90": 227, "gfx90a": 64, "gfx942": 64}
MODEL_KERNELS = {
    *("gemv", "gemm", "look_up", "normalize"),
    *("attend", "decode_attention", "sample", "advance", "advance_beams", "store_kv"),
}
OPERATOR_KERNELS = {
    *("attend_batch", "query_gradients", "key_gradients"),
    *("dense_bias", "encode", "dequantize", "block_matmul"),
}
NVRTC_KERNELS = {"split_matmul", "stream_matmul", "tiled_matmul"}


@pytest.fixture
def report_of(is_exhaustive):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    environment = os.environ | {"TRITON_INTERPRET": "0"} | ({} if is_exhaustive else {"FIRST_VARIANTS_ONLY": "1"})

    def run(script, *arguments):
        command = [sys.executable, Path(__file__).parents[1] / "support" / script, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Performance Loss" not in done.stderr
        return json.loads(done.stdout)

    return run


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def names_that_fit(report, card):
    assert [kernel for kernel in report["kernels"] if kernel[1] > 1024 * SHARED_KILOBYTES[card]] == []
    return {name for name, _ in report["kernels"]}


def test_every_triton_kernel_is_listed_here():
    source = "".join(path.read_text() for path in Path(pentode.__file__).parent.glob("backends/triton/*.py"))
    assert (
        set(re.findall(r"(?:\bLaunch|\b_launch)\(([a-z]\w+),", source)) - {"kernel"} == MODEL_KERNELS | OPERATOR_KERNELS
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", ["sm_80", "gfx942", "gfx90a"])
def test_operator_kernels(report_of, card):
    names = names_that_fit(report_of("cross_compile_operators.py", card), card)
    assert names >= OPERATOR_KERNELS
    assert sum(name.startswith("decode_") for name in names) == 10
    assert sum("_kernel_" in name for name in names) >= 5  # formulas
    assert card == "sm_80" or not names & NVRTC_KERNELS


def test_formula_kernels_are_wide_and_exact(report_of):
    report = report_of("cross_compile_formulas.py", "80", "flat", "list", "sums")
    for name in ("flat", "list", "sums"):
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(report[name])
    arithmetic = {instruction for instruction in report["flat"] if "global" not in instruction}
    assert arithmetic == {"div.rn.f32", "sqrt.rn.f32", "cvt.rmi.f32.f32"}


def model_cases():
    """Between them, the usual two have every kernel."""
    usual = ("Bart", "sm_90", "q4_0"), ("T5", "gfx942", "none")
    for family, card in product(("T5", "Bart"), SHARED_KILOBYTES):
        for quant, dtype in ("q4_0", "bfloat16"), ("q8_0", "float16"), ("none", "float32"):
            yield (pytest.param if (family, card, quant) in usual else exhaustive)(family, card, quant, dtype)


@pytest.mark.parametrize(("family", "card", "quant", "dtype"), list(model_cases()))
def test_model_kernels(report_of, tmp_path, family, card, quant, dtype):
    if family == "T5":
        shapes = {"vocab_size": 32128, "d_model": 512, "d_kv": 64, "num_heads": 6, "d_ff": 1024, "num_layers": 1}
        random_t5(tmp_path, feed_forward_proj="gated-gelu", **shapes)
    else:
        shapes = {"vocab_size": 32101, "d_model": 512, "decoder_attention_heads": 8, "decoder_ffn_dim": 1024}
        random_model(tmp_path, family, max_position_embeddings=256, forced_eos_token_id=None, **shapes)
    report = report_of("cross_compile.py", card, tmp_path, quant, dtype)
    names = names_that_fit(report, card)
    if card.startswith("gfx") or quant == "none":
        assert names - {"encode"} == MODEL_KERNELS
    else:
        assert names >= {"persistent", *MODEL_KERNELS, *NVRTC_KERNELS} - {"gemv", "gemm"}
    assert report["new for other sizes"] == 0


@pytest.mark.parametrize("kilobytes", [99, 227])
def test_stream_routes_fit_the_card_or_are_left_out(kilobytes):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from pentode.backends.cuda.stream_matmul import stream_routes

    def limits(rows, columns, stored_as):
        weight = Matrix(rows, columns, stored_as, None)
        routes = list(stream_routes(weight, 1024 * kilobytes, sm_count=132))
        assert all(route.shared_bytes(weight) <= 1024 * kilobytes for route in routes)
        return [route.most_rows for route in routes]

    for stored_as in Q4_0, Q8_0, Q6_K:
        for shape in (1, 256), (20480, 4096), (4096, 10240), (250112, 1024):
            assert limits(*shape, stored_as) == [8, 16, 32]
        assert limits(64, 2**18, stored_as) == []


def test_an_empty_nvrtc_log_is_not_written_into_pythons_shared_bytes():
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from pentode.backends.cuda import compilers

    sizes = dict.fromkeys(("TILES", "OCTETS", "ACROSS", "DOWN", "SHARERS"), 1) | {"RUN": 8, "STAGES": 2}
    defines = ("Word", "short"), *sizes.items()
    assert compilers._run_nvrtc(compilers.CudaKernel("block_matmul.cu", "", defines), 80).startswith(b"\x7fELF")
    assert [bytes([value])[0] for value in range(256)] == list(range(256))


def test_a_rocm_build_of_pytorch_takes_triton_and_never_nvrtc():
    pytest.importorskip("triton")
    script = """
import sys, torch
torch.version.hip = "7.0"
from pentode.backends.select import backend_for
print(type(backend_for(torch.device("cuda", 0))).__name__, [name for name in sys.modules if "nvrtc" in name])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "RocmBackend []\n", done.stderr


@pytest.mark.parametrize(
    ("target", "product"),
    [(isa.AMX, "tdpbf16ps"), exhaustive(isa.AVX512_VNNI, r"vpdpbusd.*%zmm"), (isa.NEON, r"sdot\s.*\[\d\]")],
    ids=["amx", "avx512", "neon"],
)
def test_cpu_kernels(target, product):
    variants = set()

    class Recorder(CpuBackend):
        def compile(self, plan):
            variants.update(task.variant for task in CpuBackend(target).lower(plan, threads=2))
            return super().compile(plan)

    load_on(Recorder(), TINY, Q4_0).generate([[5, 2] * 8], max_new_tokens=2, num_beams=2)
    code = [jit.assembly(variant, target) for variant in variants]
    assert sum(bool(re.search(product, text)) for text in code) >= 3
    assert not any("vpmaddwd" in text and "vpdpwssd" in text for text in code)
    # The process may not have the compiler's helpers, such as those that convert float16.
    assert {name for text in code for name in re.findall(r"\t(?:bl|callq)\t(\w+)", text)} <= {"memset", "memcpy"}
