"""The accelerated model's loss and gradients, against the stock model's."""

import copy
import random

import pytest
import torch
from support.rig import assert_close
from support.training import (
    assert_all_close,
    assert_same_spread,
    assert_slopes,
    batch_of,
    keep_unfused,
    loss_and_gradients,
    nodes_of,
    stock_and_accelerated,
    with_lora,
)

import pentode
from pentode.ops.sublayers import compiled as operators
from pentode.ops.sublayers import forms, nodes

FUSED = {"AttentionSublayerBackward", "FeedForwardSublayerBackward"}


@pytest.fixture(params=["fused", "by module"])
def pair(request, device):
    """Makes a stock model and an accelerated copy."""

    def make(*args, **fields):
        stock, ours = stock_and_accelerated(*args, device=device, **fields)
        return stock, ours if make.is_fused else keep_unfused(ours)

    make.is_fused = request.param == "fused"
    return make


def weighted(tensor):
    return (tensor * torch.linspace(-1, 2, tensor.numel(), device=tensor.device).view_as(tensor).sin()).sum()


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("T5", {"feed_forward_proj": "relu"}),
        ("T5", {"tie_word_embeddings": False, "is_tied": False, "num_decoder_layers": 3}),
        ("T5", {"feed_forward_proj": "gated-silu", "d_model": 50, "d_ff": 37, "d_kv": 24, "num_heads": 3}),
        (
            "T5",
            {"feed_forward_proj": "gelu", "relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
        ),
        ("MT5", {}),
        ("UMT5", {}),
    ],
)
def test_loss_and_every_gradient(pair, device, family, fields):
    (stock, ours), batch = pair(family, **fields), batch_of(device)
    assert_all_close(loss_and_gradients(ours, batch), loss_and_gradients(stock, batch))
    nodes = set(nodes_of(ours(**batch).loss))
    assert nodes >= (FUSED if pair.is_fused else {"relative_attentionBackward"}) | {"head_lossBackward"}
    assert not any("Softmax" in name for name in nodes)


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_masks_and_frozen_weights(pair, device, seed):
    draw, (stock, ours) = random.Random(seed), pair()
    for weights in zip(stock.parameters(), ours.parameters(), strict=True):
        is_trained = draw.random() < 0.6
        for weight in weights:
            weight.requires_grad_(is_trained)
    batch = batch_of(device, draw.randint(1, 3), draw.choice([3, 64, 150]), draw.choice([12, 65]), seed)
    batch["decoder_attention_mask"] = (batch["labels"] % 3 > 0).index_fill(1, torch.tensor([0], device=device), True)
    batch["attention_mask"] = batch["attention_mask"].to(torch.float64 if seed else torch.int64)
    if seed % 2:
        del batch["attention_mask"]
    assert_all_close(loss_and_gradients(ours, batch), loss_and_gradients(stock, batch))


@pytest.mark.parametrize("family", ["T5", "MT5", "UMT5"])
@pytest.mark.parametrize("kind", ["EncoderModel", "Model", "ForSequenceClassification"])
def test_other_heads(device, family, kind):
    (stock, ours), batch = stock_and_accelerated(family, kind, device, classifier_dropout=0.0), batch_of(device)
    labels = batch.pop("labels")
    batch["input_ids"][:, 10] = stock.config.eos_token_id
    batch |= {"decoder_input_ids": labels.clamp(min=0)} if kind == "Model" else {}
    got, wanted = (loss_and_gradients(model, batch, lambda output: weighted(output[0])) for model in (ours, stock))
    assert_all_close(got, wanted)
    assert set(nodes_of(ours(**batch)[0])) >= FUSED


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16), (torch.float32, torch.float16)],
    ids=str,
)
def test_half_precision_is_as_exact_as_the_stock_models(pair, device, dtype, autocast):
    (stock, ours), batch = pair(), batch_of(device)
    for model in (stock, ours):
        for name, module in model.to(dtype).named_modules():
            if dtype == torch.float16 and name.endswith(".wo"):
                module.float()  # as from_pretrained leaves it
    exact = loss_and_gradients(copy.deepcopy(stock).double(), batch)
    got, theirs = (loss_and_gradients(model, batch, autocast=autocast) for model in (ours, stock))
    assert got.pop("loss").item() == pytest.approx(exact["loss"].item(), rel=3e-3)
    for name, gradient in got.items():
        assert gradient.dtype == theirs[name].dtype
        error, their_error = (((x - exact[name]).norm() / exact[name].norm()).item() for x in (gradient, theirs[name]))
        assert error < min(2 * their_error, 0.1), name


