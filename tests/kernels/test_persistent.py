"""A decoder's layers as one kernel. Only NVIDIA cards run it, but any machine can find the steps that it would take."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support.backends import TWIN, open_backend
from support.checkpoints import random_model, random_t5
from support.rig import Rig, extended
from support.tolerances import SMALL_TERMS, ExactTwin, RoundingTwin, assert_as_precise, off_centre_model, sensitive_t5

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
# Width, heads, hidden width, layers and any outlier's gain.
# The two narrow ones' residuals have thread blocks to themselves.
FAMILY_SHAPES = {
    "bart": ("Bart", 1024, 16, 2048, 1),
    "marian": ("Marian", 384, 6, 640, 2),
    "mbart": ("MBart", 256, 8, 1152, 2),
    "broad": ("Bart", 2304, 18, 768, 1),
    "outlier": ("Bart", 1024, 16, 4096, 1, 100),
}
STATES = [
    {"positions": [0], "source_length": [1]},
    {"positions": [300, 63], "source_start": [650, 1], "source_length": [50, 649]},
    {"positions": [7, 128], "source_length": [9, 128], "done": [1, 0]},
    {"positions": [3, 0, 9, 1, 70, 5, 2, 8], "source_start": [*range(8)], "source_length": [*range(1, 160, 20)]},
]
PRECISIONS = pytest.mark.parametrize(
    ("quant", "dtype"),
    [("q4_0", torch.bfloat16), ("q8_0", torch.float16), (None, torch.bfloat16), (None, torch.float16)],
    ids=str,
)


def step_of(rig, folder, quant=None, dtype=torch.float32, positions=(0,), **fields):
    """The plan, its slots, and what it writes."""
    network, count = load_on(rig.backend, folder, FORMATS.get(quant), dtype)._network, len(positions)
    cache_indirection = SOURCE_ROWS + torch.arange(count * CAPACITY).view(CAPACITY, count).T.flip(1).contiguous()
    slots = rig.slots(
        count,
        CAPACITY,
        cache_indirection=cache_indirection,
        position=positions,
        token=[*range(5, 5 + 4 * count, 4)],
        **fields,
    )
    caches = network.kv_cache(SOURCE_ROWS + count * CAPACITY)
    caches.copy_(rig.normal(*caches.shape).bfloat16())
    logits = rig.output(count, network.config.vocabulary)
    return network.step(slots, 1, caches, logits), slots, (logits, caches)


@pytest.fixture
def nvrtc():
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("triton")


needs_nvrtc = pytest.mark.usefixtures("nvrtc")


@pytest.fixture
def plan(tmp_path, nvrtc):
    random_t5(tmp_path)
    return step_of(Rig(TWIN, 0), tmp_path)[0]


def test_a_run_is_all_between_the_embedding_and_the_head(plan):
    from pentode.backends.cuda.runs import Run

    run = Run.within(plan)
    assert [*map(type, run.before), *map(type, run.after), len(run.nodes)] == [Embed, Linear, 16]
    # The residual is 64 wide, and the attention 32.
    assert starts(run.nodes[:4]) == [(0, 0, 64), (64, 96, 160), (160, 0, 192), (192, 192, 256)]


def starts(nodes):
    return [tuple(place.start for place in node[1:]) for node in nodes]


@needs_nvrtc
@pytest.mark.parametrize(
    ("family", "moves", "places"),
    [
        ("Bart", False, [(0, 128, 256), (256, 320, 448), (448, 128, 512), (512, 640, 768)]),
        ("Marian", True, [(0, 0, 128), (128, 192, 320), (320, 0, 384), (384, 512, 640)]),
        ("MBart", False, [(0, 0, 128), (128, 192, 320), (320, 0, 384), (384, 384, 512)]),
    ],
)
def test_a_layer_norms_input_is_wide_and_its_result_may_become_the_residual(tmp_path, family, moves, places):
    from pentode.backends.cuda.runs import Run

    random_model(tmp_path, family)
    plan = step_of(Rig(TWIN, 0), tmp_path)[0]
    run = Run.within(plan)
    assert (run.entering is plan[0].out, run.leaving is plan[-1].x, len(run.nodes)) == (True, True, 16)
    assert (run.entering is not run.leaving) == moves  # after five moves, where Bart has six
    # The residual and the attention are 64 wide.
    assert starts(run.nodes[:4]) == places
    assert [node.out.is_wide for node in run.nodes[:4]] == [False, False, True, False]


@needs_nvrtc
def test_there_is_no_run_if_a_later_step_reads_the_other_residual(tmp_path):
    from pentode.backends.cuda.runs import Run

    random_model(tmp_path, "Bart")
    *plan, head = step_of(Rig(TWIN, 0), tmp_path)[0]
    assert Run.within([*plan, replace(head, x=plan[1].x)])
    assert Run.within([*plan, replace(head, x=plan[1].normed)]) is None


def test_there_is_no_run_if_anything_else_enters_or_leaves(plan):
    from pentode.backends.cuda.runs import Run

    first = next(step for step in plan if isinstance(step, DecodeAttention))
    foreign = replace(first, queries=first.queries.clone())
    assert Run.within([foreign if step is first else step for step in plan]) is None
    assert Run.within([*plan, first]) is None
    assert Run.within([first, *plan]) is None
    assert Run.within([step for step in plan if isinstance(step, Linear)]) is None


@needs_nvrtc
@pytest.mark.parametrize("part", ["linear", "norm", "attention"])
def test_a_step_with_a_field_that_the_kernel_lacks_is_declined(tmp_path, part):
    from pentode.backends.cuda import persistent, runs

    random_t5(tmp_path, **SHAPES["narrow"])
    plan = step_of(Rig(TWIN, 0), tmp_path, dtype=torch.bfloat16)[0]
    index = [type(step) for step in plan].index(DecodeAttention if part == "attention" else Linear)
    step = plan[index]

    def is_taken(value):
        plan[index] = replace(step, norm=extended(step.norm, value)) if part == "norm" else extended(step, value)
        return persistent.launch(runs.Run.within(plan), Mock(sm_count=132, l2_bytes=0), 2**16) is not None

    assert [is_taken(value) for value in (None, 0.0, torch.zeros(2))] == [True, False, False]


@needs_nvrtc
def test_a_refused_cooperative_launch_gives_way_to_a_launch_for_each_step(tmp_path, monkeypatch, caplog):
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
    vars(backend).update(bind=bind, lower=lambda step, _: [id(step)], _load_ahead=id)
    for program in [backend.compile(plan), backend.compile(plan)] * 2:
        program()
    assert ran == [list(map(id, plan))] * 4
    (line,) = caplog.messages
    assert "a launch for each step" in line


def decode(backend, folder, quant, dtype):
    """From each of the states, four steps' logits and all that they change in the KV cache."""
    results = []
    for state in STATES:
        plan, slots, (logits, caches) = step_of(Rig(backend, 0), folder, quant, dtype, **state)
        program, before, seen = backend.compile(plan), caches.clone(), []
        for _ in range(4):  # queued, and then replayed with each of the exchange's buffers
            program()
            seen.append(logits[slots.state[:, Field.DONE] == 0])
            slots.state[:, Field.POSITION] += 1
            slots.state[:, Field.TOKEN] += 1
        results.append((torch.cat(seen), caches * (caches != before).any(-1, keepdim=True)))
    return results


