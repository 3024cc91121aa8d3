from dataclasses import replace

import pytest
import torch
from support.backends import open_backend
from support.rig import with_twin

from pentode.backends.cpu import isa
from pentode.formats import Q8_0
from pentode.ir.plan import RESCORED_RUNS, RUN, Linear, Norm, Screen
from pentode.runtime.models.coarse_head import coarse_head


@pytest.fixture(params=[name for name, one in isa.ISAS.items() if not one.has_amx])
def backend(request):
    """Only the CPU screens."""
    return open_backend(request.param)


def heads(rig, plain, tokens, has_biases):
    """The exact head and the screened one. As in T5, one huge input meets a column that hardly varies."""
    x, values = rig.normal(len(plain), 96), rig.normal(tokens, 96, scale=0.3)
    x[:, 5], values[:, 5] = 1 + x[:, 5] / 10, 0.2 + values[:, 5] / 100
    norm = Norm(
        torch.ones(96).index_fill(0, torch.tensor(5), 100), 1e-6, rig.normal(96, scale=0.25) if has_biases else None
    )
    bias = rig.normal(tokens) if has_biases else None
    values[-1] = x[0].index_fill(0, torch.tensor(5), 0.2)  # so that the last run, which may be short, is rescored
    exact = Linear(x, rig.matrix(values, Q8_0), rig.output(len(x), tokens), norm, fine_input=True, bias=bias)
    screen = Screen(*coarse_head(rig.backend, exact.weight, norm), rig.slots(len(x), 1, is_plain=plain), all(plain))
    rig.run(exact, screened := replace(exact, out=rig.output(len(x), tokens), screen=screen))
    return exact.out, screened.out


@pytest.mark.parametrize(("plain", "tokens"), [([1], 4096), ([1] * 9, 4101), ([1, 0, 1], 1010)])
@pytest.mark.parametrize("has_biases", [False, True], ids=["rms_norm", "layer_norm"])
def test_a_screen_scores_the_best_tokens_exactly_and_the_rest_roughly(backend, plain, tokens, has_biases):
    (exact, _), (screened, twins) = with_twin(backend, lambda rig: heads(rig, plain, tokens, has_biases))
    is_exact = (screened - exact).abs() < 1e-4
    assert is_exact.gather(1, exact.topk(3).indices).all()
    for row, is_plain in enumerate(plain):
        if is_plain:
            assert (RESCORED_RUNS - 1) * RUN < is_exact[row].sum() < (RESCORED_RUNS + 1) * RUN
        else:
            assert torch.equal(screened[row], exact[row])
    # A near tie may have the twin rescore another run, and it does not round its input.
    assert (screened - twins).abs().median() < 0.01 * twins.std(1).mean()
    assert (screened.logsumexp(1) - twins.logsumexp(1)).abs().max() < 0.01
    assert (screened - exact).std() < 0.1 * exact.std(1).mean()
