"""Requests from many threads and event loops, and the life of the engine's thread."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import TINY, add_word_tokenizer, copy_of_tiny
from support.marks import needs_gpu

import pentode
from pentode.backends import cpu
from pentode.backends.cpu import team
from pentode.runtime.engine.batch import Batch
from pentode.runtime.engine.engine import Engine
from pentode.runtime.engine.loop import EngineLoop

SHORT = {"min_new_tokens": 12, "max_new_tokens": 12}
ENDLESS = {"min_new_tokens": 16384, "max_new_tokens": 16384}
TEXTS = [f"w{5 + i} w{40 - i}" for i in range(8)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_word_tokenizer(copy_of_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def model(folder, device):
    return pentode.load(folder, device=device, dtype="float32")


@pytest.fixture
def cpu_model(folder):
    return pentode.load(folder, device="cpu")


def eventually(is_so):
    """It bounds a hang, and does not time anything."""
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_stepping(loop):
    return repr(loop._stepping).startswith("<locked")  # an RLock has `locked` only from Python 3.14


def is_idle(model):
    engine = model._frontend.loop._engine
    return (
        not engine.requests and (scheduler := engine._scheduler) is not None and scheduler.kv_cache.allocator.used == 0
    )


def running(model):
    """A request that is in mid-sequence."""
    next(iter(request := model.submit("w9", **ENDLESS)))
    return request


def ids_of(results):
    return [result.ids for result in results]


def test_each_request_has_its_own_options(model):
    kinds = [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "seed": 4, "temperature": 3.0}]
    calls = [(text, SHORT | kind) for text in TEXTS for kind in kinds]
    wanted = [ids_of(model.generate(text, **options)) for text, options in calls]
    requests = [model.submit(text, **options) for text, options in calls]
    assert [ids_of(request.result()) for request in requests] == wanted
    assert (requests[0].done(), requests[0].cancel()) == (True, False)
    masked = {"max_new_tokens": 4, "attention_mask": [1, 0, 1]}
    assert model.submit([5, 6, 2], **masked).result()[0].ids == model.submit([5, 9, 2], **masked).result()[0].ids


def test_a_seed_is_drawn_in_the_caller(model):
    options = SHORT | {"do_sample": True, "temperature": 3.0}
    torch.manual_seed(3)
    wanted = [ids_of(model.generate("w5", **options)) for _ in range(2)]
    torch.manual_seed(3)
    requests = [model.submit("w5", **options) for _ in range(2)]
    torch.manual_seed(4)
    assert [ids_of(request.result()) for request in requests] == wanted
    assert wanted[0] != wanted[1]


def test_threads_join_the_running_batch(model, monkeypatch):
    wanted, seen, step = [ids_of(model.generate(text, **SHORT)) for text in TEXTS], set(), Batch.step
    monkeypatch.setattr(Batch, "step", lambda self, cache: (seen.add(len(self.running)), step(self, cache)))
    endless = running(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: ids_of(model.generate(text, **SHORT)), TEXTS)) == wanted
    assert (max(seen) > 1, endless.cancel()) == (True, True)


def test_text_comes_in_pieces_and_can_be_awaited(model):
    (wanted,) = model.generate("w7 w8", **SHORT)
    pieces = list(request := model.submit("w7 w8", **SHORT))
    assert ("".join(pieces), len(pieces) > 5, list(request)) == (wanted.text, True, pieces)
    assert "".join(model.submit("w7", num_beams=2, **SHORT)) == model.generate("w7", num_beams=2, **SHORT)[0].text

    async def one():
        first, second = model.submit("w7 w8", **SHORT), model.submit("w7 w8", **SHORT)
        return [piece async for piece in first], ids_of(await second)

    async def many():
        return await asyncio.gather(*(one() for _ in range(5)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: asyncio.run(many()), range(2))) == [[(pieces, [wanted.ids])] * 5] * 2
    with pytest.raises(ValueError, match="several sequences"):
        list(model.submit("w7", num_beams=2, num_return_sequences=2))


def test_a_cancelled_request_frees_its_slot(model):
    request = running(model)
    with pytest.raises(TimeoutError):
        request.result(timeout=0)
    assert request.cancel()
    for wait in (request.result, lambda: list(request)):
        with pytest.raises(CancelledError):
            wait()
    eventually(lambda: is_idle(model))


@pytest.mark.parametrize("how", ["a closed stream", "an awaiting task", "an iterating task"])
def test_a_caller_that_leaves_cancels_its_request(model, monkeypatch, how):
    steps, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda self, cache: (steps.append(time.sleep(0.001)), step(self, cache)))

    async def leave(request):
        async def iterate():
            return [piece async for piece in request]

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request if how == "an awaiting task" else iterate(), 0.01)

    if how == "a closed stream":
        next(stream := model.stream("w9", **ENDLESS))
        stream.close()
    else:
        asyncio.run(leave(running(model)))
    before = len(steps)
    eventually(lambda: is_idle(model))
    assert len(steps) - before <= 2


def test_the_main_thread_hands_over_when_another_request_arrives(model, monkeypatch):
    """So Ctrl-C never interrupts a step of another caller's."""
    (wanted,), step, others, on_main = model.generate("w7", **SHORT), Batch.step, [], []

    def joined(self, cache):
        step(self, cache)
        if threading.current_thread() is threading.main_thread():
            on_main.append(len(self.running))
            others.append(model.submit("w7", **SHORT))

    monkeypatch.setattr(Batch, "step", joined)
    assert ids_of(model.generate("w7", **SHORT)) == [wanted.ids]
    assert (on_main, "".join(others[0])) == ([1], wanted.text)


