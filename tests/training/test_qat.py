"""`pentode.qat`. The gguf package's reader and dequantizer are the oracle."""

import copy
import pickle

import pytest
import torch
import transformers
from support.checkpoints import add_word_tokenizer, random_t5, tensors_of
from support.training import assert_all_close, batch_of, loss_and_gradients, matrices_in
from torch.nn import Embedding, Linear

import pentode
from pentode import PentodeError, accelerate
from pentode.qat import export, prepare
from pentode.runtime.models.families.t5.gguf_names import gguf_name
from pentode.runtime.models.names import EMBEDDING, HEAD

SOURCE, TARGET = [7, 50, 31, 4, 4, 12, 1], [9, 10, 33, 1]
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
KINDS = {
    "tied": ("T5", "ForConditionalGeneration", {}),
    "untied": ("T5", "ForConditionalGeneration", GATED),
    "mt5": ("MT5", "ForConditionalGeneration", GATED),
    "umt5": ("UMT5", "ForConditionalGeneration", {}),
    "headless": ("T5", "Model", {}),
    "encoder": ("T5", "EncoderModel", {}),
    "umt5-encoder": ("UMT5", "EncoderModel", {}),
}


def model_in(folder, kind="untied", **sizes):
    """Loaded from a file, as a user's is."""
    family, suffix, fields = KINDS[kind]
    made = random_t5(folder, family=family, **fields | sizes)
    if fields:  # transformers ties every head that it makes itself
        made.lm_head.weight = torch.nn.Parameter(torch.randn_like(made.shared.weight) / 8)
        made.save_pretrained(folder)
    return getattr(transformers, family + suffix).from_pretrained(folder, attn_implementation="eager")


@pytest.fixture
def model(tmp_path):
    return model_in(tmp_path / "model")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.gguf"


def output_of(model):
    """The logits, or else the last hidden states."""
    device = next(model.parameters()).device
    inputs = {"input_ids": SOURCE, "decoder_input_ids": [0, *TARGET[:-1]]}
    if type(model).__name__.endswith("EncoderModel"):
        del inputs["decoder_input_ids"]
    return model(**{name: torch.tensor([ids], device=device) for name, ids in inputs.items()})[0][0]


def gradients_of(model):
    model.zero_grad()
    output_of(model).float().square().mean().backward()
    return [weight.grad for weight in model.parameters()]


def train(model):
    gradients_of(model)
    torch.optim.Adam(model.parameters(), 0.01).step()
    return model


def used_by(layer):
    """Read from what the layer computes."""
    rows, columns = layer.weight.shape
    if isinstance(layer, Embedding):
        return layer(torch.arange(rows, device=layer.weight.device)).cpu()
    return layer(torch.eye(columns).to(layer.weight)).T.cpu()


