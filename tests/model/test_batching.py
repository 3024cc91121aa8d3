"""Continuous batching: whatever the batch does around it, a row gets the answer that it would get alone."""

import random

import pytest
import torch
from support.checkpoints import random_t5

import pentode
from pentode.runtime.engine.batch import Batch

OPTIONS = {
    "greedy": {"no_repeat_ngram_size": 2},
    "beams": {
        "num_beams": 3,
        "length_penalty": 0.3,
        "early_stopping": True,
        "no_repeat_ngram_size": 2,
        "num_return_sequences": 2,
    },
    "samples": {"do_sample": True, "seed": 5, "num_return_sequences": 3, "repetition_penalty": 1.2},
}
SHORT = {"do_sample": True, "seed": 1, "max_new_tokens": 9}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With so few tokens, answers end at any length."""
    model = random_t5(folder := tmp_path_factory.mktemp("model"), vocab_size=9, tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(9, 64) * 0.1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def model(folder, device):
    return pentode.load(folder, device=device, dtype="float32")


@pytest.fixture
def steps(monkeypatch):
    """The width of each step that is taken."""
    widths, step = [], Batch.step
    monkeypatch.setattr(
        Batch, "step", lambda self, width, times: (widths.extend([width] * times), step(self, width, times))
    )
    return widths


def limit(monkeypatch, model, **limits):
    for name, value in limits.items():
        monkeypatch.setattr(model._network.backend, name, value)


def sources_of(seed, count):
    draw = random.Random(seed)
    return [[draw.randrange(2, 9) for _ in range(draw.choice([1, 4, 9, 30, 70]))] for _ in range(count)]


def alone(model, sources, **options):
    checked = pentode.runtime.engine.options.Options(**options)
    return [one for index, ids in enumerate(sources) for one in model._generate([ids], checked, [index])]


def assert_same(got, wanted):
    assert [one.ids for one in got] == [one.ids for one in wanted]
    assert [one.score for one in got] == pytest.approx([one.score for one in wanted], abs=1e-3)
    assert len({len(one.ids) for one in wanted}) > 2


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(("steps_per_copy", "copies_in_flight"), [(1, 0), (3, 1)])
def test_rows_that_join_leave_and_move_get_their_own_answers(
    model, monkeypatch, steps, kind, steps_per_copy, copies_in_flight
):
    sources, options = sources_of(1, 31), OPTIONS[kind] | {"max_new_tokens": 14}
    wanted = alone(model, sources, **options)
    limit(monkeypatch, model, max_slots=12, fewest_slots=1, narrowing=0.75, encoder_rows=100)
    limit(monkeypatch, model, steps_per_copy=steps_per_copy, copies_in_flight=copies_in_flight)
    for _ in range(2):  # the second time in used buffers
        steps.clear()
        assert_same(model.generate(sources, **options), wanted)
    assert steps[0] > steps[-1]


def test_a_place_is_not_left_empty_while_a_row_waits(model, monkeypatch, steps):
    limit(monkeypatch, model, max_slots=8, fewest_slots=1, narrowing=0.75, steps_per_copy=1, copies_in_flight=0)
    answers = model.generate(sources_of(2, 200), do_sample=True, seed=0, max_new_tokens=60)
    tokens = sum(len(one.ids) for one in answers)
    assert tokens <= sum(steps) < 1.1 * tokens < 200 * max(len(one.ids) for one in answers) / 2


def test_a_batch_keeps_to_its_budget_and_short_rows_get_a_wider_one(model, monkeypatch):
    sources, shapes, start = [[3] * 900] * 4 + sources_of(3, 30), [], Batch.clear
    wanted = alone(model, sources, **SHORT)
    limit(monkeypatch, model, memory_budget=lambda: 2**21)
    monkeypatch.setattr(Batch, "clear", lambda self: (shapes.append(self.shape), start(self)))
    assert_same(model.generate(sources, **SHORT), wanted)
    assert max(shape.nbytes(model._network) for shape in shapes) <= 2**21
    assert [shape.places < 4 for shape in shapes] == [True, False]


def test_running_out_of_memory_shrinks_the_batch(model, monkeypatch, caplog):
    sources, step, taken = sources_of(4, 40), Batch.step, []
    wanted = alone(model, sources, **SHORT)

    def step_in_little_memory(self, *arguments):
        taken.append(self.shape.places)
        if self.shape.places > room and len(taken) > 1:
            raise torch.OutOfMemoryError("no room")
        step(self, *arguments)

    monkeypatch.setattr(Batch, "step", step_in_little_memory)
    room = 5
    assert_same(model.generate(sources, **SHORT), wanted)
    assert "Memory ran out with 40 sequences" in caplog.text
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        model.generate(sources, **SHORT)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_is_really_short_of_memory(folder, caplog):
    model, sources = pentode.load(folder, device="cuda", dtype="float32"), sources_of(5, 256)
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 16000}
    wanted = model.generate(sources, **options | {"max_new_tokens": 500})
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert_same(model.generate(sources, **options), wanted)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Memory ran out" in caplog.text
