"""Continuous batching: whatever the batch does around it, a request gets the answer that it would get alone."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import random_t5

import pentode
from pentode.runtime.engine.batch import Batch
from pentode.runtime.engine.engine import Engine
from pentode.runtime.engine.kv_cache import Allocator, KVCache
from pentode.runtime.engine.passes import Passes
from pentode.runtime.engine.request import Request, Score, Source
from pentode.runtime.generation import Generator
from pentode.runtime.inputs import rows_of
from pentode.runtime.scoring import teacher_forced

OPTIONS = {
    "greedy": {"no_repeat_ngram_size": 2},
    "beams": {"num_beams": 3, "length_penalty": 0.3, "early_stopping": True, "num_return_sequences": 2},
    "samples": {"do_sample": True, "seed": 5, "num_return_sequences": 3, "repetition_penalty": 1.2},
}
SHORT = {"do_sample": True, "seed": 1, "max_new_tokens": 9}
POISON = 9  # a token whose embedding is NaN, and which no answer has


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With so few tokens, answers end at any length."""
    model = random_t5(folder := tmp_path_factory.mktemp("model"), vocab_size=10, tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(10, 64) * 0.1)
    model.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"].index_fill(0, torch.tensor(POISON), torch.nan)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def model(folder, device):
    return pentode.load(folder, device=device, dtype="float32")


@pytest.fixture
def limit(monkeypatch, model):
    """An engine reads its limits as it starts."""

    def limit(**limits):
        for name, value in limits.items():
            monkeypatch.setattr(model._network.backend, name, value)
        model._frontend.loop._engine = Engine(model._network)
        return model._frontend.loop._engine

    return limit


@pytest.fixture
def widths(monkeypatch):
    """Of each call that steps a batch."""
    widths, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda self, cache: (step(self, cache), widths.append(self._width)))
    return widths


def sources_of(seed, count):
    draw = random.Random(seed)
    return [[draw.randrange(2, POISON) for _ in range(draw.choice([1, 4, 9, 30, 70]))] for _ in range(count)]


def items_of(model, sources, **options):
    generator, count = Generator(model._frontend, model._frontend.options(options)), len(sources)
    prompts = generator.prompts(rows_of(sources, "input"), range(count), generator.prefixes(count))
    return [item for prompt in prompts for item in prompt.items]


def alone(model, sources, **options):
    return [answer for item in items_of(model, sources, **options) for answer in model._frontend.run([item])[0]]


def assert_same(model, got, wanted):
    assert [one.ids for one in got] == [one.ids for one in wanted]
    tolerance = 0 if model.device.type == "cpu" else 1e-3
    assert [one.score for one in got] == pytest.approx([one.score for one in wanted], rel=0, abs=tolerance)
    assert all(x.logprobs == pytest.approx(y.logprobs, rel=0, abs=tolerance) for x, y in zip(got, wanted, strict=True))


def steps_until(engine, request, most):
    """How many it took."""
    for count in range(1, most + 1):
        engine.step()
        engine.pause()
        if request.future.done():
            engine.abort(request)
            return count
    return pytest.fail(f"it has not ended after {most} steps")


def added(engine, items):
    engine.add(request := Request(items))
    return request


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(("steps_per_copy", "copies_in_flight"), [(1, 0), (3, 1)])
def test_rows_that_join_leave_and_move_get_their_own_answers(
    model, limit, widths, kind, steps_per_copy, copies_in_flight
):
    sources, options = sources_of(1, 31), OPTIONS[kind] | {"max_new_tokens": 14}
    wanted = alone(model, sources, **options)
    assert len({len(one.ids) for one in wanted}) > 2
    lag = {"steps_per_copy": steps_per_copy, "copies_in_flight": copies_in_flight}
    limit(max_slots=12, fewest_slots=1, narrowing=0.75, encoder_rows=100, **lag)
    for _ in range(2):  # the second time in used buffers
        widths.clear()
        assert_same(model, model.generate(sources, **options), wanted)
    assert widths[0] > widths[-1]


def test_a_place_is_not_left_empty_while_a_row_waits(model, limit, widths):
    limit(max_slots=8, fewest_slots=1, narrowing=0.75, steps_per_copy=1, copies_in_flight=0)
    answers = model.generate(sources_of(2, 200), do_sample=True, seed=0, max_new_tokens=60)
    tokens = sum(len(one.ids) for one in answers)
    assert tokens <= sum(widths) < 1.1 * tokens < 200 * max(len(one.ids) for one in answers) / 2


