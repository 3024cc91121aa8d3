"""`pentode quantize --calibrate`. The gguf package reads the files, and transformers runs what they hold."""

import copy
import random

import gguf
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import add_word_tokenizer, copy_of_tiny, random_t5, save_encoder, tensors_of
from support.rig import assert_close

import pentode
from pentode.formats import Q4_0, Q8_0
from pentode.runtime.files.tokenizer import open_tokenizer
from pentode.runtime.inputs import InputReader
from pentode.runtime.models.config import parse_config
from pentode.runtime.quantize import samples, text
from pentode.runtime.quantize.compensation import compensated_blocks
from pentode.runtime.quantize.objective import Residual, objective_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, 2)
CONFIG = parse_config({"model_type": "t5", "vocab_size": 96}, {}, "a test")


def words(count, length, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, 92) for _ in range(length)] for _ in range(count)]


def lines(prompts):
    return "".join(" ".join(f"w{word}" for word in prompt) + "\n" for prompt in prompts)


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_SOURCE_TOKENS", 2000)
    monkeypatch.setattr(samples, "_ANSWERS", 100)  # two for each source
    monkeypatch.setattr(samples, "_LONGEST_ANSWER", 24)
    (path := tmp_path / "prompts.txt").write_text(lines(words(40, 30)))
    return path


def with_matrices_of(path, model):
    model, tensors = copy.deepcopy(model), tensors_of(path)
    for name, weight in model.named_parameters():
        if ".block." in name and (tensor := tensors.get(NAMES.get_name(name, [".weight"]))):
            weight.copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    return model


@pytest.mark.parametrize("quant", [Q4_0, Q8_0], ids=lambda quant: quant.name)
def test_correlated_inputs_make_up_for_each_others_rounding(quant):
    torch.manual_seed(0)
    weights, kind = torch.randn(50, 160), gguf.GGMLQuantizationType[quant.name.upper()]
    weights[3], weights[4, 32:64] = 0, 0
    seen, unseen = (torch.randn(4000, 20) @ torch.randn(20, 160) + torch.randn(4000, 160)).chunk(2)
    blocks = compensated_blocks(weights.to(DEVICE), (seen.T @ seen).to(DEVICE), quant).cpu().numpy()
    ours, plain = (torch.tensor(gguf.dequantize(x, kind)) for x in (blocks, gguf.quantize(weights.numpy(), kind)))
    assert (unseen @ (ours - weights).T).square().sum() < 0.2 * (unseen @ (plain - weights).T).square().sum()
    assert not ours[3].any()
    assert quant is Q4_0 or blocks.view("int8").reshape(-1, 34)[:, 2:].min() == -127


@pytest.mark.parametrize("drifts", ["input", "residual"])
def test_weights_undo_earlier_errors_whatever_a_huge_token_does(drifts):
    torch.manual_seed(0)
    weights, inputs = torch.randn(24, 32), torch.randn(2000, 32)
    error = inputs @ torch.randn(32, 32) / 50
    exact, drift = (inputs + error, torch.zeros(2000, 24)) if drifts == "input" else (inputs, error[:, :24])
    wanted = exact @ weights.T + drift
    inputs[0] *= 1e4
    wanted[0] *= 1e4
    corrected = objective_of(weights, exact, inputs, Residual(drift, wanted)).weights
    before, after = ((inputs @ x.T - wanted)[1:].square().sum() for x in (weights, corrected))
    assert after < 0.4 * before  # the damping leaves half of each error


@pytest.mark.parametrize(
    ("quant", "has_decoder", "fields"),
    [
        ("q4_0", True, {"feed_forward_proj": "gated-gelu"}),
        ("q4_0", False, {}),
        ("q8_0", True, {"d_ff": 80}),  # so that `wo` stays dense
    ],
)
def test_less_is_lost_on_other_inputs(run, tmp_path, prompts, quant, has_decoder, fields):
    model = random_t5(tmp_path, vocab_size=96, eos_token_id=2, **fields)
    model.shared.weight.copy_(torch.randn(96, 8) @ torch.randn(8, 64) / 3)  # a trained model's inputs are correlated
    model.save_pretrained(add_word_tokenizer(tmp_path))
    if not has_decoder:
        save_encoder(tmp_path, model.encoder)
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    assert run("quantize", tmp_path, plain, "--quant", quant)[0] == 0
    assert run("quantize", tmp_path, calibrated, "--quant", quant, "--calibrate", prompts, "--device", DEVICE)[0] == 0

    def outputs(model):
        source, target = torch.tensor(words(32, 20, seed=1)), torch.tensor(words(32, 12, seed=2))
        return model(source, labels=target).logits if has_decoder else model.encoder(source).last_hidden_state

    ours, theirs = ((outputs(with_matrices_of(x, model)) - outputs(model)).square().mean() for x in (calibrated, plain))
    assert ours < 0.25 * theirs

    written, usual = tensors_of(calibrated), tensors_of(plain)
    assert [(name, x.tensor_type) for name, x in written.items()] == [(n, x.tensor_type) for n, x in usual.items()]
    changed = {name for name, x in written.items() if x.data.tobytes() != usual[name].data.tobytes()}
    assert changed == {name for name, x in usual.items() if ".blk." in name and x.tensor_type.name != "F32"}


