"""The sizes of well-known checkpoints of the families beside T5, random models in them, and a check of answers."""

from itertools import chain
from statistics import mean

import torch
import transformers
from workloads import shortfall


def _sizes(width, layers, vocabulary):
    of_stack = {"layers": layers, "ffn_dim": 4 * width, "attention_heads": width // 64}
    both = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in of_stack.items()}
    return both | {"d_model": width, "vocab_size": vocabulary, "init_std": width**-0.5}


_MARIAN_IDS = {"eos_token_id": 0, "pad_token_id": 58100, "decoder_start_token_id": 58100}
CONFIGS = {
    "bart-large-cnn": transformers.BartConfig(**_sizes(1024, 12, 50264), normalize_before=False),
    "opus-mt": transformers.MarianConfig(
        **_sizes(512, 6, 58101), **_MARIAN_IDS, activation_function="swish", scale_embedding=True
    ),
    "nllb-600m": transformers.M2M100Config(**_sizes(1024, 12, 256206)),
}


def random_model(name, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForSeq2SeqLM.from_config(CONFIGS[name]).eval().requires_grad_(False)
    for tensor_name, tensor in model.named_parameters():
        if tensor_name.endswith(".bias"):  # they start at zero, which would hide a side that left them out
            tensor.normal_(std=0.05)
        elif tensor_name.endswith("q_proj.weight"):  # with even attention, every source would get the same answer
            tensor *= 3
    return model


@torch.no_grad()
def beam_shortfall(reference, sources, answers):
    """The mean `shortfall` of a token, since a beam need not take the likeliest one every time."""
    ids, ends = [list(map(int, answer)) for answer in answers], [reference.config.eos_token_id]
    inputs, labels = (torch.tensor(x, device=reference.device) for x in (sources, ids))
    logits = reference(inputs, labels=labels).logits.flatten(0, 1)
    return mean(shortfall(row[None], [[token]], ends) for row, token in zip(logits, chain(*ids), strict=True))
