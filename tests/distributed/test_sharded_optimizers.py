"""pentode.optim in several processes gets what the rules give in one."""

import pytest
import torch
from support import optimizers
from support.scenarios import checkpoints, steps
from support.scenarios.steps import CASES, DECAY, EVERY_KIND, ROWS, SEEDS, values
from torch.nn import Parameter
from torch.testing import assert_close


def by_the_rule(case, kinds, seeds=SEEDS, rates=None, clip=None):
    """In float64 from the papers, or by transformers' Adafactor."""
    from transformers.optimization import Adafactor

    (name, settings), params = CASES[case], list(map(Parameter, values(0, kinds)))
    theirs = Adafactor(params, **settings, weight_decay=DECAY) if name == "Adafactor" else None
    weights, states = [x.detach().double() for x in params], [{} for _ in params]
    for step, seed in enumerate(seeds):
        grads = values(seed, kinds)
        if clip:
            norm = torch.cat([x.flatten() for x in grads]).norm()
            grads = [x * clip / norm for x in grads]
        if theirs:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            theirs.param_groups[0]["lr"] = rates[step] if rates else settings.get("lr")
            theirs.step()
        else:
            rule, operands = optimizers.CASES[case][2], zip(weights, grads, states, strict=True)
            weights = [rule(w, grad + DECAY * w, state, **settings) for w, grad, state in operands]
    return [x.detach().float() for x in (params if theirs else weights)]


def assert_all_near(results, wanted):
    """The steps are of about 0.01 to 0.1."""
    assert_close(results, [wanted] * len(results), rtol=1e-5, atol=3e-6)
    assert_close(results[-1], results[0], rtol=0, atol=0)


@pytest.mark.parametrize("case", steps.STEPPED)
def test_every_layout_follows_the_rule(results, case):
    assert_all_near(results.of(steps.stepped, case), by_the_rule(case, EVERY_KIND))


def test_a_step_is_one_call_and_only_adafactor_communicates(results):
    assert results.of(steps.counted, "Ftrl") == [{"collectives": 0, "calls": 1}] * results.setup.size
    assert {counts["collectives"] for counts in results.of(steps.counted, "Adafactor")} == {2}


@pytest.mark.parametrize(("case", "clips"), steps.SCALED)
def test_every_process_skips_when_one_overflows(results, case, clips):
    weights, scales = zip(*results.of(steps.scaled, case, clips), strict=True)
    assert_all_near(weights, by_the_rule(case, ROWS, clip=2.0 if clips else None))
    assert set(scales) == {8}


def test_a_first_step_at_lr_0_counts_in_a_process_that_sees_no_gradient(results):
    assert_all_near(results.of(steps.warmed_up), by_the_rule("Adafactor-T5", ROWS[2:], rates=[0.0, 0.1, 0.1]))


def test_a_gradient_in_terms_is_summed(results):
    assert_all_near(results.of(steps.summed), torch.full([3], -1.0 - results.setup.size))


def test_what_cannot_be_served_is_refused(results):
    for messages in results.of(steps.refused):
        assert "must be sharded or replicated" in messages.pop("partial")
        assert messages.keys() == {"unsharded", "by columns"} | ({"a neighbour's"} if results.setup.size > 1 else set())
        assert all("load it with torch.distributed.checkpoint" in message for message in messages.values())


@pytest.mark.parametrize(
    ("case", "spread", "way"),
    [
        *checkpoints.RESUMED,
        *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in checkpoints.RESUMED_IF_EXHAUSTIVE),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(results, case, spread, way):
    for unbroken, *others in results.of(checkpoints.resumed, case, spread, way):
        assert_close(others, [unbroken] * 3, rtol=0, atol=0)
        assert_all_near([unbroken], by_the_rule(case, checkpoints.KINDS, [1, 2, 3, 4]))


@pytest.mark.parametrize("case", checkpoints.MOVED)
@pytest.mark.parametrize("scenario", [checkpoints.resized, checkpoints.adopted])
def test_state_moves_to_another_number_of_processes(results, scenario, case):
    assert_all_near(results.of(scenario, case), by_the_rule(case, checkpoints.KINDS, [1, 2, 3, 4]))
