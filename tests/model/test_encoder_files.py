"""Text encoders as image and video models ship them."""

import json
import re

import gguf
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import TINY, add_word_tokenizer, copy_of_tiny, random_t5
from support.rig import assert_close
from torch import Tensor

import pentode

SOURCE = [7, 50, 31, *range(2, 40), 1]
WAN = {
    r"^shared": "token_embedding",
    r"^encoder.final_layer_norm": "norm",
    r"^encoder.block": "blocks",
    r"layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    r"layer.0.SelfAttention": "attn",
    r"layer.0.layer_norm": "norm1",
    r"layer.1.layer_norm": "norm2",
    r"layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    r"layer.1.DenseReluDense.wi_1": "ffn.fc1",
    r"layer.1.DenseReluDense.wo": "ffn.fc2",
}


def encoder_of(model):
    held = model.state_dict().items()
    return {name: x for name, x in held if name.startswith(("shared", "encoder")) and "embed_tokens" not in name}


def check(path, model):
    wanted = model.encoder(torch.tensor([SOURCE])).last_hidden_state
    assert_close(pentode.load(path, device="cpu").encode([SOURCE]), wanted, 2e-5)


@pytest.mark.parametrize(("prefix", "projection"), [("", "relu"), ("text_encoders.t5xxl.transformer.", "gated-gelu")])
def test_sizes_come_from_the_shapes(tmp_path, prefix, projection):
    model = random_t5(tmp_path, feed_forward_proj=projection, num_heads=3, relative_attention_num_buckets=16)
    others = {"text_encoders.t5xxl.logit_scale": torch.ones(1), "vae.decoder.weight": torch.ones(2)} if prefix else {}
    save_file({prefix + name: x for name, x in encoder_of(model).items()} | others, path := tmp_path / "t5.safetensors")
    check(path, model)


@pytest.mark.parametrize(("filename", "save"), [("umt5.safetensors", save_file), ("umt5.pth", torch.save)])
def test_wans_names(tmp_path, filename, save):
    tensors = encoder_of(model := random_t5(tmp_path, family="UMT5"))
    for theirs, wans in WAN.items():
        tensors = {re.sub(theirs, wans, name): x for name, x in tensors.items()}
    save(tensors, tmp_path / filename)
    check(tmp_path / filename, model)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
def test_float8(tmp_path, device, dtype, scale_name):
    model, tensors = random_t5(tmp_path), {"scaled_fp8": torch.zeros(2, dtype=dtype)} if scale_name else {}
    for name, weight in encoder_of(model).items():
        scale = weight.abs().max() / 400 if scale_name else 1
        tensors[name] = (weight / scale).to(dtype)
        weight.copy_(tensors[name].float() * scale)
        if scale_name:
            tensors |= {name[:-6] + scale_name: scale, name[:-6] + "scale_input": torch.tensor(3.0)}
    save_file(tensors, path := tmp_path / "t5.safetensors")
    loaded = pentode.load(path, device=device, dtype="float32")
    assert loaded._network.weights.encoder.embedding.table.format.code_dtype == dtype
    assert_close(loaded.encode([SOURCE]).cpu(), model.encoder(torch.tensor([SOURCE])).last_hidden_state, 2e-5)
    loaded.save(saved := tmp_path / "t5.gguf")
    check(saved, model)


def test_a_wider_layer_among_float8_may_have_a_scale_of_1(tmp_path):
    model, tensors = random_t5(tmp_path), {}
    for name, weight in encoder_of(model).items():
        dtype, scale = (torch.float8_e4m3fn, 0.5) if "SelfAttention" in name else (torch.float16, 1.0)
        tensors |= {name: (weight / scale).to(dtype), name[:-6] + "scale_weight": torch.tensor(scale)}
        weight.copy_(tensors[name].float() * scale)
    save_file(tensors, path := tmp_path / "t5.safetensors")
    check(path, model)


def write_bare_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for name, weight in tensors.items():
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("prefix", ["", "text_encoders.t5xxl.transformer."])
def test_a_gguf_with_no_metadata(tmp_path, prefix):
    model = random_t5(tmp_path, feed_forward_proj="gated-gelu")
    write_bare_gguf(tmp_path / "t5.gguf", {prefix + name: weight for name, weight in encoder_of(model).items()})
    check(tmp_path / "t5.gguf", model)


def test_a_folder_whose_weights_are_a_gguf_means_all_of_its_files(tmp_path):
    model = random_t5(tmp_path, feed_forward_proj="gated-silu", eos_token_id=2)
    (tmp_path / "generation_config.json").write_text('{"num_beams": 2, "min_new_tokens": 3, "max_new_tokens": 3}')
    write_bare_gguf(tmp_path / "model.gguf", model.state_dict())
    (add_word_tokenizer(tmp_path, 70) / "model.safetensors").unlink()
    check(tmp_path, model)
    wanted = model.generate(torch.tensor([[5, 6, 2]]), num_beams=2, min_new_tokens=3, max_new_tokens=3)
    assert pentode.load(tmp_path, device="cpu").generate("w5 w6")[0].ids == wanted[0, 1:].tolist()