def test_a_run_repeats_and_survives_inputs_that_are_all_zero(run, tmp_path, prompts):
    model = random_t5(tmp_path, vocab_size=96, eos_token_id=2, num_layers=1)
    model.encoder.block[0].layer[1].DenseReluDense.wi.weight.zero_()
    model.shared.weight[:10] = 0
    model.save_pretrained(add_word_tokenizer(tmp_path))
    paths = tmp_path / "first.gguf", tmp_path / "second.gguf"
    for path in paths:
        assert run("quantize", tmp_path, path, "--quant=q4_0", "--calibrate", prompts, "--device", DEVICE)[0] == 0
    assert paths[0].read_bytes() == paths[1].read_bytes()
    ours, exact = (x.encoder.block[0].layer[1].DenseReluDense.wo.weight for x in (with_matrices_of(path, model), model))
    assert (ours - exact).norm() < 0.1 * exact.norm()


def test_marks_blank_lines_and_repeats_are_not_prompts(tmp_path):
    wanted, tokenizer = words(40, 30), open_tokenizer(add_word_tokenizer(tmp_path))
    (path := tmp_path / "windows.txt").write_bytes((2 * lines(wanted)).replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    assert text.read_prompts(str(path), InputReader(tokenizer, CONFIG), 99) == [[*ids, 2] for ids in wanted]


def test_a_line_is_cut_to_the_models_limit(tmp_path, prompts, caplog):
    reader = InputReader(open_tokenizer(add_word_tokenizer(tmp_path)), CONFIG)
    assert text.read_prompts(str(prompts), reader, 28) == [[*ids[:27], 2] for ids in words(40, 30)]
    assert "40 of the lines" in caplog.text


def test_a_long_file_is_sampled_throughout(tmp_path, prompts, monkeypatch, caplog):
    monkeypatch.setattr(text, "_MOST_TOKENS", 320)
    chosen = text.read_prompts(str(prompts), InputReader(open_tokenizer(add_word_tokenizer(tmp_path)), CONFIG), 99)
    places = {words(40, 30).index(ids[:-1]) for ids in chosen}
    assert len(places) == 10
    assert min(places) < 20 < max(places)
    assert "using 10 of its lines" in caplog.text


def assert_refused(run, tmp_path, model, prompts, said):
    (path := tmp_path / "old.gguf").write_text("old")
    before = {*tmp_path.iterdir()}
    status, output, error = run("quantize", model, path, "--quant=q4_0", "--overwrite", "--calibrate", prompts)
    assert (status, output, path.read_text(), {*tmp_path.iterdir()}) == (2, "", "old", before)
    assert said in error
    assert error.count("\n") == 1


BAD_FILES = {
    "missing": (None, "cannot read"),
    "empty": (b"", "has no text"),
    "blank": (b" \n\r\n", "has no text"),
    "latin-1": ("w5 café".encode("latin-1"), "not UTF-8"),
    "utf-16": ("w5 w6".encode("utf-16-le"), "not UTF-8"),
    "one line repeated": (b"w5 w6\n" * 1000, "has 3 tokens"),
}


@pytest.mark.parametrize(("content", "said"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused(run, tmp_path, content, said):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    assert_refused(run, tmp_path, add_word_tokenizer(copy_of_tiny(tmp_path)), tmp_path / "bad.txt", said)


def test_a_model_with_no_tokenizer_is_refused(run, tmp_path, prompts):
    assert_refused(run, tmp_path, copy_of_tiny(tmp_path), prompts, "--calibrate needs a tokenizer")


def test_damaged_weights_are_refused_by_name(run, tmp_path, prompts):
    name = "decoder.block.1.layer.0.SelfAttention.k.weight"
    folder = copy_of_tiny(tmp_path, edit=lambda tensors: tensors[name][2].fill_(torch.nan))
    assert_refused(run, tmp_path, add_word_tokenizer(folder), prompts, f"{name} holds NaN")


def test_weights_that_are_already_rounded_are_refused(run, tmp_path, prompts):
    assert run("quantize", add_word_tokenizer(copy_of_tiny(tmp_path)), tmp_path / "in.gguf", "--quant=q4_0")[0] == 0
    assert_refused(run, tmp_path, tmp_path / "in.gguf", prompts, "already in q4_0")


def test_an_encoder_that_is_float8_even_in_its_norms(run, tmp_path, prompts):
    model = random_t5(tmp_path, vocab_size=96, num_layers=1)
    tensors = {f"encoder.{name}": x.to(torch.float8_e4m3fn) for name, x in model.encoder.state_dict().items()}
    save_file(tensors, source := tmp_path / "t5.safetensors")
    flags = "--quant=q8_0", "--calibrate", prompts, "--tokenizer", add_word_tokenizer(tmp_path)
    assert run("quantize", source, tmp_path / "out.gguf", *flags)[0] == 0
    original, rounded = (pentode.load(path).encode(words(2, 9)) for path in (source, tmp_path / "out.gguf"))
    assert_close(rounded.float(), original.float(), 0.1)
