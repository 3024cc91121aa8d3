import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.hub
@pytest.mark.parametrize(("page", "printed"), [("README.md", "La maison"), ("docs/models.md", "tensor(True")])
def test_the_examples_run(page, printed, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec(example, {})
    assert printed in capsys.readouterr().out
