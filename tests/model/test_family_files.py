"""The forms that checkpoints of BART and the families like it come in, and the GGUFs that Pentode makes of them."""

import json
import random

import gguf
import peft
import pytest
import torch
import transformers
from support.checkpoints import FAMILIES, GOLDEN, logits_of, random_model, tensors_of
from support.family_tokenizers import write_checkpoint
from support.rig import assert_close

import pentode
from pentode.runtime.quantize import quality, samples, text

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied layers

SOURCE, TARGET = [7, 50, 31, 4, 2], [9, 10, 60, 2]
VERSION_1 = GOLDEN.parent / "bart-q4_0-v1.gguf"
SEPARATE = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 80}
TIED = "model.shared.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"


def check(source, reference, **options):
    model = pentode.load(source, device="cpu", **options)
    assert_close(model.logits(SOURCE, TARGET), logits_of(reference, SOURCE, TARGET), 3e-5)
    return model


def rewrite(folder, tensors=None, **fields):
    """A pickle keeps tied weights under all their names, as older checkpoints have them."""
    if tensors is not None:
        (folder / "model.safetensors").unlink(missing_ok=True)
        torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def model_in(path):
    """As the gguf package reads the file, and transformers runs it."""
    reader = gguf.GGUFReader(path)
    fields, settings = (json.loads(reader.fields[f"pentode.{x}"].contents()) for x in ("config", "generation_config"))
    fields |= {"id2label": None, "decoder_start_token_id": settings["decoder_start_token_id"]}
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**fields)).eval()
    held = model.state_dict()
    for name, tensor in tensors_of(path).items():
        held.get(f"model.{name}", held.get(name)).copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    return model


@pytest.mark.parametrize("kept", [*TIED, "all"])
def test_tied_weights_under_any_of_their_names(tmp_path, kept):
    reference = random_model(tmp_path, "Bart")
    rewrite(
        tmp_path, {name: x for name, x in reference.state_dict().items() if kept in (name, "all") or name not in TIED}
    )
    check(tmp_path, reference)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in FAMILIES),
        ("Bart", {"tie_word_embeddings": False}),
        ("Marian", SEPARATE),
        ("Marian", SEPARATE | {"tie_word_embeddings": False}),
        ("Pegasus", {"d_model": 36, "encoder_attention_heads": 3, "decoder_layers": 1, "encoder_layers": 3}),
    ],
    ids=str,
)
def test_saved_in_memory_and_through_a_gguf(tmp_path, family, fields):
    reference = random_model(tmp_path, family, **fields)
    check(reference, reference)
    check(tmp_path, reference).save(tmp_path / "model.gguf")
    check(tmp_path / "model.gguf", reference)


def test_a_bare_model_from_fairseq_with_an_old_config(tmp_path):
    reference = random_model(tmp_path, "Bart")
    reference.final_logits_bias.zero_()
    old = {"normalize_before": False, "static_position_embeddings": False, "extra_pos_embeddings": 2}
    rewrite(tmp_path, reference.model.state_dict() | {"encoder.version": torch.ones(1)}, **old, scale_embedding=None)
    check(tmp_path, reference)


def test_stored_sinusoids_are_used(tmp_path):
    reference = random_model(tmp_path, "Marian")
    reference.model.decoder.embed_positions.weight.normal_()
    rewrite(tmp_path, reference.state_dict())
    check(tmp_path, reference)


def test_m2m100_counts_its_positions_from_the_configs_pad_id(tmp_path):
    reference = random_model(tmp_path, "M2M100", pad_token_id=5)
    check(tmp_path, reference, generation_config={"pad_token_id": 0}).save(tmp_path / "model.gguf")
    check(tmp_path / "model.gguf", reference)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mbart"}, "Missing: encoder.layer_norm.weight"),
        ({"model_type": "marian"}, "Unexpected: .*layernorm_embedding"),
        ({"max_position_embeddings": 64}, r"embed_positions.weight is \[98, 64\] and should be \[66, 64\]"),
        ({"decoder_attention_heads": 5}, r"decoder_attention_heads \(5\) must divide d_model"),
        ({"activation_function": "tanh"}, "activation_function 'tanh' is not one of"),
        ({"model_type": "pegasus_x"}, "runs the model types t5, .*pegasus$"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(tmp_path, fields, message):
    random_model(tmp_path, "Bart")
    rewrite(tmp_path, **fields)
    with pytest.raises(ValueError, match=message):
        pentode.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "lora"),
    [
        ("Bart", {}, {"target_modules": "all-linear", "bias": "all"}),
        ("MBart", {}, {"target_modules": ["embed_tokens", "fc1"], "modules_to_save": ["lm_head", "final_layer_norm"]}),
        ("Marian", SEPARATE, {"target_modules": ["embed_tokens", "k_proj"], "use_dora": True}),
    ],
    ids=["biases", "saved modules", "two vocabularies"],
)
def test_an_adapter(tmp_path, family, fields, lora):
    random_model(base := tmp_path / "base", family, **fields)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    before = logits_of(stock, SOURCE, TARGET)
    tuned = peft.get_peft_model(stock, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, **lora)).eval()
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    assert (logits_of(tuned, SOURCE, TARGET) - before).abs().max() > 0.05
    tuned.save_pretrained(tmp_path / "run")
    check(tmp_path / "run", tuned)
    check(tuned, tuned)