def random_items(model, draw):
    sources = sources_of(draw.random(), draw.choice([1, 1, 1, 6]))
    if draw.random() < 0.15:
        return [Score(Source(ids), [ids[:7], [4], ids] * draw.choice([1, 9])) for ids in sources]
    beams, most = draw.choice([1, 1, 1, 2, 3]), draw.choice([1, 5, 20, 20, 300])
    options = {"num_beams": beams, "max_new_tokens": most, "min_new_tokens": draw.randint(0, min(most, 20))}
    options |= {"do_sample": draw.random() < 0.6 or most > 20, "seed": draw.randrange(99)}
    options |= {
        "repetition_penalty": draw.choice([1, 1.5]),
        "length_penalty": draw.choice([0, 1]),
        "early_stopping": True,
    }
    if options["do_sample"]:
        options |= {"temperature": draw.choice([1, 3]), "top_k": draw.choice([0, 7]), "top_p": draw.choice([0.95, 1])}
    options |= draw.choice(
        [
            *[{}] * 4,
            {"prefix": [[draw.randrange(2, POISON) for _ in range(draw.choice([0, 1, 25]))] for _ in sources]},
            {"bad_words_ids": [[draw.randrange(2, POISON), 4]], "eos_token_id": draw.choice([1, [1, 5]])},
            {"encoder_repetition_penalty": 1.4, "encoder_no_repeat_ngram_size": 5, "forced_eos_token_id": [1, 6, 7]},
            {"prefix_allowed_tokens_fn": lambda index, ids: [x for x in range(1, POISON) if x != ids[-1] + index]},
        ]
    )
    options["num_return_sequences"] = draw.randint(1, beams if beams > 1 else 4 if options["do_sample"] else 1)
    return items_of(model, sources, **options)


@pytest.mark.parametrize(("seed", "steps_per_copy", "copies_in_flight"), [(0, 1, 0), (1, 1, 0), (2, 4, 1), (3, 2, 2)])
def test_random_arrivals_and_cancellations_in_little_memory(
    model, limit, monkeypatch, seed, steps_per_copy, copies_in_flight
):
    draw, budget, compactions, rearrange = random.Random(seed), 700_000, [], KVCache.rearrange
    arrivals = [random_items(model, draw) for _ in range(90)]
    wanted = [[model._frontend.run([item])[0] for item in items] for items in arrivals]

    def counted(cache, capacity):
        compactions.append(capacity == cache.allocator.capacity)
        return rearrange(cache, capacity)

    monkeypatch.setattr(KVCache, "rearrange", counted)
    monkeypatch.setattr("pentode.runtime.engine.table_pool._FEWEST_WORDS", 16)
    lag = {"steps_per_copy": steps_per_copy, "copies_in_flight": copies_in_flight}
    engine, requests = limit(memory_budget=lambda: budget, max_slots=12, fewest_slots=1, narrowing=0.75, **lag), []
    while len(requests) < len(arrivals) or engine.requests:
        requests += [added(engine, items) for items in arrivals[len(requests) :][: draw.choice([0, 0, 1, 3])]]
        engine.step()
        engine.pause()
        if engine.requests and draw.random() < 0.06:
            draw.choice(list(engine.requests)).future.cancel()
        for request in [request for request in engine.requests if request.future.done()]:
            engine.abort(request)
        assert engine._scheduler.kv_cache.nbytes <= budget

    allocator = engine._scheduler.kv_cache.allocator
    assert (allocator.used, allocator.allocate(allocator.capacity).start, engine._scheduler._reserved) == (0, 0, 0)
    assert 0 < sum(request.future.cancelled() for request in requests) < 45
    assert len(compactions) > 1
    for request, results in zip(requests, wanted, strict=True):
        for got, own in () if request.future.cancelled() else zip(request.future.result(0), results, strict=True):
            if isinstance(own, list):
                assert_same(model, got, own)
            else:
                torch.testing.assert_close(got, own, rtol=0, atol=0 if model.device.type == "cpu" else 1e-3)


def test_compacting_the_cache_in_mid_sequence_changes_no_answer(model, limit, monkeypatch):
    sources, options = sources_of(6, 20), {"num_beams": 2, "do_sample": True, "seed": 0, "max_new_tokens": 20}
    options["prefix"] = [ids[:3] * (len(ids) % 2) for ids in sources]
    wanted, moved, rearrange = alone(model, sources, **options), [], KVCache.rearrange
    allocate, refusals = Allocator.allocate, itertools.cycle([True, False])

    def counted(cache, capacity):
        origins = rearrange(cache, capacity)
        moved.extend(span for span, origin in origins.items() if span.written and span.start != origin)
        return origins

    monkeypatch.setattr(KVCache, "rearrange", counted)
    monkeypatch.setattr(Allocator, "allocate", lambda self, rows: None if next(refusals) else allocate(self, rows))
    limit(max_slots=8, encoder_rows=80)
    assert_same(model, model.generate(sources, **options), wanted)
    assert len(moved) > 20


