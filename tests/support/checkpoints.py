"""Checkpoints for tests: the golden ones, and random ones made by transformers."""

import json
import shutil
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

from pentode.formats import Q8_0

GOLDEN = Path(__file__).parents[1] / "data" / "golden-t5"
TINY = GOLDEN / "own-special-ids"
FAMILIES = "Bart", "MBart", "Marian", "M2M100", "Pegasus"  # as transformers' classes start


def rounded_to_q8_0(t5):
    """In place, so that a comparison does not count the weights' own rounding."""
    for name, weight in t5.named_parameters():
        if weight.ndim == 2 and "bias" not in name:
            weight.data = Q8_0.decode(Q8_0.encode(weight.data))
    return t5


def random_t5(folder, seed=0, family="T5", **fields):
    """Save a small model whose every weight matters, and return it as transformers runs it."""
    import transformers

    sizes = {"vocab_size": 70, "d_model": 64, "d_kv": 16, "num_heads": 2, "d_ff": 96, "num_layers": 2}
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(
        **sizes | fields, decoder_start_token_id=0, attn_implementation="eager"
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "layer_norm" in name:
            weight.uniform_(0.5, 1.5)
        elif "relative_attention_bias" in name or name.endswith((".o.weight", ".wo.weight")):
            weight *= 4
    if (config.pad_token_id or 0) < 0:
        model.generation_config.pad_token_id = None  # or transformers 5.17 refuses to save it
    model.save_pretrained(folder)
    return model


def random_model(folder, family, seed=0, head="ForConditionalGeneration", **fields):
    """The same for one of FAMILIES, with random biases and norms. Its special ids are where the real ones' are."""
    import transformers

    sizes = {"vocab_size": 70, "d_model": 64, "max_position_embeddings": 96, "init_std": 0.15}
    sizes |= {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 96}
    sizes |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 128}
    last = fields.get("vocab_size", sizes["vocab_size"]) - 1
    usual = {
        "MBart": {"scale_embedding": True, "decoder_start_token_id": 2},
        "Marian": {"scale_embedding": True, "activation_function": "swish", "pad_token_id": last},
        "Pegasus": {"scale_embedding": True, "activation_function": "relu"},
    }.get(family, {})
    usual |= {"decoder_start_token_id": last} if family == "Marian" else {}
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**sizes | usual | fields, attn_implementation="eager")
    kind = "MarianMTModel" if (family, head) == ("Marian", "ForConditionalGeneration") else family + head
    model = getattr(transformers, kind)(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        if name.endswith("bias"):
            weight.normal_(0, 0.2)
        elif "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif name.endswith(("out_proj.weight", "fc2.weight")):
            weight *= 2  # or a tied head would only repeat its input
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def logits_of(reference, source, target, **more):
    """As `Model.logits` gives them."""
    inputs = [reference.config.decoder_start_token_id, *target[:-1]]
    return reference(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([inputs]), **more).logits[0]


def ending_t5(folder):
    """Its end token is likely enough for sequences to end at many lengths."""
    model = random_t5(folder, seed=3, feed_forward_proj="gated-gelu")
    model.shared.weight[1] = model.shared.weight[2:].topk(9, 0).values.mean(0) * torch.randn(64).sign()
    model.shared.weight[:] *= 0.5
    model.decoder.final_layer_norm.weight[:] = 3 * torch.randn(64)
    model.save_pretrained(folder)
    return model


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def save_encoder(folder, encoder):
    """In place of the folder's whole model."""
    save_file({f"encoder.{name}": x.clone() for name, x in encoder.state_dict().items()}, folder / "model.safetensors")


def copy_of_tiny(tmp_path, config=None, edit=None):
    """The tiny golden checkpoint, with other config fields and after `edit(tensors)`."""
    folder = shutil.copytree(TINY, tmp_path / "model")
    if config:
        (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | config))
    if edit:
        tensors = load_file(TINY / "model.safetensors")
        edit(tensors)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def add_word_tokenizer(folder, vocabulary=96):
    """Token i is the word w<i>; ids 0 to 2 are special, and 2 ends a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    special = ["<unk>", "<pad>", "</s>"]
    pieces = special + [f"\N{LOWER ONE EIGHTH BLOCK}w{i}" for i in range(3, vocabulary - 4)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.add_special_tokens(special)
    tokenizer.enable_truncation(8)  # as trainers leave it
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