@pytest.mark.parametrize("quant", ["q4_0", "Q8_0"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "autocast"])
def test_the_file_holds_the_weights_of_the_forward_pass(model, path, device, quant, precision):
    model = train(prepare(model.to(device), quant)).to(getattr(torch, precision.replace("autocast", "float32")))
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        export(model, path)
        for layer, values in matrices_in(path, model).items():
            used = used_by(layer)
            assert torch.equal(used, values.to(used.dtype))
        assert all(gradient.any() for gradient in gradients_of(model))
    kinds = {name: held.tensor_type.name for name, held in tensors_of(path).items() if held.tensor_type.name != "F32"}
    assert [kinds.pop(gguf_name(name)) for name in (EMBEDDING, HEAD)] == ["Q8_0", "Q8_0"]
    assert set(kinds.values()) == {quant.upper()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_runs_as_it_was_trained(tmp_path, path, device, kind):
    model = train(prepare(model_in(tmp_path / "model", kind).to(device), "q4_0"))
    export(model, path)
    assert all(torch.equal(used_by(layer), values) for layer, values in matrices_in(path, model).items())
    loaded, trained = pentode.load(path, device=device, dtype="float32"), output_of(model)
    if kind == "headless":
        trained = trained @ model.shared.rounded_weight().T / 8
    ran = loaded.encode([SOURCE])[0] if "encoder" in kind else loaded.logits(SOURCE, TARGET)
    assert (ran - trained).norm() < 0.04 * trained.norm()  # its matmuls round their input to 8 bits


def test_an_untrained_model_gives_the_file_of_the_quantize_command(model, tmp_path, path, run):
    add_word_tokenizer(tmp_path / "model", 70)
    export(prepare(model, "q4_0"), path)
    assert run("quantize", tmp_path / "model", tmp_path / "plain.gguf", "--quant=q4_0")[0] == 0
    assert path.read_bytes() == (tmp_path / "plain.gguf").read_bytes()


def test_exporting_leaves_trained_weights_alone(tmp_path, path):
    """They lie in a private mapping of their file, whose pages `pentode quantize` would drop."""
    model = train(prepare(model_in(tmp_path / "model", vocab_size=512), "q4_0"))
    before = copy.deepcopy(model.state_dict())
    export(model, path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_gradients_are_those_at_the_rounded_weights(tmp_path, path, device, kind):
    stock = model_in(tmp_path / "model", kind).to(device)
    model = prepare(copy.deepcopy(stock), "q4_0")
    export(model, path)
    twins = dict(zip(model.modules(), stock.modules(), strict=True))
    for layer, values in matrices_in(path, model).items():
        twins[layer].weight.data.copy_(values)
    torch.testing.assert_close(gradients_of(model), gradients_of(stock))


def test_only_the_instance_changes_and_not_its_state(model, tmp_path, device):
    stock, parameters = copy.deepcopy(model.to(device)), list(model.parameters())
    exact = output_of(stock)
    assert prepare(model, "q4_0") is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert torch.equal(output_of(stock), exact)

    model.save_pretrained(tmp_path / "saved")
    loaded = type(model).from_pretrained(tmp_path / "saved", attn_implementation="eager").to(device)
    assert torch.equal(output_of(loaded), exact)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), prepare(loaded, "q4_0")):
        assert torch.equal(output_of(other), output_of(model))
        assert not torch.allclose(output_of(other), exact, atol=0.01)


def test_gradient_checkpointing_and_compiling(tmp_path, path, device):
    model = prepare(model_in(tmp_path / "model", "encoder", num_layers=1, dropout_rate=0.0).to(device), "q4_0").train()
    expected, ids = gradients_of(model), torch.tensor([SOURCE], device=device)
    model.zero_grad()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(ids)[0].square().mean().backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected)
    export(compiled, path)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients_of(model), expected)


def test_a_resumed_trainer_writes_the_same_file(tmp_path, device):
    def trained(name, resume=None):
        model = prepare(model_in(tmp_path / "model"), "q4_0")
        settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": device == "cpu"}
        arguments = transformers.Seq2SeqTrainingArguments(tmp_path / name, **settings)
        data = [{"input_ids": [i, *SOURCE], "labels": [i, *TARGET]} for i in range(3, 35)]
        transformers.Seq2SeqTrainer(model, arguments, train_dataset=data).train(resume)
        export(model, tmp_path / f"{name}.gguf")
        return (tmp_path / f"{name}.gguf").read_bytes()

    assert trained("whole") == trained("resumed", str(tmp_path / "whole" / "checkpoint-2"))


@pytest.mark.parametrize("form", ["object", "core", "folder", "default"])
def test_each_form_of_tokenizer(model, tmp_path, path, run, form):
    folder = add_word_tokenizer(tmp_path / "model" if form == "default" else tmp_path, 70)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    given = {"object": tokenizer, "core": tokenizer.backend_tokenizer, "folder": folder, "default": None}[form]
    export(prepare(model, "q4_0"), path, tokenizer=given)
    assert tokenizer.backend_tokenizer.truncation
    assert pentode.load(path, device="cpu").tokenize(" ".join(["w5"] * 9)) == [5] * 9 + [2]
    assert run("generate", path, "w5 w6", "--max-new-tokens=2", "--device=cpu")[0] == 0


def test_a_tokenizer_in_python_and_none_at_all(tmp_path, path, caplog):
    model, tokenizer = prepare(model_in(tmp_path / "model", vocab_size=384), "q8_0"), transformers.ByT5Tokenizer()
    export(model, path, tokenizer=tokenizer)
    assert pentode.load(path, device="cpu").tokenize("né") == tokenizer.encode("né")
    export(model, path)
    assert "Writing no tokenizer" in caplog.text


