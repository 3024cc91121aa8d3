"""Threads, forks, and processes that share a kernel cache."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import TINY, random_t5

import pentode
from pentode.backends.cpu import isa, jit
from pentode.backends.cpu.team import keeping_threads
from pentode.backends.cpu.threads import Schedule

SOURCES = [[7 + i] * (3 + 11 * i) + [1] for i in range(6)]
forks = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    random_t5(folder, d_model=256, d_ff=512, vocab_size=4000)  # large enough for huge pages and for every thread
    return folder


def answer(model, source):
    (result,) = model.generate([source], max_new_tokens=20, min_new_tokens=20, no_repeat_ngram_size=1)
    return result.ids, result.score, model.logits(source, result.ids * 8)[-1, :50].tolist()


def test_threads_share_a_model(folder, device):
    model = pentode.load(folder, device=device, quant="q8_0")
    wanted = [answer(model, source) for source in SOURCES]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda source: answer(model, source), SOURCES * 5)) == wanted * 5


def test_the_number_of_threads_does_not_change_a_bit(folder):
    model, original, answers = pentode.load(folder, device="cpu", quant="q4_0"), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            answers.append(answer(model, SOURCES[-1]))
    finally:
        torch.set_num_threads(original)
    assert answers[0] == answers[1] == answers[2]


@forks
def test_dataloader_workers(folder):
    model = pentode.load(folder, device="cpu", quant="q8_0")
    wanted = [answer(model, source) for source in SOURCES]
    loader = torch.utils.data.DataLoader(
        SOURCES, num_workers=2, collate_fn=lambda b: answer(model, b[0]), multiprocessing_context="fork", timeout=120
    )
    assert list(loader) == wanted


@forks
def test_a_plain_fork(folder):
    model, context = pentode.load(folder, device="cpu"), multiprocessing.get_context("fork")

    def work():  # large enough for PyTorch's own operators to want threads
        loaded = pentode.load(folder, device="cpu")
        return (
            answer(model, SOURCES[2]),
            loaded.encode([[5] * 400]).tolist(),
            model.score([[5]], [[6] * 99])[0].tolist(),
        )

    wanted, results = work(), context.Queue()
    context.Process(target=lambda: results.put(work()), daemon=True).start()
    assert results.get(timeout=120) == wanted


def test_python_threads_stand_in_for_openmp(folder, monkeypatch):
    model = pentode.load(folder, device="cpu")
    wanted = answer(model, SOURCES[3])
    monkeypatch.setattr("pentode.backends.cpu.pools._openmp", lambda: None)
    assert answer(model, SOURCES[3]) == wanted


@pytest.mark.parametrize("has_openmp", [True, False])
def test_a_team_runs_every_chunk_once_and_leaves_after_an_error(has_openmp, monkeypatch):
    @jit.kernel
    def count(chunk, counts):
        counts[chunk.index] += 1

    if not has_openmp:
        monkeypatch.setattr("pentode.backends.cpu.pools._openmp", lambda: None)
    counts, original, others = torch.zeros(64, dtype=torch.int64), torch.get_num_threads(), threading.active_count()
    schedule = Schedule([count.task(64, counts=counts)] * 3, isa.chosen(), threads=5)

    def run_until_interrupted():
        with keeping_threads(isa.chosen()):
            for turn in range(1, 2000):
                schedule.run()
                assert counts.tolist() == [3 * turn] * 64
            raise KeyboardInterrupt

    try:
        torch.set_num_threads(5)  # more than there are cores, so that some come late
        with pytest.raises(KeyboardInterrupt):
            run_until_interrupted()
    finally:
        torch.set_num_threads(original)
    assert threading.active_count() == others
    schedule.run()
    assert counts.tolist() == [6000] * 64


def test_new_sizes_compile_nothing(folder):
    model = pentode.load(folder, device="cpu", quant="q4_0")
    model.generate([[5, 1]], max_new_tokens=2)
    compiled = len(jit._loaded)
    for batch, length, new_tokens in [(1, 700, 1), (3, 17, 70), (70, 5, 3)]:
        model.generate([[5] * length] * batch, max_new_tokens=new_tokens)
    assert len(jit._loaded) == compiled


def start(cache):
    script = (
        "import json, sys, pentode\n"
        "ids = pentode.load(sys.argv[1], device='cpu').generate([[7, 8, 2]], max_new_tokens=5)[0].ids\n"
        "assert not {'transformers', 'triton'} & sys.modules.keys()\n"
        "print(json.dumps(ids))"
    )
    environment = os.environ | {"PENTODE_CACHE": str(cache)}
    return subprocess.Popen([sys.executable, "-c", script, TINY], env=environment, text=True, stdout=-1, stderr=-1)


def finish(process):
    """What it said on standard error, once its answer is checked."""
    output, said = process.communicate(timeout=300)
    assert process.returncode == 0, said
    assert json.loads(output) == pentode.load(TINY, device="cpu").generate([[7, 8, 2]], max_new_tokens=5)[0].ids
    return said


def test_a_cache_that_is_contended_then_damaged_then_unwritable(tmp_path):
    cache = tmp_path / "cache"
    assert "Compiling kernels" in "".join([finish(process) for process in (start(cache), start(cache))])
    entries = sorted(cache.iterdir())
    assert {entry.suffix for entry in entries} == {".bin"}

    entries[0].write_bytes(b"")
    os.truncate(entries[1], 100)
    entries[2].write_bytes(entries[2].read_bytes()[:-9] + b"scribbled")
    shutil.copy(entries[4], entries[3])
    assert "Compiling kernels" in finish(start(cache))
    assert finish(start(cache)) == ""

    # Permissions would not stop root, but a file in the way does.
    assert "Cannot write to" in finish(start(entries[0] / "cache"))
