"""The fused head and cross-entropy, and the logits that stand beside its loss."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from support.rig import assert_close, rounding
from support.training import assert_all_close, batch_of, loss_and_gradients, nodes_of, stock_and_accelerated
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode
from transformers.trainer_pt_utils import LabelSmoother

import pentode
from pentode.integrations.accelerated import logits
from pentode.ops import head_loss as module
from pentode.ops.head_loss import head_loss


def operands(device, rows, vocabulary, dtype=torch.float32):
    torch.manual_seed(rows)
    hidden, weight = (torch.randn(n, 24, device=device).to(dtype).requires_grad_() for n in (rows, vocabulary))
    labels = torch.randint(vocabulary, (rows,), device=device)
    labels[1::3], labels[0] = -100, vocabulary - 1
    return hidden, weight, labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "vocabulary", "smoothing"), [(1, 2, 0), (9, 1025, 0), (5, 17_000, 0.1)])
def test_the_loss_is_pytorchs_over_any_number_of_slabs(routed_device, monkeypatch, rows, vocabulary, smoothing, dtype):
    monkeypatch.setattr(module, "_SLAB_BYTES", 1)
    monkeypatch.setattr(module, "_LEAST_ROWS", 4)
    hidden, weight, labels = operands(routed_device, rows, vocabulary, dtype)
    exact = hidden.double() @ weight.double().T
    rounded = exact + (exact.to(dtype) - exact).detach()  # as any product is
    wanted, got = (
        cross_entropy(rounded, labels, label_smoothing=smoothing),
        head_loss(hidden, weight, labels, smoothing),
    )
    assert_close(head_loss(hidden.detach(), weight.detach(), labels, smoothing), wanted.float(), rounding(dtype))
    assert_close(got, wanted.float(), rounding(dtype))
    for ours, exact in zip(*(torch.autograd.grad(3 * loss, (hidden, weight)) for loss in (got, wanted)), strict=True):
        assert_close(ours, exact, 2 * rounding(dtype))


def test_with_no_label_the_loss_is_nan_and_moves_nothing(device):
    hidden, weight, labels = operands(device, 4, 50)
    loss = head_loss(hidden, weight, labels.fill_(-100))
    assert loss.isnan()
    assert not any(x.any() for x in torch.autograd.grad(loss, (hidden, weight)))


@pytest.mark.parametrize("label", [50, -1, 2**32 + 3])
def test_a_label_outside_the_vocabulary_is_refused(label):
    hidden, weight, labels = operands("cpu", 4, 50)
    with pytest.raises(pentode.PentodeError, match="from 0 to 49"):
        head_loss(hidden, weight, labels.index_fill(0, torch.tensor([2]), label))


@pytest.mark.parametrize(("change", "complaint"), [(lambda x: x[1:], "4 positions"), (torch.Tensor.float, "int64")])
def test_labels_must_be_one_integer_for_each_position(change, complaint):
    hidden, weight, labels = operands("cpu", 4, 50)
    with pytest.raises(pentode.PentodeError, match=complaint):
        head_loss(hidden, weight, change(labels))


def test_the_operator_is_sound_and_is_counted(device):
    arguments = operands(device, 6, 50)
    assert set(torch.library.opcheck(torch.ops.pentode.head_loss, (*arguments, 0.1, True, True)).values()) == {
        "SUCCESS"
    }
    with FlopCounterMode(display=False) as counter:
        head_loss(*arguments).backward()
    assert counter.get_total_flops() == pytest.approx(3 * 2 * 6 * 50 * 24, rel=0.1)  # with the scaling


@pytest.mark.parametrize("is_training", [True, False])
def test_a_step_holds_neither_all_the_logits_nor_all_the_scores(is_training, monkeypatch):
    monkeypatch.setattr(module, "_SLAB_BYTES", 2**20)
    largest, batch = [], batch_of("cpu", 1, 1500, 1500)
    for model in stock_and_accelerated(vocab_size=4000, d_model=32, num_layers=1):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            output = model.train(is_training)(**batch)
            assert output.logits.float().shape == (1, 1500, 4000)
            output.loss.backward()
        largest.append(max(event.self_cpu_memory_usage for event in profiler.events()))
    all_logits, all_scores = 4 * 1500 * 4000, 4 * 2 * 1500 * 1500
    assert largest[1] < all_scores / 3 < all_logits <= largest[0]


@functools.cache
def shared_models(device):
    return stock_and_accelerated(device=device, num_layers=1)


READERS = {
    "sum": lambda x: x * 2 + 1,
    "index": lambda x: x[:, 1:].softmax(-1),
    "view": lambda x: x.view(-1, 70),
    "widened": lambda x: x.double().log_softmax(-1),
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(np.asarray(x.detach().cpu())),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "copy": lambda x: copy.deepcopy(x.detach()),
    "joined": lambda x: torch.cat([x, x]),
    "in place": lambda x: x.div_(2).add_(1),
    "written": lambda x: (x.__setitem__((..., 3), 0), x)[1] + 0,
    "reshaped in place": lambda x: x.unsqueeze_(0).transpose_(1, 2) + 0,
    "widened, then changed": lambda x: (x.double(), x.mul_(0))[0],
    "kernel": pentode.kernel(lambda x: x * x),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reader", READERS)
def test_the_logits_are_there_for_whoever_reads_them(device, reader, mode):
    models = shared_models(device)
    with mode():
        outputs = [model(**batch_of(device)) for model in models]
        wanted, got = (READERS[reader](output.logits) for output in outputs)
    assert_close(got, wanted, 1e-5)
    assert got.requires_grad == wanted.requires_grad
    assert repr(outputs[1].logits).startswith("tensor(")


def test_a_loss_of_the_users_own_can_join_the_models(device):
    def both(output):
        return output.loss + output.logits.float().square().mean()

    (stock, ours), batch = stock_and_accelerated(device=device), batch_of(device)
    assert_all_close(loss_and_gradients(ours, batch, both), loss_and_gradients(stock, batch, both))


@pytest.mark.parametrize(
    ("target", "has_hook"), [(None, False), (3, False), (None, True)], ids=["fused", "few", "hooked"]
)
def test_label_smoothing_gives_the_trainers_loss(device, target, has_hook):
    (stock, ours), batch = (
        stock_and_accelerated(device=device),
        batch_of(device, **{"target": target} if target else {}),
    )
    pentode.accelerate(ours, label_smoothing=0.2)
    if has_hook:
        ours.lm_head.register_forward_hook(lambda *_: None)
    smoother = functools.partial(LabelSmoother(0.2), labels=batch["labels"])
    assert_all_close(loss_and_gradients(ours, batch), loss_and_gradients(stock, batch, smoother))
    assert ("head_lossBackward" in nodes_of(ours(**batch).loss)) == (not target and not has_hook)


@pytest.mark.parametrize("path", ["fused", "hooked"])
def test_a_smoothed_loss_adds_up_over_a_trainers_accumulated_batches(path):
    (stock, ours), batch = stock_and_accelerated(), batch_of()
    pentode.accelerate(ours, label_smoothing=0.2)
    if path == "hooked":
        ours.lm_head.register_forward_hook(lambda *_: None)
    batch["labels"][0] = -100  # so one part has no labels at all
    items = (batch["labels"] != -100).sum()
    parts = ({name: x[rows] for name, x in batch.items()} for rows in (slice(1), slice(1, 2), slice(2, None)))
    losses = [sum(ours(**part, num_items_in_batch=items).loss for part in parts)]
    losses.append(LabelSmoother(0.2)(stock(**batch), batch["labels"]))
    gradients = [torch.autograd.grad(x, model.shared.weight)[0] for x, model in zip(losses, (ours, stock), strict=True)]
    assert_close(*losses, 1e-5)
    assert_close(*gradients, 1e-4)


def test_label_smoothing_that_would_be_ignored_is_refused(caplog):
    _, ours = stock_and_accelerated()
    with pytest.raises(pentode.PentodeError, match="from 0 to 1"):
        pentode.accelerate(ours, label_smoothing=2)
    with pytest.raises(pentode.PentodeError, match="needs a model with an LM head"):
        pentode.accelerate(ours.encoder, label_smoothing=0.1)
    ours.train()(input_ids=(ids := batch_of()["input_ids"]), decoder_input_ids=ids)  # as a trainer that smooths does
    assert "ask accelerate and not the trainer" in caplog.text


def test_logits_read_after_the_optimizers_step_are_those_of_the_loss(device):
    (stock, ours), batch = stock_and_accelerated(device=device), batch_of(device)
    output = ours(**batch)
    output.loss.backward()
    torch.optim.AdamW(ours.parameters(), 0.1, fused=True).step()
    assert_close(output.logits, stock(**batch).logits, 1e-5)


def test_few_logits_and_a_frozen_head_need_no_copy_of_it(monkeypatch):
    (stock, ours), few = stock_and_accelerated(), batch_of(target=3)
    monkeypatch.setattr(logits, "backend_for", None)
    assert_all_close(loss_and_gradients(ours, few), loss_and_gradients(stock, few))
    ours.lm_head.requires_grad_(False)
    read_in_time, read_late = (ours(**batch_of()).logits for _ in range(2))
    assert_close(read_in_time, stock(**batch_of()).logits, 1e-5)
    ours.lm_head.weight.mul_(2)
    with pytest.raises(pentode.PentodeError, match="has changed"):
        read_late.sum()


def test_a_tuple_has_the_stock_models_order():
    batch = batch_of() | {"return_dict": False, "use_cache": False}
    positional = batch.pop("input_ids"), batch.pop("attention_mask")
    wanted, got = (model(*positional, **batch) for model in shared_models("cpu"))
    assert len(got) == len(wanted) == 3
    for ours, theirs in zip(got, wanted, strict=True):
        assert_close(ours, theirs, 1e-5)