def test_preparing_again_changes_the_format_and_takes_in_new_layers(model, path):
    prepare(prepare(model, "q4_0"), "q8_0").resize_token_embeddings(80, mean_resizing=False)
    model.lm_head = Linear(64, 80, bias=False)
    with pytest.raises(PentodeError, match="prepare again"):
        export(model, path)
    export(prepare(model, "q8_0"), path)
    assert {tensor.tensor_type.name for tensor in tensors_of(path).values()} == {"Q8_0", "F32"}
    assert all(torch.equal(used_by(layer), values) for layer, values in matrices_in(path, model).items())


def test_rows_that_are_not_whole_blocks_stay_float(tmp_path, path):
    model = prepare(model_in(tmp_path / "model", d_ff=40), "q4_0")
    export(model, path)
    assert type(model.encoder.block[0].layer[1].DenseReluDense.wo) is Linear
    assert all(torch.equal(used_by(layer), values) for layer, values in matrices_in(path, model).items())
    with pytest.raises(PentodeError, match="no matrix"):
        prepare(model_in(tmp_path / "narrow", d_ff=40, d_model=24, d_kv=8), "q4_0")


def test_prepare_refuses_what_no_file_could_hold(model):
    packed, hooked = copy.deepcopy(model), copy.deepcopy(model)
    packed.lm_head = pentode.nn.QuantizedLinear.from_linear(packed.lm_head)
    hooked.lm_head.forward = hooked.lm_head.forward
    bert = transformers.BertConfig(vocab_size=8, hidden_size=32, num_hidden_layers=0, num_attention_heads=1)
    for given, quant, message in [
        (model, "q4_k", "choose q4_0 or q8_0"),
        (model, None, "named by a string"),
        ("t5-small", "q4_0", "not str"),
        (transformers.BertModel(bert), "q4_0", "'bert', and Pentode runs"),
        (transformers.T5ForQuestionAnswering(model.config), "q4_0", "Unexpected: qa_outputs"),
        (hooked, "q4_0", "forward replaced"),
        (packed, "q4_0", "lm_head.weight is in a QuantizedLinear"),
    ]:
        with pytest.raises(PentodeError, match=message):
            prepare(given, quant)
    assert type(packed.shared) is Embedding


def test_adapters_must_be_merged(model, path):
    import peft

    adapted = peft.get_peft_model(prepare(model, "q4_0"), peft.LoraConfig(target_modules=["q"]))
    for refused in (lambda: prepare(adapted, "q4_0"), lambda: export(adapted, path)):
        with pytest.raises(PentodeError, match="merge_and_unload"):
            refused()
    export(adapted.merge_and_unload(), path)


def test_a_refused_export_leaves_the_old_file(model, tmp_path, path):
    def refuses(message, model=model, path=path, **options):
        with pytest.raises(PentodeError, match=message):
            export(model, path, **options)

    path.write_bytes(b"old")
    refuses(r"not prepared: call pentode\.qat\.prepare")
    prepare(model, "q4_0")
    refuses(r"must end in \.gguf", path=tmp_path / "out.bin")
    refuses("tokenizer must be", tokenizer=3)
    refuses("has no tokenizer", tokenizer=tmp_path)
    refuses("has no values", model=copy.deepcopy(model).to("meta"))
    for value in (torch.nan, torch.inf, 1e9):
        model.decoder.block[1].layer[0].SelfAttention.v.weight.data[3, 3] = value
        refuses(r"SelfAttention\.v\.weight holds NaN, infinity or values too large")
        assert not output_of(model).isfinite().all()  # so training shows it too
    assert path.read_bytes() == b"old"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model", "out.gguf"]


@pytest.mark.parametrize("kind", ["tied", "untied"])
@pytest.mark.parametrize("is_accelerated_first", [True, False])
def test_with_accelerate_in_either_order(tmp_path, path, device, kind, is_accelerated_first):
    stock = model_in(tmp_path / "model", kind, dropout_rate=0.0).to(device).train()
    both = copy.deepcopy(stock)
    both = prepare(accelerate(both), "q4_0") if is_accelerated_first else accelerate(prepare(both, "q4_0"))
    batch = batch_of(device)
    assert_all_close(loss_and_gradients(both, batch), loss_and_gradients(prepare(stock, "q4_0"), batch))
    export(stock, path)
    export(both, tmp_path / "both.gguf")
    assert path.read_bytes() == (tmp_path / "both.gguf").read_bytes()
    with pytest.raises(PentodeError, match="cannot be rounded"):
        export(accelerate(both, "q4_0"), path)