def twins(*arguments):
    return decode(RoundingTwin(), *arguments), decode(ExactTwin(), *arguments)


def check(results, rounded, exact):
    for state in zip(results, rounded, exact, strict=True):
        for tensors in zip(*state, strict=True):
            assert_as_precise(*tensors)


def test_the_drivers_own_refusal_leaves_the_answer_right(tmp_path, caplog):
    backend = type(open_backend("cuda"))(torch.device("cuda", 0))
    backend._gpu.sm_count *= 8  # as if the process had an eighth of the card
    sensitive_t5(tmp_path, **SHAPES["gated"])
    arguments = tmp_path, "q8_0", torch.float16
    check(decode(backend, *arguments), *twins(*arguments))
    assert sum("COOPERATIVE_LAUNCH_TOO_LARGE" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("shape", SHAPES | FAMILY_SHAPES)
@pytest.mark.parametrize("most_sms", [None, 108, 58], ids=["own", "a100", "l4"])
@PRECISIONS
def test_steps_on_cuda_match_the_twin(tmp_path, monkeypatch, shape, most_sms, quant, dtype):
    backend = open_backend("cuda")
    if most_sms:
        from support.older_card import sm_80_backend

        backend = sm_80_backend(most_sms)
    monkeypatch.setattr(backend, "bind", bind := Mock(wraps=backend.bind))
    if shape in SHAPES:
        heads = sensitive_t5(tmp_path, **SHAPES[shape]).config.num_heads
    else:
        heads = off_centre_model(tmp_path, *FAMILY_SHAPES[shape]).config.decoder_attention_heads
    check(decode(backend, tmp_path, quant, dtype), *twins(tmp_path, quant, dtype))
    entries = [[getattr(launch.kernel, "entry", "") for launch in call.args[0]] for call in bind.call_args_list]
    is_too_large = shape == "deep" and backend._gpu.architecture != 90  # for the smaller shared memory
    has_enough_sms = [len(state["positions"]) * heads <= backend._gpu.sm_count for state in STATES]
    is_too_fine = shape == "outlier" and quant and dtype == torch.float16
    assert is_too_large or is_too_fine or [own.count("persistent") for own in entries] == has_enough_sms


@pytest.mark.parametrize(
    "shape", ["narrow", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("gated", "deep"))]
)
@PRECISIONS
def test_the_tolerance_notices_a_small_term(tmp_path, shape, quant, dtype):
    sensitive_t5(tmp_path, **SHAPES[shape])
    references = twins(tmp_path, quant, dtype)
    for term in SMALL_TERMS:
        with pytest.raises(AssertionError, match="error is"):
            check(decode(ExactTwin(without=term), tmp_path, quant, dtype), *references)
