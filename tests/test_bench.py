"""pentode bench. Times are only compared with figures derived from them, never with a speed."""

import json
import math
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from support.checkpoints import TINY, add_word_tokenizer, copy_of_tiny, random_t5
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

from pentode import ops
from pentode.backends.cpu import isa
from pentode.backends.cpu.jit import assembly
from pentode.bench import limits, models, operators, peaks, timing, workloads
from pentode.bench.case import Setting
from pentode.bench.cases import CASES
from pentode.bench.checks import Reference
from pentode.bench.result import OURS, Result, Side
from pentode.core.facts import Cost
from pentode.runtime.model import Model

SMALL = Setting(torch.device("cpu"), torch.float32, width=256)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """The least work that takes every path."""
    for module in (limits, models, operators):
        monkeypatch.setattr(module, "_ROUNDS", 1)
    for name, value in {"_MOST_BYTES": 2**18, "_CPU_MATRIX": 32, "_GPU_MATRIX": 32}.items():
        monkeypatch.setattr(limits, name, value)
    monkeypatch.setattr(peaks, "_STEPS", 4)
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-9)
    monkeypatch.setattr(models, "SHAPES", {"decode": ([9], 5), "encode": ([12], 0), "batch": ([4, 7, 5], 3)})
    monkeypatch.setattr(models, "_PROMPTS", ["w5 w6 w7", "w9"])


@pytest.fixture
def bench(run, tmp_path):
    """The status, the standard output, the JSON, and its results by name."""

    def bench(*arguments, device="cpu"):
        status, output, _ = run("bench", *arguments, "--device", device, "--json", tmp_path / "out.json")
        report = json.loads((tmp_path / "out.json").read_text())
        return status, output, report, {result["name"]: result for result in report["results"]}

    return bench


def verdicts(result):
    return {name: side["correct"] for name, side in result["sides"].items()}


def test_every_operator_on_tensors_is_timed_and_correct(bench, device):
    status, output, _, results = bench("--width", 256, device=device)
    assert {name.partition(".")[0] for name in results} == set(ops.__all__) - {"ggml_gemm_facts", "ggml_gemm_cost"}
    assert [name for name, result in results.items() if verdicts(result) != {OURS: True, "PyTorch": True}] == []
    assert status == 0
    assert [line.split()[0] for line in output.split("\ncase ")[1].splitlines()[1:]] == list(results)
    q4, q8 = (results[f"quantized_linear.{name}.rows32"]["quality"]["cosine"] for name in ("q4_0", "q8_0"))
    assert 0.99 < q4 < 0.999 < q8 < 1


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_zeros_or_an_untouched_state_would_be_wrong(case):
    def idle(*arguments):
        return None if case.in_place else tree_map(torch.zeros_like, case.plain(*arguments))

    inputs = case.inputs(SMALL)
    reference = Reference(case, inputs)
    assert reference.error(idle, inputs.for_pytorch) > 2 * reference.tolerance


def test_the_json_holds_the_cost_and_what_follows_from_it(bench, tmp_path):
    (tmp_path / "out.json").write_text("an older run")
    _, _, report, results = bench("bmm", "--width", 256, "--overwrite")
    (result,) = results.values()
    assert (report["version"], report["versions"]["torch"]) == (1, torch.__version__)
    assert report["settings"] == {"dtype": "float32", "threads": torch.get_num_threads(), "width": 256}
    assert (result["operations"], result["bytes"]) == (2 * 16 * 64**3, 3 * 4 * 16 * 64**2)
    floors = {
        "write": result["bytes"] / report["limits"]["bytes_per_second"]["write"],
        "float32": result["operations"] / report["limits"]["operations_per_second"]["float32"],
    }
    assert floors[result["limit"]] == max(floors.values())
    assert result["share"] == pytest.approx(max(floors.values()) / result["sides"][OURS]["seconds"]["median"])


@pytest.mark.parametrize("damage", [0.01, math.nan])
def test_one_wrong_element_is_reported_with_status_1(bench, monkeypatch, damage):
    def damaged(x, atan=ops.atan):
        y = atan(x)
        y[3, 5] += damage
        return y

    monkeypatch.setattr(ops, "atan", damaged)
    status, output, _, results = bench("atan", "--width", 256)
    assert (status, verdicts(results["atan"])) == (1, {OURS: False, "PyTorch": True})
    assert "WRONG" in output


def test_a_wrong_rival_gets_no_ratio(bench, monkeypatch):
    monkeypatch.setattr(operators, "_compiled", lambda function: lambda x: -function(x))
    status, output, _, results = bench("atan", "--width", 256, "--compile")
    assert (status, verdicts(results["atan"])) == (0, {OURS: True, "PyTorch": True, "compiled": False})
    assert (output.count("x)"), output.count("(wrong)")) == (1, 1)
    assert "the result from compiled is wrong" in output


def test_the_plot_names_each_point_and_limit(bench, tmp_path):
    pytest.importorskip("matplotlib")
    assert bench("m*", "--width", 256, "--plot", tmp_path / "roof.SVG")[0] == 0
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    labels = " ".join(node.text or "" for node in ElementTree.parse(tmp_path / "roof.SVG", parser).iter())
    for label in ("1 minimum", "2 minimum_ad", "PyTorch", "read, ", "int8, "):
        assert label in labels
    assert "matrix_diag_part" not in labels  # which does no arithmetic


def test_the_slower_limit_binds():
    machine = limits.Limits({"read": 10}, {"int8": 100}).raised_to(limits.Limits({"read": 5}, {"int8": 200}))
    side = Side(timing.Spread(4, 1, 9), first=20, error=0)
    result = Result("", "", Cost(200, 20), "read", "int8", {OURS: side}, 0, {})
    assert machine.share(result) == ("read", 0.5)
    assert machine.share(replace(result, cost=Cost(600, 20))) == ("int8", 0.75)


