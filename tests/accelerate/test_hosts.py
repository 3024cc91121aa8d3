"""What transformers, PEFT and PyTorch do with a model keeps working, and nothing but that model changes."""

import copy
import inspect
import pickle
import types

import pytest
import torch
from support.rig import assert_close
from support.training import (
    assert_all_close,
    batch_of,
    loss_and_gradients,
    nodes_of,
    small_model,
    stock_and_accelerated,
)

import pentode


def is_accelerated(model):
    return "head_lossBackward" in nodes_of(model(**batch_of()).loss)


def notices(caplog):
    return [record.message for record in caplog.records if record.name == "pentode" and "leaves" in record.message]


def test_only_that_model_changes_and_it_looks_the_same(tmp_path):
    stock, ours = small_model(), small_model()
    parameters, source = list(ours.parameters()), inspect.getmodule(type(stock))
    methods = {name: dict(vars(cls)) for name, cls in vars(source).items() if name.startswith("T5")}
    assert pentode.accelerate(pentode.accelerate(ours)) is ours
    assert is_accelerated(ours)
    assert not is_accelerated(stock)
    assert {name: dict(vars(cls)) for name, cls in vars(source).items() if name.startswith("T5")} == methods
    assert all(a is b for a, b in zip(ours.parameters(), parameters, strict=True))
    assert (repr(ours), inspect.signature(ours.forward)) == (repr(stock), inspect.signature(stock.forward))
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_has_its_own_weights(clone):
    stock, ours = stock_and_accelerated()
    copied = clone(ours)
    ours.requires_grad_(False).shared.weight.zero_()
    assert is_accelerated(copied)
    assert_all_close(loss_and_gradients(copied, batch_of()), loss_and_gradients(stock, batch_of()))


