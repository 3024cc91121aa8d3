"""An accelerated T5 in several processes learns what the stock one does alone, with PyTorch's or transformers' rule."""

import copy

import pytest
import torch
from support.scenarios import t5
from torch.testing import assert_close
from transformers.optimization import Adafactor

import pentode


@pytest.fixture
def stock():
    return t5.new_model()


def moves(model, weights):
    return {name: weights[name].detach() - start.detach() for name, start in model.named_parameters()}


def trained_alone(start, name, dtype=torch.float32):
    """The weights are kept in float32, and cast for each step. Without its penalties Ftrl is Adagrad."""
    kept, settings = dict(copy.deepcopy(start).named_parameters()), t5.SETTINGS[name]
    if name == "Ftrl":
        optimizer = torch.optim.Adagrad(kept.values(), **settings, initial_accumulator_value=0.1)
    else:
        optimizer = Adafactor(kept.values(), **settings)
    for step in t5.STEPS:
        cast = {name: weight.to(dtype) for name, weight in kept.items()}
        torch.func.functional_call(start, cast, (), t5.batch(step)).loss.backward()
        torch.nn.utils.clip_grad_norm_(kept.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return moves(start, kept)


def worst_error(got, wanted):
    """Of any parameter's move, as a part of it. A parameter that was not trained scores 1."""
    return torch.stack([(got[name] - move).norm() / move.norm() for name, move in wanted.items()]).max().item()


@pytest.mark.parametrize("arguments", t5.TRAINED, ids="-".join)
def test_it_learns_what_one_stock_process_does(results, stock, arguments):
    wanted = trained_alone(stock, arguments[1])
    for weights in results.of(t5.trained, *arguments):
        assert worst_error(moves(stock, weights), wanted) < 5e-3


def test_mixed_precision_loses_no_more_than_in_the_stock_model(results, stock):
    wanted = trained_alone(stock, "Ftrl")
    allowed = 2 * worst_error(trained_alone(stock, "Ftrl", torch.bfloat16), wanted)
    for weights in results.of(t5.trained, *t5.MIXED):
        assert worst_error(moves(stock, weights), wanted) < allowed < 0.5


def test_a_run_with_dropout_resumes(results):
    for unbroken, resumed in results.of(t5.interrupted):
        assert_close(resumed, unbroken, rtol=0, atol=0 if results.setup.device == "cpu" else 1e-6)


@pytest.mark.parametrize("spread", ["DDP", "FSDP2"])
def test_the_first_process_exports_what_was_trained_through_the_rounding(results, stock, spread, tmp_path):
    (weights, written), *others = results.of(t5.exported, spread)
    assert not any(file for _, file in others)
    pentode.qat.prepare(stock, "q4_0")
    assert worst_error(moves(stock, weights), trained_alone(stock, "Ftrl")) < 0.02
    stock.load_state_dict(weights, strict=False)  # which lack the tied names
    pentode.qat.export(stock, tmp_path / "alone.gguf")
    assert written == (tmp_path / "alone.gguf").read_bytes()


def test_under_mixed_precision_the_file_holds_the_weights_of_the_forward_pass(results):
    """It rounds bfloat16 casts of the float32 shards, and those have other codes."""
    for refusal, pairs in results.of(t5.exported_from_casts):
        assert "folder is missing" in refusal
        assert sum(used is None for _, used in pairs) == 1  # `shared` is called under its other names
        assert all(torch.equal(used, held.bfloat16()) for held, used in pairs if used is not None)
    assert [file.name for file in results.folder.glob("casts-*.gguf")] == ["casts-0.gguf"]