def test_a_loss_scale_keeps_small_float16_gradients(device):
    (stock, ours), batch = stock_and_accelerated(device=device), batch_of(device)
    exact = loss_and_gradients(stock, batch)
    got = loss_and_gradients(ours, batch, lambda output: output.loss * 1024, torch.float16)
    assert_all_close({name: x / 1024 for name, x in got.items()}, exact, 0.02)


@pytest.mark.parametrize("family", ["T5", "UMT5"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(pair, device, family, is_reentrant):
    (_, ours), batch, results = pair(family, dropout_rate=0.2), batch_of(device), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(loss_and_gradients(ours, batch))
        ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_all_close(*results, 1e-5)
    assert loss_and_gradients(ours, batch)["loss"] != results[0]["loss"]


@pytest.mark.parametrize("projection", ["gated-gelu", "gelu"])
def test_gradients_with_dropout_are_the_slopes_of_the_loss(pair, device, projection):
    (_, ours), batch = pair(dropout_rate=0.2, feed_forward_proj=projection, num_layers=1), batch_of(device)
    assert_slopes(ours, batch)


@pytest.mark.parametrize(
    "where", ["SelfAttention", "EncDecAttention", "DenseReluDense.dropout", ".0.dropout", "2.dropout"]
)
def test_each_dropout_spreads_the_output_as_the_stock_one_does(pair, device, where):
    stock, ours = pair(num_layers=1)
    for name, module in [*stock.named_modules(), *ours.named_modules()]:
        if name.endswith(where):
            setattr(module, "p" if where.endswith("dropout") else "dropout", 0.3)
    assert_same_spread(ours, stock, device)


# Tracing is slow, so by default each family is compiled in one of the tests below.
@pytest.mark.parametrize("family", ["T5", pytest.param("UMT5", marks=pytest.mark.exhaustive)])
def test_compiled_as_one_graph(pair, device, family):
    stock, ours = pair(family, num_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for lengths in [(21, 9), (30, 5)][: 2 if family == "T5" else 1]:
        batch = batch_of(device, 3, *lengths)
        assert_all_close(loss_and_gradients(compiled, batch), loss_and_gradients(stock, batch))


def test_a_compiled_model_keeps_its_sublayers_whole_and_follows_their_rates():
    (_, ours), batch, graphs = stock_and_accelerated(num_layers=1, dropout_rate=0.2), batch_of(), []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for rate in (0.2, 0.4):
        ours.encoder.block[0].layer[0].dropout.p, results = rate, []
        for model in (compiled, ours):
            torch.manual_seed(1)
            results.append(loss_and_gradients(model, batch))
        assert_all_close(*results)
    assert [graph.code.count("torch.ops.pentode.sublayer(") for graph in graphs] == [5, 5]


@pytest.mark.parametrize("projection", ["gated-gelu", "relu"])
@pytest.mark.parametrize(
    ("dtype", "autocast", "quant"),
    [(torch.float32, torch.bfloat16, None), (torch.float16, None, None), (torch.bfloat16, None, "q8_0")],
    ids=str,
)
def test_the_compiler_is_told_the_true_results_of_each_pass(monkeypatch, projection, dtype, autocast, quant):
    def checked(function, settings, tensors):
        form, wanted = (settings, ()) if isinstance(settings, forms.Form) else settings
        assert forms.parse(forms.text_of(form)) == form
        results = run_pass(function, settings, tensors)
        facts = [None if x is None else (x.shape, x.dtype) for x in results]
        assert operators._blanks(function, form, wanted, tensors) == facts
        assert all(x is None or x.is_contiguous() for x in results)
        seen.add(function)
        return results

    run_pass, seen = nodes.run_pass, set()
    monkeypatch.setattr(nodes, "run_pass", checked)
    _, ours = stock_and_accelerated(num_layers=1, feed_forward_proj=projection)
    ours = with_lora(pentode.accelerate(ours, quant), target_modules=["k", "wo"]) if quant else ours
    loss_and_gradients(ours.to(dtype), batch_of(), autocast=autocast)
    assert len(seen) == 4


def test_compiled_with_dropout_and_checkpointing(device):
    (_, ours), batch = stock_and_accelerated(device=device, num_layers=1, dropout_rate=0.2), batch_of(device)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()  # or the lengths are dynamic, which PyTorch 2.11's Inductor fails on here
    assert_slopes(torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"), batch)


@pytest.mark.parametrize("family", [pytest.param("T5", marks=pytest.mark.exhaustive), "UMT5"])
def test_a_compiled_model_gives_logits_beside_its_loss(device, family):
    def both(output):
        return output.loss + weighted(output.logits) / 100

    (stock, ours), batch = stock_and_accelerated(family, device=device, num_layers=1), batch_of(device)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_all_close(loss_and_gradients(compiled, batch, both), loss_and_gradients(stock, batch, both))
    with torch.no_grad():
        assert_close(torch.compile(ours.eval(), backend="eager")(**batch).logits, stock(**batch).logits, 1e-4)


def test_a_replayed_sublayer_follows_its_tensors(device):
    """They share memory at first, and then lie apart at odd addresses."""
    (stock, ours), batch = stock_and_accelerated(device=device), batch_of(device, 2, 13, 6)
    attention = ours.encoder.block[0].layer[0].SelfAttention
    own, attention.k.weight = attention.k.weight, attention.q.weight
    loss_and_gradients(ours, batch)
    attention.k.weight = own
    for weight in ours.parameters():
        weight.data = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight.data)
    assert_all_close(loss_and_gradients(ours, batch), loss_and_gradients(stock, batch))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_runs_on_any_stream_and_in_a_cuda_graph():
    stock, ours = stock_and_accelerated(device="cuda")
    batch, later, outputs = batch_of("cuda"), batch_of("cuda", seed=1), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        got = loss_and_gradients(ours, batch)
    torch.cuda.synchronize()
    assert_all_close(got, loss_and_gradients(stock, batch))
    batch["decoder_input_ids"] = ours.prepare_decoder_input_ids_from_labels(batch["labels"])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = loss_and_gradients(ours, batch, lambda output: outputs.append(output) or output.loss)
    graph.replay()
    assert_close(outputs[0].logits, stock(**batch).logits, 1e-4)
    batch["input_ids"].copy_(later["input_ids"])
    graph.replay()
    assert_all_close(got, loss_and_gradients(stock, batch))
    assert_close(outputs[0].logits, stock(**batch).logits, 1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_steps_whose_addresses_recur_follow_their_values(autocast):
    """Their passes become CUDA graphs, which must also outlast the memory that they were made on."""
    (_, ours), batches = (
        stock_and_accelerated(device="cuda", dropout_rate=0.1),
        [batch_of("cuda", seed=i) for i in (0, 1)],
    )

    def step(index):
        torch.manual_seed(index % 2)
        return {name: x.cpu() for name, x in loss_and_gradients(ours, batches[index % 2], autocast=autocast).items()}

    wanted = step(0), step(1)
    for index in range(12):
        assert_all_close(step(index), wanted[index % 2], 1e-5)
        if index >= 6:
            ours.zero_grad()
            torch.cuda.empty_cache()


def test_there_is_no_second_derivative():
    _, ours = stock_and_accelerated()
    with pytest.raises(pentode.PentodeError, match="no second derivative"):
        torch.autograd.grad(ours(**batch_of()).loss, ours.shared.weight, create_graph=True)
