"""Small transformers models to train, batches for them, and a comparison of two models' gradients."""

import copy

import gguf
import pytest
import torch
from torch.nn import Embedding, Linear

import pentode
from pentode.runtime.models.families.t5 import T5
from pentode.runtime.models.families.t5.gguf_names import gguf_name
from pentode.runtime.models.names import EMBEDDING
from support.checkpoints import tensors_of
from support.rig import assert_close

VOCABULARY = 70


def small_model(family="T5", kind="ForConditionalGeneration", device="cpu", is_tied=True, **fields):
    """In training mode, with no dropout unless it is asked for. Every weight matters."""
    import transformers

    sizes = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 16, "num_heads": 2, "d_ff": 96, "num_layers": 2}
    usual = {"dropout_rate": 0.0, "feed_forward_proj": "gated-gelu", "attn_implementation": "eager"}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | usual | fields, decoder_start_token_id=0)
    model = getattr(transformers, family + kind)(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "layer_norm" in name:
                weight.uniform_(0.5, 1.5)
            elif "relative_attention_bias" in name:
                weight.normal_()
            elif name == "shared.weight":
                weight *= 0.3
    if not is_tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(model.lm_head.weight.shape) * 0.3)
    return model.to(device).train()


def stock_and_accelerated(*args, **fields):
    stock = small_model(*args, **fields)
    return stock, pentode.accelerate(copy.deepcopy(stock))


def keep_unfused(model):
    """A hook on its norm keeps a sublayer from being fused."""
    for name, module in model.named_modules():
        if name.endswith(".layer_norm"):
            module.register_forward_pre_hook(lambda *_: None)
    return model


def with_lora(model, **settings):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=32, lora_alpha=2, init_lora_weights=False, **settings)
    )


def batch_of(device="cpu", size=3, source=21, target=12, seed=0):
    """Padded on either side, with some labels left out."""
    random = torch.Generator().manual_seed(seed)
    ids, labels = (torch.randint(2, VOCABULARY, (size, length), generator=random) for length in (source, target))
    mask = torch.ones_like(ids)
    mask[0, source - source // 3 :], mask[-1, : source // 4], labels[0, target - target // 3 :] = 0, 0, -100
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


def loss_and_gradients(model, batch, loss_of=lambda output: output.loss, autocast=None):
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=autocast is not None):
        loss = loss_of(model(**batch))
    loss.backward()
    named = ((name.removeprefix("_orig_mod."), weight) for name, weight in model.named_parameters())
    return {"loss": loss.detach()} | {name: weight.grad for name, weight in named if weight.grad is not None}


def assert_all_close(got, wanted, tolerance=1e-4):
    assert list(got) == list(wanted)
    for name, value in wanted.items():
        try:
            assert_close(got[name], value, tolerance)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def assert_slopes(model, batch):
    """With the dropout held still, the loss falls along each gradient as fast as that says."""

    def loss_after(weight, step):
        weight.data += step
        torch.manual_seed(1)
        return model(**batch).loss.item()

    torch.manual_seed(1)
    loss_and_gradients(model, batch)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            slope = weight.grad.norm().item()
            length = min(2e-3 / slope, 0.05)
            ahead, behind, _ = (loss_after(weight, weight.grad * (sign * length / slope)) for sign in (1, -2, 1))
            assert (ahead - behind) / (2 * length) == pytest.approx(slope, rel=0.02), name


@torch.no_grad()
def assert_same_spread(ours, stock, device):
    """Dropout scatters the logits of 300 copies of one input as far, about the same centre."""
    batch = {name: x.repeat(300, 1) for name, x in batch_of(device, 1, 12, 6).items()}
    got, wanted = ours(**batch).logits, stock(**batch).logits
    spread = wanted.std(0).mean().item()
    assert got.std(0).mean().item() == pytest.approx(spread, rel=0.08)
    assert (got.mean(0) - wanted.mean(0)).square().mean().sqrt() < 0.15 * spread


def matrices_in(path, model):
    """The file's values for each layer's matrix, by the layer."""
    held, values = tensors_of(path), {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear | Embedding) and not T5.names.is_table(name := f"{name}.weight"):
            tensor = held[gguf_name(EMBEDDING if layer.weight is model.shared.weight else name)]
            values[layer] = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return values


def nodes_of(tensor):
    """The names of the nodes of its autograd graph."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]