def test_a_signal_handler_may_submit_but_not_wait(cpu_model, monkeypatch):
    wanted, step, requests = cpu_model.generate(TEXTS[:2], **SHORT), Engine.step, []

    def handler(*_):
        monkeypatch.undo()
        requests.append(request := cpu_model.submit(TEXTS[1], **SHORT))
        for wait in request.result, lambda: list(request), lambda: cpu_model.generate(TEXTS[2]):
            with pytest.raises(pentode.PentodeError, match="signal handler"):
                wait()

    monkeypatch.setattr(Engine, "step", lambda engine: (signal.raise_signal(signal.SIGTERM), step(engine)))
    before = signal.signal(signal.SIGTERM, handler)
    try:
        assert cpu_model.generate(TEXTS[0], **SHORT) + requests[0].result() == wanted
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from a generator that is closing
def test_ctrl_c_around_any_call_leaves_the_engine_working(cpu_model):
    loop, options = cpu_model._frontend.loop, {"max_new_tokens": 1}
    wanted = cpu_model.generate("w7", **options)
    files = "loop.py", "engine.py", "request.py", "threading.py", "_base.py", "contextlib.py"

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files) and next(events) == chosen:
            raise KeyboardInterrupt

    for chosen in itertools.count():
        events, kept = itertools.count(), None
        try:
            sys.setprofile(interrupt)
            cpu_model.generate("w7", **options)
        except KeyboardInterrupt as error:
            kept = error  # as a shell keeps it
        finally:
            sys.setprofile(None)
        assert (team._here.team, torch.is_grad_enabled()) == (None, True), kept
        assert cpu_model.submit("w7", **options).result(60) == wanted
        eventually(lambda: not (is_stepping(loop) or loop._engine.requests or loop._inbox))
        if next(events) <= chosen:
            break
    assert chosen > 50


def test_ctrl_c_as_a_caller_starts_to_wait_is_raised_as_it_is(cpu_model):
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "_release_save":
            raise KeyboardInterrupt

    request = running(cpu_model)
    try:
        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt):
            request.result()
    finally:
        sys.setprofile(None)
    eventually(lambda: is_idle(cpu_model))


def test_ctrl_c_cancels_the_request_whose_text_is_awaited(cpu_model):
    request = running(cpu_model)
    next(pieces := iter(request))
    with pytest.raises(KeyboardInterrupt):
        pieces.throw(KeyboardInterrupt)
    with pytest.raises(CancelledError):
        request.result(60)
    eventually(lambda: is_idle(cpu_model))


@pytest.mark.parametrize(("waiting", "arriving", "naps"), [(1, 0, 0), (2, 0, 1), (2, 3, 4)])
def test_an_idle_engine_waits_while_a_burst_lasts(cpu_model, monkeypatch, waiting, arriving, naps):
    loop, slept = EngineLoop(cpu_model._frontend.network), []

    def sleep(seconds):
        loop._inbox.extend([None] * (len(slept) < arriving))
        slept.append(seconds)

    monkeypatch.setattr("pentode.runtime.engine.loop.time", SimpleNamespace(sleep=sleep, monotonic=lambda: 0.0))
    loop._inbox.extend([None] * waiting)
    loop._await_burst()
    assert len(slept) == naps