def test_the_allocator_never_overlaps_and_merges_its_holes():
    draw, allocator, owners = random.Random(0), Allocator(1000), [None] * 1000
    spans = []
    for _ in range(4000):
        if spans and draw.random() < 0.48:
            allocator.free(span := spans.pop(draw.randrange(len(spans))))
            owners[span.start : span.start + span.rows] = [None] * span.rows
        elif span := allocator.allocate(rows := draw.randint(1, 90)):
            assert owners[span.start : span.start + rows] == [None] * rows
            owners[span.start : span.start + rows] = [span] * rows
            spans.append(span)
        else:
            assert max((len([*run]) for owner, run in itertools.groupby(owners) if owner is None), default=0) < rows
        assert allocator.used == 1000 - owners.count(None)


LONG = {"min_new_tokens": 4000, "max_new_tokens": 4000}


@pytest.mark.parametrize(
    ("count", "options"),
    [(200, LONG), (1, LONG | {"do_sample": True, "num_return_sequences": 200}), (1, LONG | {"num_beams": 4})],
    ids=["many inputs", "many samples", "larger than the budget"],
)
def test_long_and_wide_requests_leave_room_for_short_ones(model, limit, count, options):
    engine = limit(max_slots=16, memory_budget=lambda: 2**23 if count == 1 else 2**26)
    large = [added(engine, items_of(model, [[3, 4]] * count, **options)) for _ in range(1 if count == 1 else 2)]
    for beams in (1, 1, 4, 4):
        steps_until(engine, added(engine, items_of(model, [[5]], max_new_tokens=4, num_beams=beams)), most=8)
    steps_until(engine, added(engine, [Score(Source([5]), [[6]])]), most=3)
    for request in large:
        assert not request.future.done()
        engine.abort(request)
    assert engine._scheduler.kv_cache.allocator.used == 0


def test_short_requests_overtake_a_long_one_that_waits_for_memory(model, limit):
    engine, options = limit(max_slots=16, memory_budget=lambda: 2**23), LONG | {"num_beams": 4}
    large = [added(engine, items_of(model, [[3, 4]], **options)) for _ in range(3)]
    for beams in (1, 1, 4, 4):
        steps_until(engine, added(engine, items_of(model, [[5]], max_new_tokens=4, num_beams=beams)), most=8)
    assert [request for request, *_ in engine._scheduler.active()] == large[:1]
    assert engine._scheduler._overtaken == 0


def test_a_flood_of_short_requests_does_not_keep_out_a_large_one(model, limit):
    engine, large = limit(max_slots=8, memory_budget=lambda: 2**19), None
    for step in range(200):
        for _ in range(2):
            added(engine, items_of(model, [[5] * 40], min_new_tokens=6, max_new_tokens=6))
        if step == 5:
            large = added(engine, items_of(model, [[3] * 600], max_new_tokens=3, num_beams=2))
        engine.step()
        engine.pause()
        if large and large.future.done():
            break
    assert 5 < step < 40


@pytest.mark.parametrize(("count", "first_width"), [(3, 3), (9, 4)])
def test_requests_that_arrive_together_wait_only_a_few_passes_to_start_together(model, limit, count, first_width):
    engine = limit(encoder_rows=5)
    for item in items_of(model, [[3] * 5] * count, min_new_tokens=20, max_new_tokens=20):
        engine.add(Request([item]))
    for _ in range(first_width):
        assert not (engine._scheduler.running_batches() and engine._scheduler.running_batches()[0].has_stepped)
        engine.step()
    engine.pause()
    (batch,) = engine._scheduler.running_batches()
    assert (batch.has_stepped, len(batch.running)) == (True, first_width)


def test_calls_that_only_score_share_a_pass(model, limit, monkeypatch):
    passes, score = [], Passes.score
    monkeypatch.setattr(Passes, "score", lambda self, *given: (passes.append(len(given[0])), score(self, *given))[1])
    engine = limit()
    requests = [
        added(engine, [Score(Source(ids), [[4, 5]], "logits" if len(ids) > 9 else "logprobs")])
        for ids in sources_of(7, 9)
    ]
    steps_until(engine, requests[-1], most=1)
    assert passes == [9]
    for request in requests:
        ((item,), (got,)) = request.items, request.future.result(0)
        logits = model.logits(item.source.ids, item.targets[0])
        torch.testing.assert_close(
            got, logits if item.wants == "logits" else logits.log_softmax(-1)[[0, 1], [4, 5]].cpu().numpy()
        )


