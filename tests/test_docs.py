import re
from pathlib import Path

import pytest
import torch

import pentode

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        pytest.param("README.md", "La maison", marks=pytest.mark.hub),
        pytest.param("docs/models.md", "Best: Paris", marks=pytest.mark.hub),
        pytest.param("docs/finetuning.md", "The pentode", marks=pytest.mark.hub),
        ("docs/kernels.md", "def softsign_gate_backward_kernel("),
        ("docs/operators.md", "tensor([0.9000, 0.9000, 0.9000, 0.9000]) tensor([1., 1., 1., 1.])"),
        ("docs/training.md", "converged: True"),
    ],
)
def test_the_examples_run(page, printed, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    torch.manual_seed(0)
    exec(example, {})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("module", ["ops", "math", "optim", "nn"])
def test_every_public_name_is_documented(module):
    text = "".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("operators", "kernels", "training"))
    assert [name for name in getattr(pentode, module).__all__ if not re.search(rf"[`.]{name}[`(]", text)] == []