def test_a_later_call_in_the_same_buffers_leaves_no_trace(tmp_path, device):
    model = random_t5(tmp_path)
    loaded, ids = pentode.load(tmp_path, device=device, dtype="float32"), torch.tensor([SOURCE, SOURCE[::-1]])
    calls = [(ids, ids > 9), (ids.flip(0), ids < 30), (ids[:, 1:], ids[:, 1:] > 0), (ids, ids > 9)]
    for (ids, mask), got in [(call, loaded.encode(*call)) for call in calls]:
        assert_close(got.cpu(), model.encoder(ids, mask).last_hidden_state, 2e-5)


QUERY = "encoder.block.0.layer.0.SelfAttention.q"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda held: held | {f"{QUERY}.scale_weight": 2 * torch.ones(1)}, f"Unexpected: {QUERY}.scale_weight"),
        (lambda held: held | {f"{QUERY}.weight": torch.ones(32, 64).char()}, "weight is int8"),
        (
            lambda held: (
                held
                | {f"{QUERY}.weight": torch.ones(32, 64).to(torch.float8_e5m2), f"{QUERY}.weight_scale": torch.ones(32)}
            ),
            f"Unexpected: {QUERY}.weight_scale",
        ),
        (lambda held: held | {f"b.{name}": x.clone() for name, x in held.items()}, "under each of"),
        (lambda held: held | {"decoder.final_layer_norm.weight": torch.ones(64)}, "needs its config.json"),
        (lambda held: {name: x for name, x in held.items() if name != "shared.weight"}, "lacks the matrix shared"),
        (lambda held: {"weight": torch.ones(1)}, "no T5 encoder"),
    ],
)
def test_refusals(tmp_path, change, words):
    save_file(change(encoder_of(random_t5(tmp_path))), path := tmp_path / "t5.safetensors")
    with pytest.raises(ValueError, match=words):
        pentode.load(path, device="cpu")


def test_a_config_beside_it_is_used(tmp_path):
    model = random_t5(tmp_path, feed_forward_proj="gated-silu", relative_attention_max_distance=20)
    tensors = {name: x.to(torch.float8_e4m3fn) for name, x in encoder_of(model).items()}
    model.load_state_dict(tensors, strict=False)
    for filename in ("model.fp8.safetensors", "model.safetensors"):
        save_file(tensors, tmp_path / filename)
    for path in (tmp_path / "model.fp8.safetensors", tmp_path):
        check(path, model)


@pytest.mark.parametrize("scale", [{}, {f"{QUERY}.scale_weight": torch.tensor(torch.nan)}])
def test_a_lost_scale_is_not_taken_for_1(tmp_path, scale):
    key = QUERY[:-1] + "k"
    tensors = {f"{name}.weight": torch.ones(32, 64).to(torch.float8_e5m2) for name in (QUERY, key)}
    tensors |= {f"{key}.scale_weight": torch.ones(1)} | scale
    save_file(encoder_of(random_t5(tmp_path)) | tensors, path := tmp_path / "t5.safetensors")
    with pytest.raises(ValueError, match=f"the scale of {QUERY}"):
        pentode.load(path, device="cpu")


@pytest.mark.parametrize("hollow", [Tensor.to_sparse, lambda x: x.to("meta"), lambda x: x[:1].expand(10**6, -1)])
def test_a_pickle_must_hold_its_values(tmp_path, hollow):
    tensors = encoder_of(random_t5(tmp_path))
    torch.save(tensors | {"shared.weight": hollow(tensors["shared.weight"])}, tmp_path / "t5.pth")
    with pytest.raises(ValueError, match="every value of shared"):
        pentode.load(tmp_path / "t5.pth", device="cpu")


def test_a_diffusers_pipeline(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--pentode-tests--pipeline", "0" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    copy_of_tiny(tmp_path).rename(folder / "text_encoder_2")
    (folder / "tokenizer_2").mkdir()
    add_word_tokenizer(folder / "tokenizer_2")
    index = {"_class_name": "FluxPipeline", "text_encoder": ["transformers", "CLIPTextModel"], "other": [None, None]}
    (folder / "model_index.json").write_text(json.dumps(index | {"text_encoder_2": ["transformers", "T5EncoderModel"]}))
    wanted = pentode.load(TINY, device="cpu").encode([[5, 6, 2]])
    for name in (folder, "pentode-tests/pipeline"):
        assert torch.equal(pentode.load(name, device="cpu").encode("w5 w6"), wanted)
    (folder / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="has 0 T5 encoders"):
        pentode.load(folder, device="cpu")