@pytest.mark.parametrize("family", ["T5", "UMT5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_generate(device, family, options, caplog):
    batch = {name: x for name, x in batch_of(device).items() if name != "labels"}
    settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    models = stock_and_accelerated(family, device=device, is_tied=False)
    wanted, got = (model.eval().generate(**batch, **settings, **options) for model in models)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_close(torch.stack(got.logits), torch.stack(wanted.logits), 1e-4)
    assert notices(caplog) == []


def test_hidden_states_and_given_embeddings():
    batch, outputs = batch_of(), []
    for model in stock_and_accelerated():
        embeddings = model.shared(batch["input_ids"])
        outputs.append(model(**batch | {"input_ids": None}, inputs_embeds=embeddings, output_hidden_states=True))
    for name in ("encoder_hidden_states", "decoder_hidden_states"):
        assert_close(torch.stack(outputs[1][name]), torch.stack(outputs[0][name]), 1e-5)
    assert "AttentionSublayerBackward" in nodes_of(outputs[1].loss)


def dense_mask(batch):
    return {"decoder_attention_mask": torch.randn(3, 1, 12, 12, generator=torch.Generator().manual_seed(0))}


@pytest.mark.parametrize(
    ("fields", "extra", "reason"),
    [
        ({}, lambda batch: {"output_attentions": True}, "output_attentions"),
        ({}, lambda batch: {"use_cache": True}, "pass use_cache=False"),
        ({}, dense_mask, "mask is not"),
        ({"d_kv": 130}, lambda batch: {}, "wider than 128"),
        ({"feed_forward_proj": "gated-mish"}, lambda batch: {}, "activation"),
    ],
)
def test_what_it_cannot_serve_takes_the_stock_path_and_says_so_once(fields, extra, reason, caplog):
    (stock, ours), batch = stock_and_accelerated(**fields), batch_of()
    batch |= extra(batch)
    assert_all_close(loss_and_gradients(ours, batch), loss_and_gradients(stock, batch))
    got, wanted = ours(**batch), stock(**batch)
    assert [name for name in wanted if name not in got and name not in ("cache", "past_key_values")] == []
    if "output_attentions" in batch:
        assert_close(torch.stack(got.cross_attentions), torch.stack(wanted.cross_attentions), 1e-5)
    (notice,) = notices(caplog)
    assert reason in notice


def test_float64_is_left_whole_to_transformers(caplog):
    stock, ours = (model.double() for model in stock_and_accelerated())
    assert_all_close(loss_and_gradients(ours, batch_of()), loss_and_gradients(stock, batch_of()), 1e-12)
    assert "float64" in "".join(notices(caplog))


@pytest.mark.parametrize("name", ["SelfAttention", "SelfAttention.k", "layer_norm", "dropout", "act", "wo", "lm_head"])
def test_a_hook_on_any_module_is_heeded(name):
    def doubled(module, inputs, output):
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    stock, ours = stock_and_accelerated()
    for path, module in [*stock.named_modules(), *ours.named_modules()]:
        if path.endswith(name):
            module.register_forward_hook(doubled)
    assert_all_close(loss_and_gradients(ours, batch_of()), loss_and_gradients(stock, batch_of()))


def test_a_model_with_a_device_maps_hooks(tmp_path):
    (stock := small_model().eval()).save_pretrained(tmp_path)
    parts = [f"{stack}.{part}" for stack in ("encoder", "decoder") for part, _ in stock.encoder.named_children()]
    places = {name: "disk" if name.endswith("block") else "cpu" for name in ["shared", "lm_head", *parts]}
    ours = pentode.accelerate(
        type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    )
    output = ours(**batch_of())
    assert_close(output.logits, stock(**batch_of()).logits, 1e-5)
    assert "relative_attentionBackward" in nodes_of(output.loss)


def test_a_subclass_keeps_its_own_forward(caplog):
    stock = small_model()

    class Doubled(type(stock)):
        def forward(self, **batch):
            return 2 * super().forward(**batch).loss

    ours = copy.deepcopy(stock)
    ours.__class__ = Doubled
    loss = pentode.accelerate(ours)(**batch_of())
    assert_close(loss, 2 * stock(**batch_of()).loss, 1e-5)
    assert "AttentionSublayerBackward" in nodes_of(loss)
    assert "Doubled has a forward method" in notices(caplog)[0]


def test_attention_that_is_scaled_or_is_the_users_own(caplog):
    import transformers

    def mean_of_values(module, q, k, v, *args, **kwargs):
        return (v.mean(2, keepdim=True) + q).transpose(1, 2), None

    transformers.AttentionInterface.register("mean of values", mean_of_values)
    for fields in ({}, {"attn_implementation": "mean of values"}):
        stock, ours = stock_and_accelerated(**fields)
        for module in (*stock.modules(), *ours.modules()):
            module.scaling = 0.25
        assert_all_close(loss_and_gradients(ours, batch_of()), loss_and_gradients(stock, batch_of()))
    assert ["mean of values" in notice for notice in notices(caplog)] == [True]


@pytest.mark.parametrize("method", ["compute_bias", "_relative_position_bucket"])
def test_another_position_bias_is_refused(method):
    model = small_model()
    attention = model.encoder.block[0].layer[0].SelfAttention
    attention.__class__ = type("Stretched", (type(attention),), {method: lambda *args, **kwargs: 0})
    with pytest.raises(pentode.PentodeError, match="methods of its own"):
        pentode.accelerate(model)


def test_a_model_that_a_trainer_has_wrapped_before(caplog):
    wrapped, restored = small_model(), small_model()
    wrapped.forward = types.MethodType(torch.autocast("cpu")(type(wrapped).forward), wrapped)
    restored.forward = restored.forward
    assert is_accelerated(pentode.accelerate(restored))
    assert not is_accelerated(pentode.accelerate(wrapped))
    assert "has a forward method of its own" in notices(caplog)[0]


def test_refusals_change_nothing():
    with pytest.raises(TypeError, match="not str"):
        pentode.accelerate("google/flan-t5-base")
    with pytest.raises(pentode.PentodeError, match="this Linear holds none"):
        pentode.accelerate(torch.nn.Linear(2, 2))
    model = small_model()
    with pytest.raises(pentode.PentodeError, match="q4_0"):
        pentode.accelerate(model, quant="nf4")
    attention = model.decoder.block[1].layer[0].SelfAttention
    attention.forward = lambda *args, **kwargs: type(attention).forward(attention, *args, **kwargs)
    with pytest.raises(pentode.PentodeError, match=r"decoder\.block\.1\.layer\.0\.SelfAttention has methods"):
        pentode.accelerate(model, quant="q4_0")
    assert not is_accelerated(model)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    "options", [{}, {"bf16": True, "gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}]
)
def test_seq2seq_trainer(tmp_path, options):
    import transformers

    rows = [
        dict(zip(batch, row, strict=True), unused=0)
        for batch in [batch_of(size=8)]
        for row in zip(*batch.values(), strict=True)
    ]
    results = []
    for model in stock_and_accelerated():
        settings = {
            "max_steps": 4,
            "per_device_train_batch_size": 2,
            "optim": "sgd",
            "learning_rate": 0.1,
            "use_cpu": True,
        }
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path, **settings, **options, predict_with_generate=True, disable_tqdm=True
        )

        def collate(rows, model=model):
            batch = transformers.default_data_collator(rows)
            return batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])}

        trainer = transformers.Seq2SeqTrainer(model, arguments, collate, rows)
        before = model.shared.weight.detach().clone()
        trainer.train()
        results.append((model.shared.weight - before, trainer.predict(rows, max_new_tokens=3)))
    (their_change, theirs), (change, ours) = results
    assert_close(change, their_change, 0.05 if options else 1e-3)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=5e-3)
    assert options or (ours.predictions == theirs.predictions).all()
