"""`Model.save` and `pentode quantize`."""

import mmap
import random
import re
import resource
import signal
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import GOLDEN, TINY, add_word_tokenizer, copy_of_tiny, random_t5, save_encoder, tensors_of
from support.rig import assert_close

import pentode
from pentode.runtime.files import stored
from pentode.runtime.files.pages import page_out
from pentode.runtime.quantize import convert

SOURCE, TARGET = [7, 50, 31, *range(3, 60), 1], [9, 10, 1]
VERSION_1 = GOLDEN.parent / "tied-q4_0-v1.gguf"
UNUSUAL = {
    "feed_forward_proj": "gated-silu",
    "relative_attention_max_distance": 20,
    "num_decoder_layers": 3,
    "layer_norm_epsilon": 0.125,
    "eos_token_id": 5,
    "pad_token_id": -100,
}


def figures(output):
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", output, re.MULTILINE))


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {}])
@pytest.mark.parametrize("source", ["old-relu-tied", "bias-in-every-layer", "own-special-ids"])
def test_a_saved_model_comes_back_the_same(tmp_path, device, source, settings):
    model = pentode.load(GOLDEN / source, device=device, **settings or {"quant": "q4_0"})
    model.save(tmp_path / "saved.gguf")
    again = pentode.load(tmp_path / "saved.gguf", device=device, **settings)
    assert torch.equal(again.logits(SOURCE, TARGET), model.logits(SOURCE, TARGET))


def test_what_gguf_has_no_key_for_is_kept(tmp_path, caplog):
    original = random_t5(tmp_path, **UNUSUAL)
    model = pentode.load(tmp_path, device="cpu")
    model.save(tmp_path / "saved.gguf")
    again = pentode.load(tmp_path / "saved.gguf", device="cpu")
    wanted = original(torch.tensor([SOURCE]), decoder_input_ids=torch.tensor([[0, *TARGET[:-1]]])).logits[0]
    assert_close(again.logits(SOURCE, TARGET), wanted, 2e-5)
    assert (again._network.config.end_tokens, again._network.config.pad_token) == ((5,), -100)
    assert "llama.cpp assumes another activation" in caplog.text


@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
def test_the_command_writes_ggmls_blocks_and_so_does_save(run, tmp_path, monkeypatch, device, quant):
    monkeypatch.setattr(stored, "_SLAB", 7 * 32)
    folder, path = add_word_tokenizer(copy_of_tiny(tmp_path)), tmp_path / "command.gguf"
    assert run("quantize", folder, path, "--quant", quant)[0] == 0
    pentode.load(folder, device=device, quant=quant).save(tmp_path / "saved.gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, 2)
    weights = {
        re.sub(r".*embed_tokens", "shared", name): x for name, x in load_file(TINY / "model.safetensors").items()
    }
    wanted = {names.get_name(name, [".weight"]): x.numpy() for name, x in weights.items()}
    for written in (tensors_of(path), tensors_of(tmp_path / "saved.gguf")):
        assert written.keys() == wanted.keys()
        for name, tensor in written.items():
            kind = "F32" if re.search("norm|rel_b", name) else quant.upper() if "blk" in name else "Q8_0"
            assert tensor.tensor_type.name == kind
            assert np.array_equal(tensor.data, gguf.quantize(wanted[name], tensor.tensor_type)), name
    assert pentode.load(path, device="cpu").tokenize("w5 w6") == [5, 6, 2]


def test_blocks_are_not_rounded_again_and_odd_widths_stay_dense(run, tmp_path):
    random_t5(tmp_path, d_ff=80)
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    assert run("quantize", tmp_path, first, "--quant", "q4_0")[0] == 0
    assert run("quantize", first, second, "--quant", "q4_0")[0] == 0
    assert first.read_bytes() == second.read_bytes()
    assert tensors_of(second)["enc.blk.0.ffn_down.weight"].tensor_type.name == "F32"


def test_version_1_opens():
    stored_then, wanted = (
        pentode.load(source, device="cpu", quant=quant)
        for source, quant in ((VERSION_1, None), (GOLDEN / "old-relu-tied", "q4_0"))
    )
    assert torch.equal(stored_then.logits(SOURCE, TARGET), wanted.logits(SOURCE, TARGET))
    assert stored_then.tokenize("w5 w6") == [5, 6, 2]


def test_a_later_version_is_refused(tmp_path):
    key = b"pentode.version\x04\0\0\0"
    (tmp_path / "later.gguf").write_bytes(VERSION_1.read_bytes().replace(key + b"\x01", key + b"\x02"))
    with pytest.raises(ValueError, match=r"pentode\.version 2.*upgrade Pentode"):
        pentode.load(tmp_path / "later.gguf")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("lm_head.weight", value) for value in (torch.nan, -torch.inf, 1e9)),
        ("decoder.final_layer_norm.weight", torch.nan),
    ],
)
def test_damaged_weights_leave_the_old_file(run, tmp_path, name, value):
    folder = copy_of_tiny(tmp_path, edit=lambda tensors: tensors[name].view(-1)[-3].fill_(value))
    (path := tmp_path / "old.gguf").write_text("old")
    status, _, said = run("quantize", folder, path, "--quant", "q4_0", "--overwrite")
    assert (status, path.read_text(), {*tmp_path.iterdir()}) == (2, "old", {folder, path})
    assert f"{name} holds NaN" in said