@pytest.mark.parametrize("chosen", [one for one in isa.runnable() if not one.is_portable], ids=lambda one: one.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_peak_probe_keeps_every_multiplication_that_it_counts(chosen, dtype):
    rows = torch.zeros(1, chosen.lanes, dtype=dtype)
    code = assembly(peaks.multiply_adds.task(1, seeds=rows, out=rows, steps=1, source=b"").variant, chosen)
    names = ("fmadd", "fmla") if dtype == torch.float32 else ("vpdpbusd", "vpmaddubsw", "sdot")
    assert sum(map(code.count, names)) == peaks._chains(chosen)


def test_sides_take_turns_and_the_first_is_not_counted(monkeypatch):
    order, seconds = [], iter([90, 80, 1, 5, 9, 4, 2, 6])
    monkeypatch.setattr(timing, "seconds_of", lambda run: run() or next(seconds))
    times = timing.time_in_turns({name: lambda name=name: order.append(name) for name in "ab"}, rounds=3)
    assert ("".join(order), times) == ("abababab", {"a": (2, 1, 9), "b": (5, 4, 6)})


def test_a_model_is_timed_beside_transformers(bench, device, tmp_path):
    random_t5(folder := tmp_path / "model")
    status, _, report, results = bench("--model", folder, "--dtype", "float32", device=device)
    assert (status, list(results), report["notes"]) == (0, ["decode", "encode", "batch"], [])
    for result in results.values():
        assert (verdicts(result), result["quality"]) == ({OURS: True, "transformers": True}, {})


def test_a_quantized_model_has_its_quality(bench, tmp_path):
    random_t5(folder := tmp_path / "model", vocab_size=96)
    status, output, _, results = bench("--model", add_word_tokenizer(folder), "--quant", "q8_0")
    assert (status, verdicts(results["decode"])) == (0, {OURS: True, "transformers": True})
    assert 0 < results["decode"]["quality"]["mean KL"] < 1
    assert 0.5 < results["decode"]["quality"]["same top token"] <= 1
    assert 0.9 < results["encode"]["quality"]["mean cosine"] < 1
    assert "mean KL" in output


def test_a_models_wrong_answers_are_reported(bench, monkeypatch):
    generate = Model.generate

    def shifted(*arguments, **options):
        return [replace(one, ids=[*one.ids[:-1], 50]) for one in generate(*arguments, **options)]

    monkeypatch.setattr(Model, "generate", shifted)
    status, _, _, results = bench("--model", TINY)
    assert (status, [verdicts(result)[OURS] for result in results.values()]) == (1, [False, True, False])


def test_an_encoder_alone_and_with_no_transformers(bench, run, tmp_path, monkeypatch):
    def drop_decoder(tensors):
        tensors["shared.weight"] = tensors["decoder.embed_tokens.weight"]
        for name in [name for name in tensors if name.startswith(("decoder.", "lm_head."))]:
            del tensors[name]

    folder = copy_of_tiny(tmp_path, edit=drop_decoder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, output, _, results = bench("--model", folder)
    assert (status, {name: verdicts(result) for name, result in results.items()}) == (0, {"encode": {OURS: True}})
    assert "There is no rival: transformers is not installed" in output
    status, _, said = run("bench", "decode", "--model", folder)
    assert (status, "its only case is encode" in said) == (2, True)


def test_a_workloads_operations_are_those_that_transformers_does(tmp_path):
    rival, work = random_t5(tmp_path), workloads.workload([9], 5, words=70)
    with FlopCounterMode(display=False) as counter:
        rival.generate(torch.tensor(work.sources), min_new_tokens=5, max_new_tokens=5)
    twin = models.ModelBench(str(tmp_path), None, SMALL.device, SMALL.dtype)._twin(None)
    assert workloads.workload_cost(twin, work).operations == counter.get_total_flops()


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["atan"], "atan"),
        (["ATAN*"], "atan atan2 atan_grad"),
        (["relative_attention"], "relative_attention.encode relative_attention.decode"),
        (["q8_1"], "ggml_quantize.q8_1 ggml_dequantize.q8_1"),
        (["code", "--model", "any"], "decode encode"),
    ],
)
def test_a_pattern_chooses_cases(run, arguments, names):
    status, output, _ = run("bench", *arguments, "--list")
    assert (status, output.split()) == (0, names.split())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rmsnorm"], "try rms_norm"),
        (["google/flan-t5-small"], "give --model google/flan-t5-small"),
        (["atan", "--model", TINY], "no case matches"),
        (["--quant", "q4_0"], "--quant is for a model"),
        (["--model", TINY, "--compile"], "are for operators"),
        (["--model", TINY, "--quant", "q5"], "unknown format"),
        (["--model", "/no/such/folder"], "there is no folder"),
        (["--width", 0], "multiple of 256"),
        (["--width", 1000], "multiple of 256"),
        (["--dtype", "int8"], "unknown dtype"),
        (["--device", "cuda:63"], "no device"),
        (["--json", "atan"], "must end in .json"),
        (["--json", "/no/such/folder/out.json"], "folder is missing"),
        (["--plot", "roof.jpg"], "must end in .png or"),
        (["--plot", "roof.png"], "pip install 'pentode[plot]'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line_before_any_work(run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, output, said = run("bench", *arguments)
    (line,) = said.splitlines()
    assert (status, output, list(tmp_path.iterdir())) == (2, "", [])
    assert cause in line
