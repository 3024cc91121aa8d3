"""What the NVIDIA backend sends to the driver, which is a mock."""

import ctypes
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from support.backends import TWIN
from support.checkpoints import FAMILIES, random_model, random_t5
from support.rig import Rig, extended
from support.tapes import replay_of
from support.tolerances import off_centre_model

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from pentode.backends.cuda import CudaBackend, decode_attention, driver
from pentode.backends.cuda.compilers import CudaKernel
from pentode.backends.cuda.split_matmul import SplitMatmul, split_routes
from pentode.backends.triton.compiler import TritonKernel
from pentode.backends.triton.launch import Launch, Scratch
from pentode.backends.triton.linear import ROUTES
from pentode.formats import Q4_0, Q8_0
from pentode.ir.plan import DecodeAttention, Linear, Norm
from pentode.runtime.load import load_on

ADDRESS = 2**40


def by_chain(gpu, address):
    arguments = {"x": torch.empty(1), "count": -3, "scale": 0.5, "absent": None, "last": 0}
    driver.Chain(gpu, [Launch(CudaKernel("", "", ()), (7,), arguments, warps=2)]).queue_at([address])


def by_launcher(gpu, address):
    signature = ("x_address", "i64", False), ("count", "i32", False), ("scale", "fp32", False)
    driver.Launcher(gpu, TritonKernel(None, signature, warps=2, stages=1))(7, [address, -3, 0.5])


@pytest.mark.parametrize("queue", [by_chain, by_launcher])
def test_a_launch_and_its_recording_have_the_same_grid_and_arguments(monkeypatch, queue):
    gpu, seen = MagicMock(architecture=90, load=lambda kernel: (3, 96), stream=lambda: 5), []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    def launch(address, function, pointers, _):
        config = driver.driver.CUlaunchConfig(_ptr=address)
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        kinds = ctypes.c_int64, ctypes.c_int32, ctypes.c_float, ctypes.c_int64, ctypes.c_int64
        values = [
            kind.from_address(x).value
            for kind, x in zip(kinds, (ctypes.c_void_p * 5).from_address(pointers), strict=True)
        ]
        seen.append((int(config.hStream), function, (*grid, *block, config.sharedMemBytes), values))
        return 0

    def recorded(_, x):
        queue(gpu, x.data_ptr())
        return [None]

    monkeypatch.setattr(driver, "libcuda", lambda: MagicMock(cuLaunchKernelEx=launch))
    queue(gpu, ADDRESS)
    replay_of(recorded, None, [torch.empty(1)])(2 * ADDRESS)
    assert seen == [(5, 3, (7, 1, 1, 64, 1, 1, 96), [address, -3, 0.5, 0, 0]) for address in (ADDRESS, 2 * ADDRESS)]


def test_a_matmul_with_a_field_that_the_cuda_kernels_lack_is_left_to_triton():
    rig, backend = Rig(TWIN, seed=0), CudaBackend(TWIN.device, MagicMock(architecture=90, sm_count=132))
    weight, norm = rig.matrix(rig.normal(8, 64), Q4_0), Norm(rig.normal(64), 0.1)
    step = Linear(rig.normal(1, 64), weight, rig.normal(1, 8), norm, precision=torch.bfloat16)
    assert backend.routes(extended(step, None)) == backend.routes(step) != ROUTES
    assert backend.routes(extended(step, 1)) == ROUTES
    # The other routes hand the whole norm to a launch of its own.
    assert SplitMatmul not in map(type, backend.routes(replace(step, norm=extended(norm, 1))))
    assert SplitMatmul in map(type, backend.routes(step))
    # It never holds an RMSNorm's result.
    post_norm = replace(step, norm=rig.layer_norm(64), bias=rig.normal(8), normed=rig.normal(1, 64))
    assert backend.routes(post_norm) == backend.routes(step)
    assert SplitMatmul not in map(type, backend.routes(replace(post_norm, norm=norm)))


def test_attention_with_a_field_that_the_cuda_kernel_lacks_is_declined():
    rig = Rig(TWIN, seed=0)
    queries, kv_cache, out = (rig.normal(1, width).half() for width in (64, 128, 64))
    step = DecodeAttention(queries, kv_cache, out, 1, rig.slots(1, 1), scale=0.125)
    assert [decode_attention.accepts(extended(step, value)) for value in (None, 1)] == [True, False]


def kernels_of_a_step(folder, quant, slots):
    """Their names, for each number of slots."""
    backend = CudaBackend(TWIN.device, MagicMock(architecture=90, sm_count=132, l2_bytes=2**26))
    vars(backend).update(encode=TWIN.encode, copy_to_host=TWIN.copy_to_host, queue=lambda *_: None)
    network, rig = load_on(backend, folder, quant, torch.bfloat16)._network, Rig(TWIN, seed=0)
    plans = (network.step(rig.slots(n, 4), 4, network.kv_cache(8), torch.empty(n, 70)) for n in slots)
    lowered = (backend.lower_plan(plan, Scratch(TWIN.device)) for plan in plans)
    return [[getattr(x.kernel, "entry", None) or x.kernel.__name__ for x in launches] for launches in lowered]


@pytest.mark.parametrize("sm_count", [132, 58, 20])
def test_no_route_rounds_a_fine_input_to_8_bits(sm_count):
    rig = Rig(TWIN, seed=0)
    x, weight, out = rig.output(4, 1024), rig.matrix(rig.normal(4096, 1024), Q8_0), rig.output(4, 4096)
    step = Linear(x, weight, out, rig.layer_norm(1024), precision=torch.bfloat16, fine_input=True)
    launches = [route.launches(step, None)[0] for route in split_routes(step, sm_count)]
    assert {dict(launch.kernel.defines)["Weights"] for launch in launches} == {"Bfloat16<Packed<8, float16>>"}


@pytest.mark.parametrize("quant", [Q8_0, None], ids=["q8_0", "dense"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_decodes_with_the_kernels_that_t5_does(tmp_path, family, quant):
    sizes = {"vocab_size": 50_000}  # as the route of a head depends on its size
    random_t5(tmp_path / "t5", d_model=128, d_kv=32, num_heads=4, d_ff=128, **sizes)
    random_model(tmp_path / family, family, d_model=128, **sizes)
    ours, t5s = (kernels_of_a_step(tmp_path / name, quant, slots=(4, 32, 1024)) for name in (family, "t5"))
    assert ours == t5s
    assert ours[0][:2] == ["look_up", "persistent"]


def test_the_matrices_that_an_outlier_keeps_in_8_bits_stay_in_the_persistent_kernel(tmp_path):
    off_centre_model(tmp_path, "Bart", 1024, 16, 4096, 1, outlier=100)
    ((first, second, *_),) = kernels_of_a_step(tmp_path, Q4_0, slots=[4])
    assert (first, second) == ("look_up", "persistent")
