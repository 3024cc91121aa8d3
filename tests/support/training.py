"""Small transformers models to train, batches for them, and a comparison of two models' gradients."""

import copy

import torch

import pentode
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


def batch_of(device="cpu", size=3, source=21, target=9, seed=0):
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


def nodes_of(tensor):
    """The names of the nodes of its autograd graph."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node.name() for node in seen]
