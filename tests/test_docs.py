import ast
import re
import runpy

import pytest
import torch
from support.checkpoints import tensors_of
from support.docs import PAGES, ROOT, add_tiny_models, blocks
from support.processes import LOOPBACK
from torch import distributed

import pentode
from pentode.runtime.models.families import FAMILIES

PRINTED = [
    pytest.param("README.md", "La maison", marks=pytest.mark.hub),
    pytest.param("docs/models.md", "Das Haus ist wunderbar.", marks=pytest.mark.hub),
    pytest.param("docs/decoding.md", "Paris\nDas Haus ist wunderbar. ", marks=pytest.mark.hub),
    pytest.param("docs/scoring.md", "Best: Paris", marks=pytest.mark.hub),
    pytest.param("docs/migrating.md", "['Das Haus", marks=pytest.mark.hub),
    pytest.param("docs/finetuning.md", "The pentode", marks=pytest.mark.hub),
    pytest.param("docs/kernels.md", "def softsign_gate_backward_kernel("),
    pytest.param("docs/operators.md", "tensor([0.9000, 0.9000, 0.9000, 0.9000]) tensor([1., 1., 1., 1.])"),
    pytest.param("docs/training.md", "converged: True"),
]


def run_example(page, language, **names):
    (example,) = blocks(page, language)
    torch.manual_seed(0)
    exec(example if torch.cuda.is_available() else example.replace('.to("cuda")', ""), names)
    return names


@pytest.fixture
def tiny_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_tiny_models(tmp_path)


@pytest.fixture
def model(tiny_models):
    """What the fragments take as given."""
    import transformers

    return transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")


@pytest.fixture
def process_group(monkeypatch):
    for name, interface in LOOPBACK.items():
        monkeypatch.setenv(name, interface)
    distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize(("page", "printed"), PRINTED)
def test_the_examples_run(page, printed, capsys):
    run_example(page, "python")
    assert printed in capsys.readouterr().out


@pytest.mark.usefixtures("tiny_models")
def test_the_batch_map_example(capsys):
    run_example("docs/jobs.md", "python")
    (answer,) = ast.literal_eval(capsys.readouterr().out)
    model = pentode.load("google/flan-t5-base", quant="q8_0")
    assert answer == model.generate("translate English to German: The house is wonderful.")[0].text != ""


@pytest.mark.usefixtures("tiny_models")
def test_the_qat_fragment():
    run_example("docs/quantizing.md", "py")
    assert tensors_of("tuned.gguf")["enc.blk.0.attn_q.weight"].tensor_type.name == "Q4_0"
    assert pentode.load("tuned.gguf").tokenize("A valve")


def test_the_family_fragment():
    assert run_example("docs/architecture.md", "py")["PEGASUS"] in FAMILIES


def test_the_softmax_fragment():
    softmax = run_example("docs/kernels.md", "py", torch=torch, pentode=pentode, math=pentode.math)["causal_softmax"]
    scores = torch.randn(2, 5, 5)
    torch.testing.assert_close(softmax(scores), (scores + torch.ones(5, 5).tril().log()).softmax(-1))


def test_the_lora_fragment(model):
    weights = dict(run_example("docs/finetuning.md", "py", model=model, pentode=pentode)["model"].named_parameters())
    assert {"lora_" in name for name, weight in weights.items() if weight.requires_grad} == {True}
    assert any(isinstance(weight, pentode.PackedTensor) for weight in weights.values())


@pytest.mark.usefixtures("process_group")
def test_the_fsdp_fragment(model):
    optimizer = run_example("docs/training.md", "py", model=model, pentode=pentode)["optimizer"]
    assert all(hasattr(weight, "placements") and optimizer.state[weight] for weight in model.parameters())


def test_no_example_is_left_out():
    # The one for diffusers runs in tests/model/test_diffusers.py, and those for the server in tests/server.
    programs = [*(case.values[0] for case in PRINTED), "docs/jobs.md", "docs/diffusers.md"]
    fragments = [f"docs/{page}.md" for page in ("quantizing", "finetuning", "training", "kernels", *["serving"] * 4)]
    fragments += ["docs/architecture.md"]
    for language, tested in {"python": programs, "py": fragments}.items():
        assert [page for page in PAGES for _ in blocks(page, language)] == sorted(tested)


def test_the_chart_shows_the_readmes_table():
    script = runpy.run_path(str(ROOT / "scripts" / "chart.py"))
    assert len(script["headlines"]()) == (ROOT / "README.md").read_text("utf-8").count("x |\n") > 0
    assert (ROOT / "docs" / "speed.svg").read_text("utf-8") == script["chart"](), script["__doc__"]


@pytest.mark.parametrize("module", ["ops", "math", "optim", "nn"])
def test_every_public_name_is_documented(module):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("operators", "kernels", "training"))
    assert [name for name in getattr(pentode, module).__all__ if not re.search(rf"[`.]{name}[`(]", text)] == []