def test_an_adapter_with_added_tokens(tmp_path):
    reference = random_model(base := tmp_path / "base", "Bart")
    reference.resize_token_embeddings(75, mean_resizing=False)
    tuned = peft.get_peft_model(reference, peft.LoraConfig(init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "run", save_embedding_layers=True)
    check(base, tuned, adapter=tmp_path / "run")


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_a_quantized_file_holds_what_load_makes(run, tmp_path, device, quant):
    reference, path = random_model(tmp_path, "Bart"), tmp_path / "model.gguf"
    reference.model.encoder.layers[0].self_attn_layer_norm.bias[5] = 9
    reference.model.decoder.layers[0].encoder_attn_layer_norm.weight[5] = 9
    reference.save_pretrained(tmp_path)
    assert run("quantize", tmp_path, path, "--quant", quant)[0] == 0
    placed = {"device": device, "dtype": "float32"}
    logits = pentode.load(tmp_path, quant=quant, **placed).logits(SOURCE, TARGET)
    assert torch.equal(logits, pentode.load(path, **placed).logits(SOURCE, TARGET))
    assert_close(logits.cpu(), logits_of(model_in(path), SOURCE, TARGET), 0.08)
    wide = {name for name, tensor in tensors_of(path).items() if tensor.tensor_type.name == "Q8_0"}
    readers = "encoder.layers.0.fc1", "decoder.layers.0.fc1", *(f"decoder.layers.1.self_attn.{x}_proj" for x in "qkv")
    deciders = (f"decoder.layers.0.self_attn.{x}_proj" for x in (*"qkv", "out"))
    assert quant == "q8_0" or wide == {f"{name}.weight" for name in ("shared", *readers, *deciders)}  # of the outliers


@pytest.mark.parametrize("gain", [1, 9])
def test_on_a_cpu_an_outlier_makes_the_decoders_first_attention_keep_its_input_in_16_bits(tmp_path, gain):
    reference = random_model(tmp_path, "Bart")
    reference.model.decoder.layers[0].encoder_attn_layer_norm.weight[5] = gain
    reference.save_pretrained(tmp_path)
    weights = pentode.load(tmp_path, device="cpu", quant="q8_0")._frontend.network.weights
    layers = weights.encoder.layers[0], *weights.decoder.layers[:2]
    assert [own.output.wants_fine_input for own, *_ in layers] == [False, gain > 1, False]


def test_version_1_still_opens():
    model, reference = pentode.load(VERSION_1, device="cpu"), model_in(VERSION_1)
    assert_close(model.logits(SOURCE, TARGET), logits_of(reference, SOURCE, TARGET), 0.03)
    assert model.tokenize("the house") == [0, 266, 294, 2]
    assert model.generate("the house")[0].ids[0] == 0  # as its settings force


@pytest.mark.parametrize(("kind", "flags"), [("bart", []), ("mbart25", ["--source-lang=de_DE", "--target-lang=fr_XX"])])
def test_calibration_loses_less(run, tmp_path, monkeypatch, kind, flags):
    for module, name, value in (samples, "_SOURCE_TOKENS", 1), (samples, "_ANSWERS", 40), (text, "_LEAST_TOKENS", 1):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(quality, "_ANSWER_TOKENS", 2)
    monkeypatch.setattr("pentode.runtime.quantize.prompts.PROMPTS", ["the house " * 99])
    (reference, tokenizer), draw = write_checkpoint(tmp_path, kind, init_std=0.1), random.Random(0)
    lines = [" ".join(draw.choices(["the", "house", "is", "Wonderful", "naïve", "12.5%"], k=8)) for _ in range(48)]
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(lines[8:]))
    plain, calibrated, command = tmp_path / "a.gguf", tmp_path / "b.gguf", ["--quant=q4_0", f"--calibrate={prompts}"]
    assert run("quantize", tmp_path, plain, "--quant=q4_0")[0] == 0
    if flags:
        assert "target_lang is missing" in run("quantize", tmp_path, calibrated, *command, flags[0])[2]
    status, output, _ = run("quantize", tmp_path, calibrated, *command, *flags, "--evaluate")
    assert (status, "mean KL" in output) == (0, True)
    batch = tokenizer(lines[:8], text_target=lines[:8], padding=True, return_tensors="pt")
    ours, theirs = (
        (model_in(x)(**batch).logits - reference(**batch).logits).square().mean() for x in (calibrated, plain)
    )
    assert ours < 0.6 * theirs


def test_inspect(run, tmp_path):
    reference = random_model(tmp_path, "Bart")
    status, output, _ = run("inspect", tmp_path)
    assert status == 0
    assert f"{reference.num_parameters() + reference.final_logits_bias.numel():,} weights" in output
    for line in (
        "2 heads of 32 in the encoder, 4 heads of 16 in the decoder",
        "LayerNorm, after",
        "96, learnt",
        "forced_eos_token_id  2",
    ):
        assert line in output


def test_training_and_diffusers_stay_with_t5(tmp_path):
    from pentode.integrations.diffusers import T5Encoder

    reference = random_model(tmp_path, "Bart")
    for call in (
        lambda: pentode.accelerate(reference),
        lambda: pentode.qat.prepare(reference, "q4_0"),
        lambda: T5Encoder.load(tmp_path),
    ):
        with pytest.raises(ValueError, match="a T5, mT5 or UMT5"):
            call()
