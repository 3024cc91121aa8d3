"""Text in and out of BART and the families like it, with their own settings and languages, against transformers."""

import json
from functools import cache

import pytest
import torch
import transformers
from support.family_tokenizers import LANGUAGES, languages_of, with_code, write_checkpoint, write_json
from support.rig import assert_close

import pentode
from pentode.core.errors import ArgumentError

TEXTS = ["the house is Wonderful", "naïve", "12.5% is the ﬁne house ① the the 猫"]
KINDS = [kind for kind in LANGUAGES if kind != "nllb-legacy"]
MULTILINGUAL = "nllb", "mbart25"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Pentode's model, and then transformers' with its tokenizer."""

    @cache
    def saved(kind, device="cpu"):
        theirs = write_checkpoint(folder := tmp_path_factory.mktemp(kind), kind)
        return pentode.load(folder, device=device, dtype="float32"), *theirs

    return saved


def naming_the_target(kind, tokenizer):
    """As transformers is told it."""
    source, target = LANGUAGES[kind]
    if source is None:
        return {}
    token = tokenizer.convert_tokens_to_ids(f"__{target}__" if kind == "m2m100" else target)
    return {"decoder_start_token_id" if kind == "mbart25" else "forced_bos_token_id": token}


def generated(kind, reference, tokenizer, text, **options):
    inputs = tokenizer(with_code(kind, [text]), return_tensors="pt")
    options = naming_the_target(kind, tokenizer) | options
    return reference.generate(**inputs, **options, return_dict_in_generate=True, output_scores=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_checkpoints_settings_give_transformers_answers(saved, device, kind):
    model, reference, tokenizer = saved(kind, device)
    for options in ({}, {"num_beams": 1 if reference.generation_config.num_beams else 2, "max_new_tokens": 7}):
        for text, ours in zip(TEXTS, model.generate(TEXTS, **languages_of(kind), **options), strict=True):
            theirs = generated(kind, reference, tokenizer, text, **options)
            assert ours.ids == theirs.sequences[0, 1:].tolist()
            assert ours.text == tokenizer.decode(theirs.sequences[0], skip_special_tokens=True)
            if hasattr(theirs, "sequences_scores"):
                assert ours.score == pytest.approx(theirs.sequences_scores.item(), abs=1e-4)


@pytest.mark.parametrize("kind", ["bart", "marian-many", "marian-separate", "m2m100", "mbart25", "mbart50"])
def test_a_target_is_scored_as_transformers_scores_labels(saved, kind):
    model, reference, tokenizer = saved(kind)
    for text, target, ours in zip(
        TEXTS, TEXTS[::-1], model.score(TEXTS, TEXTS[::-1], **languages_of(kind)), strict=True
    ):
        batch = tokenizer(with_code(kind, [text]), text_target=[target], return_tensors="pt")
        wanted = reference(**batch).logits[0].log_softmax(-1).gather(1, batch.labels.T)[:, 0]
        assert_close(ours, wanted, 2e-5)
        assert_close(model.score(batch.input_ids, batch.labels)[0], wanted, 2e-5)


@pytest.mark.parametrize("kind", ["bart", "marian-separate", *MULTILINGUAL])
def test_a_prefix_choices_and_labels_are_targets(saved, kind):
    (model, reference, tokenizer), languages = saved(kind), languages_of(kind)
    ids = tokenizer(text_target="the house", add_special_tokens=False).input_ids
    start = generated(kind, reference, tokenizer, "", max_new_tokens=2).sequences[0, : 1 + (kind in ("bart", "nllb"))]
    lead = torch.tensor([[*start, *ids]])
    wanted = generated(kind, reference, tokenizer, TEXTS[0], decoder_input_ids=lead).sequences[0, 1:].tolist()
    assert model.generate(TEXTS[0], prefix="the house", **languages)[0].ids == wanted
    if kind != "marian-separate":
        assert model.generate(TEXTS[0], prefix=lead[0, kind == "mbart25" :], **languages)[0].ids == wanted

    labels = ["the house", "is", "naïve"]
    chosen = model.generate(TEXTS[0], choices=labels, num_beams=3, num_return_sequences=3, **languages)
    scores = {x.text: sum(x.logprobs) for x in chosen}
    by_token = model.score(TEXTS[0], labels, **languages)
    sums = torch.stack([x[: len(x) - (kind == "mbart25")].sum() for x in by_token])  # less the language at its end
    assert_close(torch.tensor([scores[label] for label in labels]), sums, 2e-5)
    wanted = torch.stack([x.sum() for x in by_token]).softmax(0)
    assert_close(model.classify(TEXTS[0], labels, **languages)[0], wanted, 1e-4)


def test_marians_renormalized_logits_do_not_skew_choices(saved):
    model, choices = saved("marian")[0], ["the house", "the", "is the house", "is", "naïve", "house is"]
    wanted = sorted(zip((x.sum().item() for x in model.score(TEXTS[0], choices)), choices, strict=True), reverse=True)
    got = model.generate(TEXTS[0], choices=choices, num_beams=6, num_return_sequences=6)
    assert [(x.score, x.text) for x in got] == [(pytest.approx(score, abs=1e-4), text) for score, text in wanted]


@pytest.mark.parametrize("languages", [{}, {"target_lang": "por_BR"}])
def test_marians_code_in_a_text_holds_for_its_parts(saved, languages):
    model, options = saved("marian-many")[0], {"min_new_tokens": 2, "max_new_tokens": 3}
    (whole,) = model.generate(">>spa<< the\nhouse\n>>fra<< is\nthe", split="lines", **options, **languages)
    parts = model.generate([">>spa<< the", ">>spa<< house", ">>fra<< is", ">>fra<< the"], **options)
    assert whole.logprobs == pytest.approx([x for part in parts for x in part.logprobs], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("nllb", ["source or target  ace_Arab, deu_Latn, eng_Latn, fra_Latn, zho_Hans"]),
        ("marian-many", ["source_lang       en", "target_lang       fra, por_BR, spa"]),
    ],
)
def test_inspect_lists_the_languages(run, tmp_path, kind, lines):
    write_checkpoint(tmp_path, kind)
    assert "\n  ".join(["languages", *lines]) in run("inspect", tmp_path)[1]


@pytest.mark.parametrize("kind", ["bart", *MULTILINGUAL])
def test_rank_reads_its_labels_after_a_forced_token(saved, kind):
    (model, reference, tokenizer), labels = saved(kind), [[10], [11]]
    start = generated(kind, reference, tokenizer, "", max_new_tokens=2).sequences[:, : 1 + (kind != "mbart25")]
    logits = reference(**tokenizer("is naïve", return_tensors="pt"), decoder_input_ids=start).logits[0, -1]
    (got,) = model.rank("is", "naïve", template="{query} {document}", labels=labels, **languages_of(kind))
    assert got.score == pytest.approx(logits[[10, 11]].log_softmax(0)[0].item(), abs=1e-4)


@pytest.mark.parametrize("kind", MULTILINGUAL)
def test_requests_in_different_languages_share_a_batch(saved, device, kind):
    model, reference, tokenizer = saved(kind, device)
    source, target = LANGUAGES[kind]
    options = {"source_lang": source, "num_beams": 1, "repetition_penalty": 1.5}
    ids = tokenizer(TEXTS[0]).input_ids
    requests = [model.submit(TEXTS[0], target_lang=x, **options) for x in (target, source, target)]
    plain = model.submit(ids, **options)
    first, second, third = (request.result()[0].ids for request in requests)
    del options["source_lang"]
    assert first == third == generated(kind, reference, tokenizer, TEXTS[0], **options).sequences[0, 1:].tolist()
    assert second != first
    assert plain.result()[0].ids == reference.generate(torch.tensor([ids]), **options)[0, 1:].tolist()
    assert model.generate(ids, **naming_the_target(kind, tokenizer), **options)[0].ids == first


@pytest.mark.parametrize("kind", MULTILINGUAL)
def test_text_needs_its_languages_unless_the_checkpoint_has_a_target(tmp_path, kind):
    (_, tokenizer), (source, target) = write_checkpoint(tmp_path, kind), LANGUAGES[kind]
    model, named = pentode.load(tmp_path, device="cpu"), naming_the_target(kind, tokenizer)
    for call, message in (
        (lambda: model.generate("the", source_lang=source), "target_lang is missing"),
        (lambda: model.stream("the", target_lang=target), "source_lang is missing"),
        (lambda: model.score("the", "is", source_lang=source), "target_lang is missing"),
        (lambda: model.embed("the"), "source_lang is missing"),
        (lambda: model.tokenize("the"), "source_lang is missing"),
        (lambda: model.generate([5, 2], target_lang="French"), f"did you mean {target}"),
        (lambda: model.generate("the", target_lang=target, **named), "give one of them"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call()
    ids = tokenizer("the").input_ids
    assert model.tokenize("the", source_lang=source) == ids
    assert torch.equal(model.embed("the", source_lang=source), model.embed(ids))
    assert torch.equal(model.encode("the", source_lang=source), model.encode(ids))

    settings = json.loads((tmp_path / "generation_config.json").read_text())
    write_json(tmp_path, generation_config=settings | named)
    own = pentode.load(tmp_path, device="cpu")
    for method, texts in (("generate", ["the"]), ("score", ["the", "is"])):
        for given, meant in ((None, target), (source, source)):
            got = getattr(own, method)(*texts, source_lang=source, target_lang=given)
            assert repr(got) == repr(getattr(model, method)(*texts, source_lang=source, target_lang=meant))


def test_nothing_runs_past_the_table_of_positions(saved):
    model, long = saved("bart")[0], [0, *[7] * 95, 2]
    for call, message in (
        (lambda: model.generate(long), "has 97 tokens and the limit is 96: .* max_input_tokens=96"),
        (lambda: model.encode(long), "the limit is 96: shorten it"),
        (lambda: model.score("the", long), "target has 97 tokens and the limit is 96"),
        (lambda: model.generate("the", max_new_tokens=97), "max_new_tokens can be at most 96"),
        (lambda: model.generate("the", max_new_tokens=2, prefix=long[:96]), "leaves no room"),
        (lambda: model.generate("the", choices=["the " * 99]), "the limit is 96"),
    ):
        with pytest.raises(ArgumentError, match=message):
            call()
    assert model.generate(long, max_input_tokens=96)[0].ids == model.generate([*long[:95], 2])[0].ids
    (answer,) = model.generate("the", prefix=long[:90], min_new_tokens=20, max_new_tokens=20)
    assert (len(answer.ids), answer.finish_reason) == (96, "length")


def test_the_default_length_yields_to_the_positions(tmp_path):
    write_checkpoint(tmp_path, "pegasus")
    model = pentode.load(tmp_path, device="cpu", generation_config={"suppress_tokens": [1]})
    assert len(model.generate("the")[0].ids) == 96


@pytest.mark.parametrize("kind", ["marian-many", "m2m100", "mbart25"])
def test_a_gguf_keeps_the_languages_and_the_settings(saved, tmp_path, kind):
    (model := saved(kind)[0]).save(path := tmp_path / "saved.gguf")
    got, wanted = (x.generate(TEXTS, **languages_of(kind)) for x in (pentode.load(path, device="cpu"), model))
    assert [(x.ids, x.text) for x in got] == [(x.ids, x.text) for x in wanted]


def test_an_old_bart_config_forces_its_first_token(saved, tmp_path):
    write_checkpoint(tmp_path, "bart")
    settings = json.loads((path := tmp_path / "generation_config.json").read_text())
    path.unlink()
    settings |= {"forced_bos_token_id": None, "force_bos_token_to_be_generated": True}
    write_json(tmp_path, config=json.loads((tmp_path / "config.json").read_text()) | settings)
    assert pentode.load(tmp_path, device="cpu").generate(TEXTS) == saved("bart")[0].generate(TEXTS)


@pytest.mark.parametrize("kind", ["bart", "marian-many", "mbart25"])
def test_a_stream_joins_to_the_answer(saved, kind):
    model = saved(kind)[0]
    for seed in range(8):
        options = {"do_sample": True, "seed": seed, "temperature": 3.0, "top_k": 0} | languages_of(kind)
        assert "".join(model.stream("the", **options)) == model.generate("the", num_beams=1, **options)[0].text


@pytest.mark.parametrize(("stop", "text"), [("猫", " the 🙂"), (" the", ""), ("🙂猫 is", " the ")])
def test_a_stop_string_among_a_bpes_bytes(saved, stop, text):
    model, _, tokenizer = saved("bart")
    ids = tokenizer(" the 🙂猫 is the house").input_ids
    options = {"prefix_allowed_tokens_fn": lambda _, seen: [ids[len(seen) - 1]], "stop": stop, "max_length": 40}
    options |= {"no_repeat_ngram_size": 0}
    (answer,) = model.generate("the", num_beams=1, **options)
    assert answer.text == "".join(model.stream("the", **options)) == text
    assert tokenizer.decode(answer.ids, skip_special_tokens=True) == text + stop


@pytest.mark.parametrize("kind", ["bart", "mbart25", "mbart50"])
def test_an_nli_head_is_zero_shot(tmp_path, device, kind):
    names = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}, "label2id": {"entailment": 2}}
    reference, tokenizer = write_checkpoint(tmp_path, kind, "ForSequenceClassification", **names)
    pipeline = transformers.pipeline("zero-shot-classification", reference, tokenizer=tokenizer, device="cpu")
    model = pentode.load(tmp_path, device=device, dtype="float32")
    options = {"hypothesis_template": "is {}", "source_lang": LANGUAGES[kind][0]}
    for labels in (["the house", "naïve", "Wonderful"], ["naïve"]):
        results = pipeline(TEXTS, labels, hypothesis_template="is {}")
        wanted = [[x["scores"][x["labels"].index(label)] for label in labels] for x in results]
        assert_close(model.classify(TEXTS, labels, **options).cpu(), torch.tensor(wanted), 5e-5)
    cut = tokenizer(TEXTS[2], "is naïve", truncation="only_first", max_length=18, return_tensors="pt")
    wanted = reference(cut.input_ids).logits[:, [2, 0]].softmax(1)[:, :1]
    assert_close(model.classify(TEXTS[2], ["naïve"], max_input_tokens=18, **options).cpu(), wanted, 5e-5)


@pytest.mark.hub
def test_bart_base_fills_a_mask_as_in_transformers():
    name, texts = "facebook/bart-base", ["The ferry leaves the <mask> at nine.", "Café 猫 🙂\n costs  €4 <mask>"]
    model, tokenizer = pentode.load(name, device="cpu"), transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    wanted = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**batch, max_new_tokens=20)
    got = model.generate(texts, max_new_tokens=20)
    assert [x.text for x in got] == tokenizer.batch_decode(wanted, skip_special_tokens=True)