@pytest.mark.parametrize("kind", OPTIONS)
def test_nan_fails_only_its_own_request(model, limit, kind):
    sources, options = sources_of(8, 6), OPTIONS[kind] | {"min_new_tokens": 9, "max_new_tokens": 9}
    wanted, engine = [alone(model, [ids], **options) for ids in sources], limit()
    for _ in range(2):  # the second time in rows that have held NaN
        pairs = [[added(engine, items_of(model, [x], **options)) for x in (ids, [*ids, POISON])] for ids in sources]
        steps_until(engine, pairs[-1][0], most=30)
        for (sound, poisoned), own in zip(pairs, wanted, strict=True):
            assert_same(model, sound.future.result(0)[0], own)
            assert "produced NaN" in str(poisoned.future.exception(0))
            engine.abort(sound)
            engine.abort(poisoned)
    assert engine._scheduler.kv_cache.allocator.used == 0


def test_nan_fails_only_its_own_input_in_a_pass(model):
    sources = [Source([3, 4]), Source([POISON, 4]), Source([5])]
    states, errors = model._frontend.encode(sources, keeps_going=True)
    assert [error is None for error in errors] == [True, False, True]
    torch.testing.assert_close(states[2, :1], model.encode([[5]])[0])
    first, poisoned, last = teacher_forced(model._frontend, [(x, [[6, 7]]) for x in sources], keeps_going=True)
    torch.testing.assert_close([first, last], [x.cpu().numpy() for x in model.score([[3, 4], [5]], [6, 7])])
    assert "produced NaN" in str(poisoned)


def test_running_out_of_memory_shrinks_the_batch(model, monkeypatch, caplog):
    sources, step, taken = sources_of(4, 40), Batch.step, []
    wanted = alone(model, sources, **SHORT)

    def step_in_little_memory(self, kv_cache):
        taken.append(len(self.running))
        if len(self.running) > room and len(taken) > 1:
            raise torch.OutOfMemoryError("no room")
        step(self, kv_cache)

    monkeypatch.setattr(Batch, "step", step_in_little_memory)
    room = 5
    assert_same(model, model.generate(sources, **SHORT), wanted)
    assert "Memory ran out with" in caplog.text
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        model.generate(sources, **SHORT)


def test_only_a_request_that_cannot_fit_alone_fails(model, limit, monkeypatch):
    sources, options = sources_of(9, 5), SHORT | {"min_new_tokens": 9}
    wanted, kv_cache = [alone(model, [ids], **options) for ids in sources], model._network.kv_cache
    monkeypatch.setattr(model._network, "kv_cache", lambda rows: kv_cache(rows if rows < 3000 else 2**45))
    engine = limit()
    requests = [added(engine, items_of(model, [ids], **options)) for ids in sources]
    engine.step()
    steps_until(engine, large := added(engine, items_of(model, [[3] * 3000], **options)), most=9)
    assert isinstance(large.future.exception(0), MemoryError | torch.OutOfMemoryError)
    for request, own in zip(requests, wanted, strict=True):
        steps_until(engine, request, most=30)
        assert_same(model, request.future.result(0)[0], own)


def test_sequences_that_outlast_a_shortage_of_memory_still_end(model, limit, monkeypatch):
    clock, step = itertools.count(step=10), Batch.step

    def step_in_little_memory(self, kv_cache):
        if len(self.running) > 1:
            raise torch.OutOfMemoryError("no room")
        step(self, kv_cache)

    monkeypatch.setattr(Batch, "step", step_in_little_memory)
    monkeypatch.setattr("pentode.runtime.engine.engine.time", SimpleNamespace(monotonic=lambda: next(clock)))
    engine = limit(steps_per_copy=1)
    steps_until(engine, added(engine, items_of(model, [[3], [4]], min_new_tokens=30, max_new_tokens=30)), most=300)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_is_really_short_of_memory(folder, caplog):
    model, sources = pentode.load(folder, device="cuda", dtype="float32"), sources_of(5, 256)
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 16000}
    wanted = model.generate(sources, **options | {"max_new_tokens": 500})
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert_same(model, model.generate(sources, **options), wanted)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Memory ran out" in caplog.text
