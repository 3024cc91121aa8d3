"""A model whose values pass float16's range, as Flan-T5's do, has float32's loss and gradients under float16."""

import copy

import pytest
import torch
from support.rig import assert_close
from support.training import batch_of, keep_unfused, loss_and_gradients, nodes_of, small_model, with_lora

import pentode

LOSS_SCALE = 1024
GAINS = {"wi_0": 10, "wi_1": 4000, "wo": 4, "v": 50, "o": 4000}

autocast_and_half = pytest.mark.parametrize("is_cast", [False, True], ids=["autocast", "half"])
both_paths = pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "by module"])


def overflowing_model(device, *args, **fields):
    """The feed-forward's hidden values and each sublayer's result overflow. Float16 and q8_0 hold its weights."""
    model = small_model(*args, device=device, num_layers=1, **fields)
    for name, weight in model.named_parameters():
        weight.data *= GAINS.get(name.split(".")[-2], 1)
        if ".block." in name and weight.shape[-1] % 32 == 0 and weight.dim() == 2:
            weight.data = pentode.pack(weight.data, "q8_0").dequantize()
    return model


def assert_follows_float32(ours, stock, device, is_cast):
    batch = batch_of(device)
    wanted = loss_and_gradients(stock, batch)
    dtypes = [weight.dtype for weight in ours.parameters()]
    got = loss_and_gradients(ours, batch, lambda output: output.loss * LOSS_SCALE, None if is_cast else torch.float16)
    assert [weight.dtype for weight in ours.parameters()] == dtypes
    assert list(got) == list(wanted)
    for name, exact in wanted.items():
        error = (got[name].float() / LOSS_SCALE - exact).norm() / exact.norm()
        assert error < (1e-3 if name == "loss" else 0.02), name


def test_the_model_overflows_in_each_place():
    model, peaks = overflowing_model("cpu"), []
    for name, layer in model.named_modules():
        if name.endswith((".o", ".wo")):
            layer.register_forward_hook(lambda layer, inputs, output: peaks.append(output.abs().max()))
        if name.endswith(".wo"):
            layer.register_forward_pre_hook(lambda layer, inputs: peaks.append(inputs[0].abs().max()))
    model(**batch_of())
    assert min(peaks) > torch.finfo(torch.float16).max


@autocast_and_half
@both_paths
@pytest.mark.parametrize("family", ["T5", "UMT5"])
def test_loss_and_gradients(device, family, is_fused, is_cast):
    stock = overflowing_model(device, family)
    ours = pentode.accelerate(copy.deepcopy(stock)).to(torch.float16 if is_cast else torch.float32)
    assert_follows_float32(ours if is_fused else keep_unfused(ours), stock, device, is_cast)
    with torch.autocast(device, torch.float16, enabled=not is_cast):
        assert ("AttentionSublayerBackward" in nodes_of(ours(**batch_of(device)).loss)) == is_fused


@autocast_and_half
@both_paths
@pytest.mark.parametrize("quant", [None, "q8_0"])
def test_adapters_with_checkpointing(device, quant, is_fused, is_cast):
    stock = with_lora(overflowing_model(device), target_modules="all-linear")
    ours = pentode.accelerate(copy.deepcopy(stock), quant).to(torch.float16 if is_cast else torch.float32)
    ours.gradient_checkpointing_enable()
    assert_follows_float32(ours if is_fused else keep_unfused(ours), stock, device, is_cast)


@pytest.mark.parametrize("is_cast", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["autocast", "half"])
def test_compiled_with_adapters_and_checkpointing(device, is_cast):
    stock = with_lora(overflowing_model(device), target_modules=["k", "v"])
    ours = pentode.accelerate(copy.deepcopy(stock), None if is_cast else "q8_0").to(
        torch.float16 if is_cast else torch.float32
    )
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours.disable_input_require_grads()
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_follows_float32(compiled, stock, device, is_cast)


@autocast_and_half
def test_what_stays_with_transformers(device, is_cast):
    """The attention, since it keeps a cache, and an activation that has no kernel."""
    stock, batch = overflowing_model(device, feed_forward_proj="gated-mish").eval(), batch_of(device)
    ours = pentode.accelerate(copy.deepcopy(stock)).to(torch.float16 if is_cast else torch.float32)
    with torch.no_grad(), torch.autocast(device, torch.float16, enabled=not is_cast):
        got = ours(**batch, use_cache=True).logits
    assert_close(got.float(), stock(**batch).logits, 0.01)


def test_a_grad_scaler_takes_float32s_steps(device):
    stock, batch, changes = overflowing_model(device), batch_of(device), []
    for model in (pentode.accelerate(copy.deepcopy(stock)), stock):
        before, is_ours = model.shared.weight.detach().clone(), model is not stock
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(device, init_scale=LOSS_SCALE, enabled=is_ours)
        for _ in range(3):
            loss_and_gradients(model, batch, lambda x, by=scaler: by.scale(x.loss), torch.float16 if is_ours else None)
            scaler.step(optimizer)
            scaler.update()
        changes.append(model.shared.weight.detach() - before)
    assert_close(*changes, 0.02)
