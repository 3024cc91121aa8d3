"""T5's two kinds of residual sublayer, x + dropout(f(norm(x))), each as one node of autograd's graph.

Operator by operator, the host takes four times as long to queue a step as an H100 takes to run it. So each direction
of a sublayer is one pass, which a backend may replay from a tape. They are for plain tensors, none of them empty.
"""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pentode.core.torch_private import bare_apply
from pentode.ops.sublayers import compiled, forms, nodes

_APPLY = {form: bare_apply(node) for form, node in nodes.NODES.items()}


def sublayer(form: forms.Form, *tensors: Tensor | None) -> Tensor:
    """Attention first takes the hidden keys, the table and the memory, each or None. Then both kinds take x, the
    norm's weight, and the tensors of each linear layer."""
    if is_dynamo_compiling():
        return compiled.sublayer(form, tensors)
    out: Tensor = _APPLY[type(form)](nodes.run_pass, form, *tensors)
    return out