def test_an_error_outside_a_step_fails_its_requests_and_not_the_thread(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.submit("w7", **SHORT).result(60)
    eventually(lambda: not is_stepping(model._frontend.loop))
    assert ids_of(model.submit("w7", **SHORT).result(60)) == ids_of(model.generate("w7", **SHORT))


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError, ZeroDivisionError])
def test_an_error_that_is_kept_does_not_keep_the_kv_cache(model, monkeypatch, kind):
    caches = []

    def failing(self, cache):
        caches.append(weakref.ref(cache))
        try:
            raise OSError
        except OSError:
            raise kind from None

    monkeypatch.setattr(Batch, "step", failing)
    with pytest.raises(kind) as kept:
        model.generate("w7", **SHORT)
    assert (kept.type, {cache() for cache in caches}) == (kind, {None})


def test_a_plain_script_starts_no_thread_and_an_idle_engine_keeps_none(model, monkeypatch):
    monkeypatch.setattr("pentode.runtime.engine.loop._LINGER_SECONDS", 0.01)
    loop = model._frontend.loop
    model.generate(TEXTS, **SHORT), model.encode(TEXTS), model.score(TEXTS, TEXTS)
    assert loop._thread is None
    for _ in range(2):
        request, thread = running(model), loop._thread
        request.cancel()
        eventually(lambda thread=thread: not thread.is_alive())


def test_a_dropped_model_is_freed_but_not_under_a_request(folder):
    model = pentode.load(folder, device="cpu")
    (wanted,), network = model.generate("w7", **SHORT), weakref.ref(model._network)
    running(model)
    request, thread = model.submit("w7", **SHORT), model._frontend.loop._thread
    del model
    gc.collect()
    assert request.result()[0] == wanted
    del request
    eventually(lambda: not thread.is_alive() and network() is None)


def test_the_engines_thread_follows_set_num_threads(cpu_model, monkeypatch):
    used, original, run = [], torch.get_num_threads(), cpu.Schedule.run
    monkeypatch.setattr(cpu.Schedule, "run", lambda self: (used.append(self.threads), run(self)))
    request = running(cpu_model)
    try:
        for threads in (3, 1, 2):
            torch.set_num_threads(threads)
            eventually(lambda threads=threads: used[-3:] == [threads] * 3)
    finally:
        torch.set_num_threads(original)
    assert request.cancel()


def test_the_engines_thread_has_all_threads_when_none_were_chosen():
    script = """
import sys, torch, pentode
from pentode.backends import cpu
model, used, run = pentode.load(sys.argv[1], device="cpu"), set(), cpu.Schedule.run
cpu.Schedule.run = lambda self: (used.add(torch.get_num_threads()), run(self))
model.submit([5, 2], min_new_tokens=9, max_new_tokens=9).result()
assert used == {torch.get_num_threads()}, used
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "-c", script, TINY], env=environment, check=True, timeout=300)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_child_forked_in_mid_request_answers(cpu_model):
    context, wanted = multiprocessing.get_context("fork"), cpu_model.generate("w7", **SHORT)
    request, results = running(cpu_model), context.Queue()

    def work():
        with pytest.raises(ValueError, match="before the fork"):
            request.result()
        results.put([cpu_model.generate("w7", **SHORT), cpu_model.submit("w7", **SHORT).result()])

    context.Process(target=work, daemon=True).start()
    assert results.get(timeout=120) == [wanted] * 2
    assert request.cancel()


@pytest.mark.parametrize("ending", ["", "del model, requests"], ids=["with a model", "having just dropped it"])
def test_python_exits_in_mid_request(ending):
    script = f"""
import os, sys, pentode
model = pentode.load(sys.argv[1], device="cpu")
requests = [model.submit([5, 2], **{ENDLESS}) for _ in range(50)]
model.submit([5, 2], max_new_tokens=2).result()
if child := os.fork():
    assert not (os.waitpid(child, 0)[1] or requests[0].done())
    {ending}
"""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script, TINY], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


@needs_gpu
def test_results_are_ordered_against_the_callers_stream(folder):
    model, source = pentode.load(folder, dtype="float32"), torch.tensor([[5, 6, 7, 2]], device="cuda")
    wanted = model.encode(source), model.score(source, source)[0]

    def on_own_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            late = source + 0
            results = model.encode(late), model.score(late, late)[0]
            torch.cuda._sleep(10**7)
            copies = [x + 0 for x in results]
            del results
            model.encode([[9, 9, 9, 2]])  # which may take the freed memory
            return [x.cpu() for x in copies]

    with ThreadPoolExecutor(3) as pool:
        for got in [on_own_stream(0), *pool.map(on_own_stream, range(6))]:
            torch.testing.assert_close(got, [x.cpu() for x in wanted], rtol=1e-4, atol=1e-4)
