"""A random T5-XXL encoder from GGUF and float8 files on a GPU, beside transformers in bfloat16."""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from workloads import print_table, random_blocks, repeated, time_in_turns

import pentode
from pentode.formats import GGML_FORMATS, Q8_0
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.gguf_writer import Pending
from pentode.runtime.files.stored import floats
from pentode.runtime.models.config import parse_config
from pentode.runtime.models.families.t5 import T5
from pentode.runtime.models.gguf import write_model
from pentode.runtime.models.names import EMBEDDING
from pentode.runtime.opening import open_checkpoint

RIVAL = "transformers bf16"
XXL = {"d_model": 4096, "d_kv": 64, "num_heads": 64, "d_ff": 10240, "feed_forward_proj": "gated-gelu"}


def format_in(mix, name, layers):
    """As llama-quantize mixes them: "_m" gives six bits to the embedding, and to some layers' values and outputs."""
    if not mix.endswith("_m"):
        return GGML_FORMATS[mix]
    if name != EMBEDDING:
        layer, eighth = int(name.split(".")[2]), layers // 8
        is_favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
        if not (is_favoured and name.endswith((".v.weight", ".wo.weight"))):
            return GGML_FORMATS[mix.removesuffix("_m")]
    return GGML_FORMATS["q6_k"]


def random_matrix(stored_as, name, rows, columns):
    size = 1 if name == EMBEDDING else (columns * (XXL["d_kv"] if name.endswith(".q.weight") else 1)) ** -0.5
    with torch.device("cuda"):
        if stored_as in (Q8_0, None):
            matrix = torch.randn(rows, columns) * size
            return pentode.ops.ggml_quantize(matrix, "q8_0") if stored_as else matrix
        return random_blocks(stored_as, rows, columns, size)


def shapes_of(config):
    with torch.device("meta"):
        return {name: x.shape for name, x in transformers.T5EncoderModel(config).named_parameters()}


def write_random(path, config, mix):
    tensors = {}
    for name, shape in shapes_of(config).items():
        if T5.names.is_table(name):
            tensors[name] = Pending(
                shape, torch.float32, partial(torch.ones if len(shape) == 1 else torch.randn, shape)
            )
        else:
            stored_as = format_in(mix, name, config.num_layers)
            tensors[name] = Pending(shape, stored_as, partial(random_matrix, stored_as, name, *shape))
    write_model(path, parse_config(config.to_dict() | {"id2label": None}, {}, "XXL"), tensors, Assets())


def write_float8(path, config):
    """As ComfyUI's scaled files are, beside a config.json."""
    config.save_pretrained(path.parent)
    tensors = {}
    for name, shape in shapes_of(config).items():
        if T5.names.is_table(name) or name == EMBEDDING:
            tensors[name] = (torch.ones if len(shape) == 1 else torch.randn)(shape, device="cuda").bfloat16().cpu()
        else:
            matrix = random_matrix(None, name, *shape)
            scale = tensors[name.removesuffix("weight") + "scale_weight"] = matrix.abs().max().cpu() / 448
            tensors[name] = (matrix / scale).to(torch.float8_e4m3fn).cpu()
    save_file(tensors, path)


def rival_of(path, config):
    with torch.device("meta"):
        model = transformers.T5EncoderModel(config).bfloat16()
    weights = model.to_empty(device="cuda").requires_grad_(False).state_dict()
    for name, stored in open_checkpoint(path)[0].tensors.items():
        weights[name].copy_(floats(stored if torch.is_tensor(stored) else replace(stored, data=stored.data.cuda())))
    weights["encoder.embed_tokens.weight"].copy_(weights[EMBEDDING])
    return model.eval()


def measure(path, config, batches, rounds):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_reserved(), time.perf_counter()
    model = pentode.load(path)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    model.encode(torch.randint(32000, (1, 512)))
    size, peak = path.stat().st_size / 2**30, (torch.cuda.max_memory_reserved() - before) / 2**30
    print(f"\n{path.name}: {size:.2f} GiB, loaded in {seconds:.1f} s. With 512 tokens, {peak:.2f} GiB reserved at most")

    rival = rival_of(path, config)
    for batch in batches:
        ids = torch.randint(32000, (batch, 512), device="cuda")
        functions = {RIVAL: lambda ids: rival(ids)[0], "pentode": model.encode}
        cosines = torch.cosine_similarity(*(function(ids).float() for function in functions.values()), dim=-1)
        runners = {name: repeated(function, [ids], 1, "cuda") for name, function in functions.items()}
        print_table(f"batch {batch}; least cosine {cosines.min():.4f}", time_in_turns(runners, rounds), RIVAL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", nargs="+", default=["q8_0", "q5_k_m", "float8"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    config = transformers.T5Config(num_layers=arguments.layers, **XXL)
    for mix in arguments.mixes:
        with tempfile.TemporaryDirectory() as folder:
            if mix == "float8":
                write_float8(path := Path(folder, "float8.safetensors"), config)
            else:
                write_random(path := Path(folder, f"{mix}.gguf"), config, mix)
            measure(path, config, arguments.batches, arguments.rounds)


if __name__ == "__main__":
    main()