def test_only_overwrite_replaces_a_file(run, tmp_path):
    (path := tmp_path / "old.gguf").write_text("old")
    status, _, said = run("quantize", TINY, path, "--quant", "q8_0")
    assert (status, path.read_text(), "--overwrite" in said) == (2, "old", True)
    assert run("quantize", TINY, path, "--quant", "q8_0", "--overwrite")[0] == 0
    assert "the model itself" in run("quantize", tmp_path, path, "--quant", "q4_0", "--overwrite")[2]
    assert tensors_of(path)["enc.blk.0.attn_q.weight"].tensor_type.name == "Q8_0"


@pytest.mark.parametrize("room", [100, 50_000])
def test_a_full_disk_leaves_the_old_file(tmp_path, room):
    model, limits = pentode.load(TINY, device="cpu"), resource.getrlimit(resource.RLIMIT_FSIZE)
    (path := tmp_path / "old.gguf").write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_text(), [*tmp_path.iterdir()]) == ("old", [path])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["out.safetensors", "--quant", "q8_0"], "must end in .gguf"),
        (["absent/out.gguf", "--quant", "q8_0"], "folder is missing"),
        (["out.gguf", "--quant", "q5_k"], "choose q4_0 or q8_0"),
        (["out.gguf"], "--quant"),
        (["in.gguf", "--quant", "q4_0"], "the model itself"),
        (["out.gguf", "--quant", "q8_0", "--evaluate"], "needs a tokenizer"),
        (["out.gguf", "--quant", "q8_0", "--device", "abacus"], "abacus"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(run, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    pentode.load(TINY, device="cpu").save("in.gguf")
    before = (tmp_path / "in.gguf").read_bytes()
    status, output, error = run("quantize", "in.gguf", *arguments)
    assert (status, output, [path.read_bytes() for path in tmp_path.iterdir()]) == (2, "", [before])
    assert said in error


@pytest.fixture
def few_prompts(monkeypatch):
    prompts = ["w5 w6 w7", "w30 w9", "w11 w12 w13 w40 w41"]
    monkeypatch.setattr("pentode.runtime.quantize.prompts.PROMPTS", prompts)
    return [[*(int(word[1:]) for word in prompt.split()), 2] for prompt in prompts]


def test_evaluate_measures_against_the_original(run, tmp_path, few_prompts):
    original, path = random_t5(tmp_path, vocab_size=96, eos_token_id=2), tmp_path / "out.gguf"
    _, output, said = run("quantize", add_word_tokenizer(tmp_path), path, "--quant=q4_0", "--evaluate", "--device=cpu")
    exact, rounded = [], []
    for ids in few_prompts:
        source = torch.tensor([ids])
        answer = original.generate(source, max_new_tokens=48)[:, 1:]
        exact += original(source, labels=answer).logits[0].log_softmax(-1)
        rounded += pentode.load(path, device="cpu").logits(ids, answer[0]).log_softmax(-1)
    kl = torch.nn.functional.kl_div(torch.stack(rounded), torch.stack(exact), reduction="batchmean", log_target=True)
    same = np.mean([a.argmax() == b.argmax() for a, b in zip(exact, rounded, strict=True)])
    assert float(figures(output)["mean KL"]) == pytest.approx(float(kl), rel=0.06)
    assert figures(output)["same top token"] == f"{same:.1%}"
    assert "large loss" not in said


@pytest.mark.parametrize("outlier", [0, 3])
def test_evaluate_gives_an_encoders_cosine_and_warns_of_a_large_loss(run, tmp_path, few_prompts, outlier):
    encoder, path = random_t5(tmp_path, vocab_size=96).encoder, tmp_path / "out.gguf"
    for layer in encoder.block:  # weights that set their blocks' scales, and whose inputs are always zero
        layer.layer[1].DenseReluDense.wi.weight[::32] = 0
        layer.layer[1].DenseReluDense.wo.weight[:, ::32] = 10 * outlier
    save_encoder(add_word_tokenizer(tmp_path), encoder)
    _, output, said = run("quantize", tmp_path, path, "--quant=q4_0", "--evaluate", "--device=cpu")
    exact = torch.cat([encoder(torch.tensor([ids])).last_hidden_state[0] for ids in few_prompts])
    rounded = torch.cat([pentode.load(path, device="cpu").encode([ids])[0] for ids in few_prompts])
    cosine = float(torch.cosine_similarity(exact, rounded).mean())
    assert float(figures(output)["mean cosine"]) == pytest.approx(cosine, abs=1e-4)
    assert ("large loss" in said) == bool(outlier)


def test_mutations_of_a_written_file_end_in_a_clear_error_or_another_file(run, tmp_path):
    whole, rng, statuses = VERSION_1.read_bytes(), random.Random(0), set()
    keys = [match.end() for match in re.finditer(rb"(pentode|t5|tokenizer)\.[a-z_.]+", whole)]
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[rng.choice(keys) + rng.randrange(-2, 40)] = rng.choice([0, 1, 6, 8, 9, 255, rng.randrange(256)])
        (path := tmp_path / "damaged.gguf").unlink(missing_ok=True)
        path.write_bytes(damaged)
        statuses.add(run("quantize", path, tmp_path / "out.gguf", "--quant", "q8_0", "--overwrite")[0])
    assert statuses == {0, 2}


def test_being_terminated_leaves_no_partial_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "page_out", lambda _: signal.raise_signal(signal.SIGTERM))
    assert run("quantize", TINY, tmp_path / "out.gguf", "--quant=q8_0")[0] == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_only_a_files_pages_are_given_back(tmp_path):
    def resident_in_files():
        return int(Path("/proc/self/statm").read_text().split()[2]) * mmap.PAGESIZE

    values = torch.arange(2**23, dtype=torch.int32)
    values.numpy().tofile(tmp_path / "values")
    mapped = torch.from_file(str(tmp_path / "values"), size=len(values), dtype=torch.int32)
    assert torch.equal(mapped, values)
    before = resident_in_files()
    for tensor in (mapped, values):
        page_out(tensor)
    assert before - resident_in_files() > 0.9 * values.nbytes
    assert torch.equal(mapped, values)
    assert values[-1] == len(values) - 1
