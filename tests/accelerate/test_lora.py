"""PEFT's adapters over an accelerated model, whose frozen layers may be packed."""

import copy
import io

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
    small_model,
    with_lora,
)

import pentode


def packed_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, pentode.PackedTensor)]


def rounded_model(format, device="cpu"):
    """Packing its blocks' matrices loses nothing."""
    model = small_model(device=device)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = pentode.pack(layer.weight.data, format).dequantize()
    return model


ORDERS = {
    "before": lambda model, quant, **settings: with_lora(pentode.accelerate(model, quant), **settings),
    "after": lambda model, quant, **settings: pentode.accelerate(with_lora(model, **settings), quant),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": "all-linear", "use_dora": True},
        {"modules_to_save": ["lm_head", "DenseReluDense"]},
    ],
)
def test_adapters_train_and_merge(device, order, settings):
    stock, batch = with_lora(small_model(device=device), **settings), batch_of(device)
    ours = ORDERS[order](small_model(device=device), None, **settings)
    assert_all_close(loss_and_gradients(ours, batch), loss_and_gradients(stock, batch))
    is_plain = "use_dora" not in settings
    assert ("relative_attentionBackward" not in nodes_of(ours(**batch).loss)) == is_plain  # being inside one node
    assert_close(ours.merge_and_unload()(**batch).logits, stock(**batch).logits, 1e-4)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("format", ["q4_0", "q8_0"])
def test_adapters_train_over_packed_layers(device, order, format, tmp_path):
    import peft

    stock, batch = with_lora(rounded_model(format, device)), batch_of(device)
    ours = ORDERS[order](small_model(device=device), format)
    assert len(packed_names(ours)) == 2 * 7 + 2 * 11
    describe = lambda model: [(name, x.shape, x.dtype) for name, x in model.state_dict().items()]  # noqa: E731
    assert (describe(ours), ours.dtype, ours.num_parameters()) == (describe(stock), stock.dtype, stock.num_parameters())
    wanted = loss_and_gradients(stock, batch)
    assert_all_close(loss_and_gradients(ours, batch), wanted)
    assert_all_close(loss_and_gradients(keep_unfused(copy.deepcopy(ours)), batch), wanted)
    ours.gradient_checkpointing_enable()
    assert_all_close(loss_and_gradients(ours, batch, autocast=torch.bfloat16), wanted, 0.2)
    assert ours.eval().generate(input_ids=batch["input_ids"], min_new_tokens=3, max_new_tokens=3).shape == (3, 4)
    ours.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(pentode.accelerate(small_model(device=device), format), tmp_path)
    assert_close(loaded(**batch).logits, ours(**batch).logits, 1e-6)


def test_adapters_with_dropout(device):
    stock = with_lora(small_model(device=device, num_layers=1), lora_dropout=0.3, target_modules="all-linear")
    ours = pentode.accelerate(copy.deepcopy(stock))
    assert_slopes(ours, batch_of(device))
    assert_same_spread(ours, stock, device)


def test_adapters_that_are_disabled_merged_or_several(device):
    models, batch = [with_lora(small_model(device=device)) for _ in range(2)], batch_of(device)
    pentode.accelerate(models[1])
    losses = [[] for _ in models]
    for model, own in zip(models, losses, strict=True):
        model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
        model.load_state_dict(models[0].state_dict())
        with model.disable_adapter():
            own.append(model(**batch).loss)
        for names in (["default", "other"], ["other"]):
            model.base_model.set_adapter(names)
            own.append(model(**batch).loss)
        copied = copy.deepcopy(model)
        copied.merge_adapter()
        own.append(copied(**batch).loss)
    assert_close(torch.stack(losses[1]), torch.stack(losses[0]), 1e-5)
    assert len({round(loss.item(), 3) for loss in losses[1]}) == 3


def test_only_frozen_layers_are_packed_and_others_still_train():
    model = small_model()
    model.encoder.block.requires_grad_(False)
    pentode.accelerate(model, "Q4_0")(**batch_of()).loss.backward()
    assert {name.split(".")[0] for name in packed_names(model)} == {"encoder"}
    assert all(weight.grad.any() for weight in [*model.decoder.parameters(), model.shared.weight])
    with pytest.raises(pentode.PentodeError, match="cannot be trained"):
        model.requires_grad_(True)(**batch_of())
    with pytest.raises(pentode.PentodeError, match="already packed, as q4_0"):
        pentode.accelerate(model, "q8_0")


@pytest.mark.parametrize("wrapper", ["lora", "prompt", "module"])
def test_ddp_is_told_to_leave_packed_weights_alone(wrapper):
    import peft

    prompt = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    model = pentode.accelerate(torch.nn.Sequential(small_model()) if wrapper == "module" else small_model(), "q8_0")
    model = (
        with_lora(model) if wrapper == "lora" else peft.get_peft_model(model, prompt) if wrapper == "prompt" else model
    )
    assert set(model._ddp_params_and_buffers_to_ignore) >= set(packed_names(model)) != set()


def test_a_packed_model_saves_and_loads_as_a_float_one(tmp_path, device):
    ours, rounded = pentode.accelerate(small_model(device=device), "q4_0"), rounded_model("q4_0")
    ours.save_pretrained(tmp_path)
    saved, stock = type(rounded).from_pretrained(tmp_path), small_model()
    stock.load_state_dict(ours.state_dict())
    for model in (saved, stock):
        assert_all_close(model.state_dict(), rounded.state_dict(), 0)

    torch.save(ours.state_dict(), file := io.BytesIO())
    for state in (saved.state_dict(), torch.load(io.BytesIO(file.getvalue()))):
        other = pentode.accelerate(small_model(device=device, initializer_factor=0.5), "q4_0")
        other.load_state_dict(state)
        assert torch.equal(copy.deepcopy(other)(**batch_of(device)).loss, ours(**batch_of(device)).loss)
    with pytest.raises(RuntimeError, match=r"weight is \[96, 64\], not \[32, 64\]"):
        ours.load_state_dict(small_model(d_ff=32).state_dict())


# test_float16.py also compiles a packed model for training.
@pytest.mark.parametrize("modes", [[False], pytest.param([True, False], marks=pytest.mark.exhaustive)], ids=str)
def test_a_packed_model_can_be_cast_and_compiled(device, modes):
    ours, batch = with_lora(pentode.accelerate(small_model(num_layers=1), "q8_0")).to(device), batch_of(device)
    for is_training in modes:
        wanted = loss_and_gradients(ours.train(is_training), batch)
        assert_all_close(loss_and_gradients(torch.compile(ours, backend="aot_eager"), batch), wanted)
    assert ours.bfloat16()(**batch).loss.item() == pytest.approx(wanted["loss"].item(), rel=0.01)
    assert ours.dtype == torch.bfloat16
