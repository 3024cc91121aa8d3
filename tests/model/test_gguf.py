"""Files are written by the gguf package, under the names that it gives."""

import random
import re
import struct
import subprocess
import sys
from itertools import cycle

import gguf
import numpy as np
import pytest
import torch
import transformers
from support.checkpoints import random_t5
from support.formats import random_blocks
from support.rig import assert_close

import pentode
from pentode.formats import GGML_FORMATS
from pentode.runtime.files.gguf import TENSOR_TYPES
from pentode.runtime.files.tokenizer import open_tokenizer

SOURCE, TARGET = [7, 50, 31, 1], [9, 10, 1]
GATED = {"feed_forward_proj": "gated-gelu"}
PIECES = ["<pad>", "</s>", "<unk>", *(f"\N{LOWER ONE EIGHTH BLOCK}w{i}" for i in range(3, 60))]


def write(path, model, kind_of=lambda name: "F32", architecture="t5", head=False, extra=None):
    """The model's weights become what the file holds."""
    writer, config = gguf.GGUFWriter(path, architecture), model.config
    writer.add_block_count(config.num_layers)
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("t5")
    writer.add_decoder_block_count(config.num_decoder_layers)
    rest = [("<hl>", 4) if i == 160 else (f"[PAD{i}]", 5) for i in range(len(PIECES), config.vocab_size)]
    writer.add_token_list(PIECES + [text for text, _ in rest])
    writer.add_token_scores([-1.0] * config.vocab_size)
    writer.add_token_types([3, 3, 2] + [1] * (len(PIECES) - 3) + [kind for _, kind in rest])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, 4)
    for name, weight in model.state_dict().items():
        is_wanted = head if name == "lm_head.weight" else "embed_tokens" not in name
        if is_wanted and not (architecture == "t5encoder" and name.startswith("decoder")):
            name = names.get_name(name, [".weight"])
            kind = gguf.GGMLQuantizationType["F32" if weight.dim() == 1 or "rel_b" in name else kind_of(name)]
            if kind.name.endswith("_K"):  # which the package can read but not make
                data = random_blocks(GGML_FORMATS[kind.name.lower()], *weight.shape, float(weight.std())).numpy()
            else:
                data = gguf.quantize(weight.numpy().copy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
            writer.add_tensor(name, data, raw_dtype=kind)
    for name, (data, kind) in (extra or {}).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits_of(model):
    return model(torch.tensor([SOURCE]), labels=torch.tensor([TARGET])).logits[0]


def untied(folder):
    model = random_t5(folder, tie_word_embeddings=False, **GATED)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(model.lm_head.weight.shape), requires_grad=False)
    return model


def test_the_types_are_ggmls():
    assert {number: gguf.GGMLQuantizationType(number).name.lower() for number in TENSOR_TYPES} == TENSOR_TYPES


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("form", ["tied", "tied, with a copy", "untied"])
def test_answers_are_those_of_the_same_weights(tmp_path, device, kind, form):
    model = untied(tmp_path) if form == "untied" else random_t5(tmp_path, num_decoder_layers=3, layer_norm_epsilon=0.1)
    path = write(tmp_path / "model.gguf", model, lambda name: kind, head=form != "tied")
    got = pentode.load(path, device=device, dtype="float32").logits(SOURCE, TARGET).cpu()
    assert_close(got, logits_of(model), 0.03 if kind.startswith("Q") else 2e-5)


def test_blocks_stay_packed_and_unchanged(tmp_path):
    model = random_t5(tmp_path, **GATED)
    path = write(tmp_path / "no-suffix", model, lambda name: "Q4_0" if "ffn" in name else "Q8_0", "t5encoder")
    loaded = pentode.load(path, device="cpu")
    assert_close(loaded.encode([SOURCE]), model.encoder(torch.tensor([SOURCE])).last_hidden_state, 0.03)
    network, stored = loaded._network, {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    down = network.weights.encoder.layers[1][1].down.weight
    assert np.array_equal(network.backend.canonical(down), stored["enc.blk.1.ffn_down.weight"])


def test_any_mix_of_types_stays_packed_and_is_saved_unchanged(tmp_path, device):
    """Most neighbours in a layer differ. The gguf package says what the blocks mean."""
    model = random_t5(tmp_path, d_model=256, d_kv=64, num_heads=4, d_ff=256, num_layers=1, **GATED)
    kinds = cycle(["Q5_K", "Q4_K", "Q4_K", "Q6_K", "Q3_K", "Q4_1", "F16", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "Q8_0"])
    path = write(tmp_path / "model.gguf", model, lambda name: next(kinds))
    loaded = pentode.load(path, device=device, dtype="float32")
    assert_close(loaded.logits(SOURCE, TARGET).cpu(), logits_of(model), 0.03)
    (answer,) = loaded.generate([SOURCE], max_new_tokens=3)
    odds = model(torch.tensor([SOURCE]), labels=torch.tensor([answer.ids])).logits[0].log_softmax(-1)
    assert answer.score == pytest.approx(float(odds[range(len(answer.ids)), answer.ids].sum()), rel=0.05, abs=0.02)

    loaded.save(tmp_path / "saved.gguf")
    before, after = ({t.name: t.data for t in gguf.GGUFReader(p).tensors} for p in (path, tmp_path / "saved.gguf"))
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["dec.output_norm.weight"]


LOADING_PEAK = """
import sys, torch, pentode
def peak():
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
before = peak()
pentode.load(sys.argv[1], device="cpu")
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_takes_little_more_than_the_files_size(tmp_path):
    """At 470 MB, keeping the file's pages or widening its float16 would each pass the limit."""
    sizes = {"d_model": 2048, "d_kv": 64, "num_heads": 32, "d_ff": 8192, "num_layers": 6, "vocab_size": 64}
    with torch.device("meta"):
        model = transformers.T5EncoderModel(transformers.T5Config(**sizes))
    writer = gguf.GGUFWriter(path := tmp_path / "large.gguf", "t5encoder")
    for name, weight in model.named_parameters():
        name = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, 6).get_name(name, [".weight"])
        if re.search(r"attn_[qkvo]\.", name):
            writer.add_tensor(name, np.zeros((2048, 8 * 176), "B"), raw_dtype=gguf.GGMLQuantizationType.Q5_K)
        else:
            writer.add_tensor(name, np.zeros(weight.shape, np.float16))
    finish(writer)
    done = subprocess.run([sys.executable, "-c", LOADING_PEAK, path], capture_output=True, text=True, check=True)
    assert path.stat().st_size < int(done.stdout) < 1.1 * path.stat().st_size + 300e6
    path.unlink()


