"""LoRA adapters and models in memory, against PEFT's own forward pass."""

import json
import shutil
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from support.checkpoints import add_word_tokenizer, random_t5, rounded_to_q8_0
from support.rig import assert_close

import pentode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied layers

SOURCE, TARGET = [7, 50, 31, 4, 1], [9, 10, 66, 1]
KINDS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True, "target_modules": "all-linear"},
    "DoRA": {"use_dora": True, "target_modules": ["q", "wi", "wo"]},
    "patterns": {"rank_pattern": {"v": 2}, "alpha_pattern": {r"^encoder\..*\.q": 1, "EncDecAttention.v": 30}},
    "saved modules": {"modules_to_save": ["lm_head", "final_layer_norm", "wo"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "saved but unused": {"modules_to_save": ["shared"]},
    "on the head": {"target_modules": ["lm_head", "shared"]},
    "on the embeddings": {"target_modules": ["embed_tokens", "q"], "use_dora": True},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    random_t5(folder := tmp_path_factory.mktemp("base"))
    return add_word_tokenizer(folder, 70)


def stock(folder):
    return transformers.T5ForConditionalGeneration.from_pretrained(folder)


def trained(model, config=None, **fields):
    """As if it had been: every weight that would train has moved."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config or peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, lora_alpha=6, **fields))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.tensor([SOURCE]), labels=torch.tensor([TARGET])).logits[0]


def check(source, reference, tolerance=3e-5, device="cpu", **options):
    model = pentode.load(source, device=device, dtype="float32", **options)
    assert_close(model.logits(SOURCE, TARGET).cpu(), logits_of(reference), tolerance)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_bring_an_adapter(base, tmp_path, device, kind):
    tuned = trained(stock(base), **KINDS[kind])
    assert (logits_of(tuned) - logits_of(stock(base))).abs().max() > 0.05
    tuned.save_pretrained(run := tmp_path / "run")
    beside = shutil.copytree(run, shutil.copytree(base, tmp_path / "beside"), dirs_exist_ok=True)
    # Where its files lie has no bearing on how they are merged.
    places = [(beside, None), (base, run), (beside, run)] if kind == "plain" else []
    for source, adapter in ((run, None), *places, (stock(base), run), (tuned, None)):
        model = check(source, tuned, device=device, adapter=adapter)
        assert model.tokenize("w5") == [5, 2]
    wanted = tuned.generate(input_ids=torch.tensor([SOURCE]), max_new_tokens=5)[0, 1:].tolist()
    assert model.generate([SOURCE], max_new_tokens=5)[0].ids == wanted
    model.save(tmp_path / "merged.gguf")
    check(tmp_path / "merged.gguf", tuned)


def test_an_adapter_beside_the_encoder_of_a_pipeline(base, tmp_path):
    (tuned := trained(stock(base))).save_pretrained(shutil.copytree(base, tmp_path / "text_encoder"))
    (tmp_path / "model_index.json").write_text(json.dumps({"text_encoder": ["transformers", "T5EncoderModel"]}))
    check(tmp_path, tuned)


def test_an_untied_head_and_an_old_pickle(tmp_path):
    model = random_t5(tmp_path, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(70, 64) / 8)
    model.save_pretrained(tmp_path)
    tuned = trained(stock(tmp_path), target_modules=["wi_0", "lm_head"])
    tuned.save_pretrained(tmp_path / "run", safe_serialization=False)
    check(tmp_path / "run", tuned)


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"], ["shared", "lm_head"]], ids=str)
def test_added_tokens(base, tmp_path, saved):
    (model := stock(base)).resize_token_embeddings(96, mean_resizing=False)
    tuned = trained(model, modules_to_save=saved)
    for name, weight in tuned.named_parameters():
        if "shared.modules_to_save" in name:  # no gradient reaches it
            weight.data = model.shared.original_module.weight.data.clone()
    tuned.save_pretrained(tmp_path)
    assert check(add_word_tokenizer(tmp_path), tuned).tokenize("w90") == [90, 2]
    with pytest.raises(ValueError, match="tokenizer="):
        check(tuned, tuned).tokenize("w90")


@pytest.mark.parametrize(("rows", "has_added_tokens"), [(66, False), (68, True)])
def test_tokens_added_in_place_of_spare_rows_need_their_tokenizer(base, tmp_path, rows, has_added_tokens):
    (model := stock(base)).resize_token_embeddings(rows)  # from 70, for a tokenizer of 66
    trained(model).save_pretrained(tmp_path, save_embedding_layers=True)
    for source in (model, tmp_path):
        with pytest.raises(ValueError, match="tokenizer=") if has_added_tokens else nullcontext():
            assert pentode.load(source, device="cpu").tokenize("w5") == [5, 2]


def test_the_merge_comes_before_the_rounding(base, tmp_path, run):
    tuned = trained(stock(base), target_modules="all-linear")
    tuned.save_pretrained(tmp_path / "run")
    assert run("quantize", base, tmp_path / "q.gguf", "--quant", "q8_0", "--adapter", tmp_path / "run")[0] == 0
    got = [pentode.load(x, device="cpu", quant="q8_0") for x in (tmp_path / "run", tmp_path / "q.gguf", tuned)]
    wanted = pentode.load(tuned.merge_and_unload(), device="cpu", quant="q8_0").logits(SOURCE, TARGET)
    for model in got:
        assert_close(model.logits(SOURCE, TARGET), wanted, 2e-3)


def test_an_adapter_over_a_quantized_file(base, tmp_path):
    pentode.load(base, device="cpu", quant="q8_0").save(tmp_path / "base.gguf")
    tuned = trained(rounded_to_q8_0(stock(base)), use_dora=True, modules_to_save=["lm_head"])
    tuned.save_pretrained(tmp_path / "run")
    check(tmp_path / "base.gguf", tuned, 0.03, adapter=tmp_path / "run")
    trained(stock(base), modules_to_save=["final_layer_norm"]).save_pretrained(tmp_path / "run")
    with pytest.raises(ValueError, match=r"replaces decoder\.final_layer_norm"):
        pentode.load(tmp_path / "base.gguf", adapter=tmp_path / "run")


def test_a_model_in_memory_is_read_as_it_stands(base, device):
    tuned = trained(stock(base), modules_to_save=["lm_head"])
    tuned.add_adapter("other", peft.LoraConfig(init_lora_weights=False, target_modules=["q", "o"]))
    tuned.eval()
    with tuned.disable_adapter():
        check(tuned, stock(base))
    tuned.set_adapter("other")
    check(tuned, tuned)
    tuned.base_model.set_adapter(["default", "other"])
    check(torch.compile(tuned), tuned)
    tuned.set_adapter("default")
    tuned.merge_adapter()
    wanted, model = logits_of(tuned), pentode.load(tuned.to(device), device=device, dtype="float32")
    for weight in tuned.parameters():
        weight.data.zero_()
    assert_close(model.logits(SOURCE, TARGET).cpu(), wanted, 3e-5)


def test_a_model_in_memory_brings_its_settings_and_takes_a_tokenizer(base):
    (model := stock(base)).generation_config.update(min_new_tokens=3, max_new_tokens=3)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"))
    model.name_or_path = ""
    assert len(pentode.load(model, device="cpu", tokenizer=tokenizer).generate("w5 w6")[0].ids) == 3


def test_packed_and_rounded_layers_are_read_as_they_compute(base):
    packed = pentode.accelerate(trained(stock(base)), quant="q4_0")
    check(packed, packed, 0.02)
    rounded = pentode.qat.prepare(stock(base), "q4_0")
    check(rounded, rounded)


@pytest.mark.parametrize(
    ("config", "said", "said_in_memory"),
    [
        (peft.IA3Config(task_type="SEQ_2_SEQ_LM"), "IA3", "IA3"),
        (peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2), "PROMPT_TUNING", "PROMPT_TUNING"),
        (peft.LoraConfig(lora_bias=True), "lora_bias", "lora_bias"),
        (peft.LoraConfig(trainable_token_indices=[3]), "trainable_token_indices", "TrainableTokens"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa", None),
    ],
    ids=["IA3", "prompts", "bias", "tokens", "PiSSA"],
)
def test_what_cannot_be_merged_is_refused_by_name(base, tmp_path, config, said, said_in_memory):
    (tuned := trained(stock(base), config)).save_pretrained(tmp_path)
    with pytest.raises(pentode.PentodeError, match=said):
        pentode.load(tmp_path, device="cpu")
    if not said_in_memory:
        check(tuned, tuned)
        return
    with pytest.raises(pentode.PentodeError, match=said_in_memory):
        pentode.load(tuned, device="cpu")


def test_an_adapter_in_the_wrong_place(base, tmp_path):
    trained(stock(base)).save_pretrained(run := tmp_path / "run")
    for sizes, said in (({"d_model": 32}, "for another model"), ({"num_layers": 1}, "does not have")):
        random_t5(tmp_path / "other", **sizes)
        with pytest.raises(pentode.PentodeError, match=said):
            pentode.load(tmp_path / "other", adapter=run)
    with pytest.raises(FileNotFoundError, match=r"has no adapter_config\.json"):
        pentode.load(base, adapter=base)
    config = json.loads((run / "adapter_config.json").read_text())
    (run / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(FileNotFoundError, match=r"is for .*gone.*as its adapter"):
        pentode.load(run)
    with pytest.raises(TypeError, match="must be one of transformers'"):
        pentode.load(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="T5Stack is no whole model"):
        pentode.load(stock(base).encoder)
