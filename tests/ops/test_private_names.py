"""PyTorch's private names are in one module, which is then all that a new release of it can break unannounced."""

import ast
import re
from pathlib import Path

import pytest
import torch

import pentode

SOURCE = Path(pentode.__file__).parent
HOME = "core/torch_private.py"
# Those of its objects, which no import shows. Dir cannot list the last few, which only some objects have.
MEMBERS = {name for name in (*dir(torch.Tensor), *vars(torch.nn.Module())) if re.match("_[a-z]", name)} | {
    "_checkpoint_wrapped_module",
    "_ddp_params_and_buffers_to_ignore",
    "_dynamo_marked_constant",
    "_fsdp_flattened",
    "_local_tensor",
    "_orig_mod",
}


def private_names(source):
    nodes, imported, paths = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            paths.add(f"{imported.get(root, root)}.{rest}")
    found = {path for path in (*imported.values(), *paths) if re.match(r"torch(\.\w+)*\._[^_]", path)}
    attributes = {x.attr for x in nodes if isinstance(x, ast.Attribute) and ast.unparse(x.value) != "self"}
    strings = {x.value for x in nodes if isinstance(x, ast.Constant)}
    return found | MEMBERS & (attributes | strings)


def test_no_other_module_uses_one():
    found = {path.relative_to(SOURCE).as_posix(): private_names(path.read_text()) for path in SOURCE.rglob("*.py")}
    assert {name: names for name, names in found.items() if names and name != HOME} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C.anything",
        "import torch.utils._pytree",
        "from torch.utils._pytree import tree_leaves",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "weight._version",
        "getattr(layer, '_modules')",
    ],
)
def test_each_way_to_use_one_is_found(source):
    assert private_names(source)
