"""A decoder's layers as one kernel. Only Hopper cards run it, but any machine can find the steps that it would take."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support.backends import TWIN, open_backend
from support.checkpoints import random_t5
from support.rig import Rig, assert_close, with_twin

from pentode.formats import FORMATS
from pentode.ir.plan import DecodeAttention, Embed, Linear
from pentode.ir.slots import Field
from pentode.runtime.load import load_on

CAPACITY, SOURCE_ROWS = 320, 700
SHAPES = {
    "gated": {"d_model": 256, "d_kv": 64, "num_heads": 6, "d_ff": 1152, "feed_forward_proj": "gated-gelu"},
    "narrow": {"d_model": 128, "d_kv": 32, "num_heads": 4, "d_ff": 384},
    "deep": {"d_model": 2304, "d_kv": 128, "num_heads": 2, "d_ff": 5248, "num_layers": 1},
}


def step_of(rig, folder, quant=None, dtype=torch.float32, positions=(0,), **fields):
    """The plan, its slots, and what it writes."""
    network, count = load_on(rig.backend, folder, FORMATS.get(quant), dtype)._network, len(positions)
    cache_indirection = torch.arange(count * CAPACITY).view(CAPACITY, count).T.flip(1).contiguous()
    slots = rig.slots(
        count, CAPACITY, cache_indirection=cache_indirection, position=positions, token=[5, 9][:count], **fields
    )
    caches, memories = network.key_value_buffers(count * CAPACITY), network.key_value_buffers(SOURCE_ROWS)
    for buffers in caches, memories:
        buffers.copy_(rig.normal(*buffers.shape).bfloat16())
    logits = rig.output(count, network.config.vocabulary)
    return network.step(slots, list(caches), list(memories), logits), slots, (logits, caches)


@pytest.fixture
def plan(tmp_path):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    random_t5(tmp_path)
    return step_of(Rig(TWIN, 0), tmp_path)[0]


def test_a_run_is_all_between_the_embedding_and_the_head(plan):
    from pentode.backends.cuda.runs import Run

    run = Run.within(plan)
    assert [*map(type, run.before), *map(type, run.after), len(run.nodes)] == [Embed, Linear, 16]
    # The residual is 64 wide, and the attention 32.
    assert [node[1:] for node in run.nodes[:4]] == [(0, 0, 64), (64, 96, 160), (160, 160, 192), (192, 192, 256)]


def test_there_is_no_run_if_anything_else_enters_or_leaves(plan):
    from pentode.backends.cuda.runs import Run

    first = next(step for step in plan if isinstance(step, DecodeAttention))
    foreign = replace(first, queries=first.queries.clone())
    assert Run.within([foreign if step is first else step for step in plan]) is None
    assert Run.within([*plan, first]) is None
    assert Run.within([first, *plan]) is None
    assert Run.within([step for step in plan if isinstance(step, Linear)]) is None


def test_a_refused_cooperative_launch_gives_way_to_a_launch_for_each_step(tmp_path, monkeypatch, caplog):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")
    from pentode.backends import cuda

    def bind(launches):
        def run():
            if launches.count("persistent"):
                cuda.driver._checked((cuda.driver.driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,))
            ran.append(launches)

        return run

    random_t5(tmp_path)
    plan, ran = step_of(Rig(TWIN, 0), tmp_path)[0], []
    backend = cuda.CudaBackend(TWIN.device, Mock(architecture=90))
    monkeypatch.setattr(cuda.persistent, "launch", lambda *_: "persistent")
    vars(backend).update(bind=bind, lower=lambda step, _: [id(step)], _load_every_route=id, _load_both_attentions=id)
    for program in [backend.compile(plan), backend.compile(plan)] * 2:
        program()
    assert ran == [list(map(id, plan))] * 4
    (line,) = caplog.messages
    assert "a launch for each step" in line


def test_the_drivers_own_refusal_leaves_the_answer_right(tmp_path, caplog):
    backend = type(open_backend("cuda"))(torch.device("cuda", 0))
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    backend._gpu.sm_count *= 8  # as if the process had an eighth of the card
    random_t5(tmp_path, **SHAPES["gated"])

    def case(rig):
        plan, _, (logits, caches) = step_of(rig, tmp_path, "q8_0", torch.float16, [7], source_length=[9])
        program = rig.backend.compile(plan)
        return [*(program() or logits.clone() for _ in range(3)), caches.float()]

    for got, wanted in with_twin(backend, case):
        assert_close(got, wanted, 0.08)
    assert sum("COOPERATIVE_LAUNCH_TOO_LARGE" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("quant", "dtype"),
    [("q4_0", torch.bfloat16), ("q8_0", torch.float16), (None, torch.bfloat16), (None, torch.float16)],
    ids=str,
)
def test_steps_on_cuda_match_the_twin(tmp_path, shape, quant, dtype):
    backend = open_backend("cuda")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    from pentode.backends.triton.launch import Scratch

    random_t5(tmp_path, **SHAPES[shape])
    states = [
        {"positions": [0], "source_length": [1]},
        {"positions": [300, 63], "source_start": [650, 1], "source_length": [50, 649]},
        {"positions": [7, 128], "source_length": [9, 128], "done": [1, 0]},
    ]
    for state in states:

        def case(rig, state=state):
            plan, slots, (logits, caches) = step_of(rig, tmp_path, quant, dtype, **state)
            if rig.backend is backend:
                launches = backend.lower_plan(plan, Scratch(backend.device))
                assert [getattr(launch.kernel, "entry", "") for launch in launches].count("persistent") == 1
            program, seen = rig.backend.compile(plan), []
            for _ in range(4):  # queued, and then replayed with each stamp
                program()
                seen.append(logits[slots.state[:, Field.DONE] == 0])
                slots.state[:, Field.POSITION] += 1
                slots.state[:, Field.TOKEN] += 1
            return [*seen, caches.float()]

        for got, wanted in with_twin(backend, case):
            assert_close(got, wanted, 0.08 if quant else 0.04)