def test_blocks_are_converted_when_asked(tmp_path):
    path = write(tmp_path / "model.gguf", model := random_t5(tmp_path), lambda name: "Q5_1")
    loaded = pentode.load(path, device="cpu", quant="q8_0")
    assert_close(loaded.logits(SOURCE, TARGET), logits_of(model), 0.05)
    assert loaded._network.weights.encoder.embedding.table.format.name == "q8_0"


def test_the_sentinels_come_back(tmp_path):
    model = pentode.load(write(tmp_path / "model.gguf", random_t5(tmp_path, vocab_size=188)), device="cpu")
    assert model.tokenize("w7 w59<extra_id_0><extra_id_99>") == [7, 59, 159, 60, 1]
    assert model.detokenize([7, 159, 187, 8, 160]) == "w7 w8<hl>"
    assert open_tokenizer(tmp_path / "model.gguf").encode("<hl>") == [160, 1]


def test_a_head_that_is_only_near_the_embedding_is_not_scaled(tmp_path):
    model = untied(tmp_path)
    model.lm_head.weight.mul_(0.05).add_(model.shared.weight)
    path = write(tmp_path / "model.gguf", model, head=True)
    assert_close(pentode.load(path, device="cpu").logits(SOURCE, TARGET), logits_of(model), 2e-5)


def test_a_lost_head_or_layer_is_noticed(tmp_path, caplog):
    model = untied(tmp_path)
    pentode.load(write(tmp_path / "headless.gguf", model), device="cpu")
    assert "its own head is lost" in caplog.text
    del model.decoder.block[1]
    with pytest.raises(ValueError, match=r"Missing: decoder\.block\.1"):
        pentode.load(write(tmp_path / "short.gguf", model), device="cpu")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "llama"}, "the architecture 'llama'"),
        ({"extra": {"enc.blk.0.attn_q.scale": (np.ones(1, "f"), "F32")}}, "Unexpected: enc.blk.0.attn_q.scale"),
        ({"extra": {"enc.blk.0.cross_attn_q.weight": (np.ones(1, "f"), "F32")}}, "Unexpected: enc.blk.0.cross"),
        ({"extra": {"enc.blk.00.attn_q.weight": (np.ones(1, "f"), "F32")}}, "under another name too"),
        ({"extra": {"other": (np.ones((1, 40), "B"), "Q8_1")}}, "'other' has the type q8_1"),
        ({"extra": {"other": (np.ones((1, 18), "B"), "IQ4_NL")}}, "'other' has the type iq4_nl"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        pentode.load(write(tmp_path / "model.gguf", random_t5(tmp_path), **options), device="cpu")


def test_damage_ends_in_a_clear_error_or_a_clean_load(tmp_path):
    whole = write(tmp_path / "whole.gguf", random_t5(tmp_path, num_layers=1), lambda name: "Q8_0")
    header, whole, draw, refusals = int(gguf.GGUFReader(whole).data_offset), whole.read_bytes(), random.Random(0), 0
    for size in [0, 3, 30, header - 40, header, len(whole) - 40]:
        (path := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            pentode.load(path, device="cpu")
    for _ in range(500):
        data, place = bytearray(whole), draw.randrange(header - 8)
        extreme = struct.pack("<Q", draw.choice([0, 1, 9, 2**31, 2**40, 2**63, 2**64 - 32]))
        damage = draw.choice([draw.randbytes(1), extreme[:1], extreme[:4], extreme])
        data[place : place + len(damage)] = damage
        path.unlink()  # the last one may still be mapped
        path.write_bytes(data)
        try:
            assert pentode.load(path, device="cpu").encode([SOURCE]).shape == (1, 4, 64)
        except pentode.PentodeError:
            refusals += 1
    assert refusals > 280
