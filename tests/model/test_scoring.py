"""`score`, `rank` and `classify`, against transformers."""

import pytest
import torch
import transformers
from support.checkpoints import add_word_tokenizer, random_t5
from support.rig import assert_close

import pentode
from pentode.runtime.engine.head import SlabHead
from pentode.runtime.engine.passes import Passes
from pentode.runtime.engine.request import Request, Score, Source

IDS = {"eos_token_id": 2, "pad_token_id": 1, "vocab_size": 96}
TEXTS = ["w5 w9 w33", "w40 w41 w7 w7 w7 w20 w63 w12", "w66"]
LABELS = ["w4", "w4 w8 w9", "w60 w3", "w7"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    reference = random_t5(folder := tmp_path_factory.mktemp("t5"), **IDS)
    return add_word_tokenizer(folder), reference


@pytest.fixture
def model(saved, device):
    return pentode.load(saved[0], device=device, dtype="float32")


@pytest.fixture
def theirs(saved, model):
    def logprobs(text, target):
        source, ids = (torch.tensor([model.tokenize(x)]) for x in (text, target))
        return saved[1](source, labels=ids).logits[0].log_softmax(-1).gather(1, ids.T)[:, 0]

    return logprobs


@pytest.fixture
def encoded(monkeypatch):
    """The ids of every source that the encoder is given."""
    seen, run = [], Passes._encoded
    monkeypatch.setattr(
        Passes, "_encoded", lambda self, sources: seen.extend(x.ids for x in sources) or run(self, sources)
    )
    return seen


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [(TEXTS, LABELS[1]), (TEXTS[0], LABELS), (TEXTS * 2, [*LABELS, *LABELS[:2]]), ([], "w4"), ("w4", [])],
)
def test_score_pairs_one_with_many_and_encodes_each_input_once(model, theirs, encoded, inputs, targets):
    scores = model.score(inputs, targets)
    inputs, targets = ([x] * len(scores) if isinstance(x, str) else x for x in (inputs, targets))
    for got, text, target in zip(scores, inputs, targets, strict=True):
        assert_close(got.cpu(), theirs(text, target), 2e-5)
    assert sorted(encoded) == sorted(map(model.tokenize, set(inputs)))


def test_many_targets_take_turns_with_other_requests_and_few_rows_of_logits(model, theirs, encoded, monkeypatch):
    monkeypatch.setattr(model._network.backend, "encoder_rows", 50)
    monkeypatch.setattr(model._network.backend, "max_slots", 7)
    heights, log_softmax, scored = [], SlabHead._log_softmax, Passes._scored
    monkeypatch.setattr(SlabHead, "_log_softmax", lambda self, x: heights.append(len(x)) or log_softmax(self, x))
    targets, others = [f"w{3 + n % 80} w{3 + n // 80} w5" for n in range(300)], []

    def with_an_arrival(self, own, items):
        if not others:  # of the same shape as the wide one's source
            others.append(
                model._frontend.loop.submit(request := Request([Score(Source([8, 8, 8, 2]), [[4, 2]])])) or request
            )
        others.append(others[0].future.done())
        return scored(self, own, items)

    monkeypatch.setattr(Passes, "_scored", with_an_arrival)
    scores = model.score(TEXTS[0], targets)
    for n in (0, 11, 150, 299):
        assert_close(scores[n].cpu(), theirs(TEXTS[0], targets[n]), 2e-5)
    assert (len(encoded), max(heights)) == (2, 7)
    assert others.index(True) < 6 < len(others)


def test_classify_is_the_softmax_of_each_labels_score(model, theirs, encoded):
    got = model.classify(TEXTS, LABELS, template="w10 {} w11")
    wanted = torch.tensor([[theirs(f"w10 {text} w11", label).sum() for label in LABELS] for text in TEXTS])
    assert_close(got.cpu().log(), wanted.log_softmax(1), 2e-5)
    assert (len(encoded), model.labels, model.classify([], LABELS).shape) == (3, None, (0, 4))


def test_rank_gives_monot5s_scores(model, theirs):
    options = {"template": "w10 {query} w11 {document} w12", "labels": ["w4 w5", "w60"]}
    firsts = torch.tensor([[theirs(f"w10 w3 w11 {text} w12", x)[0] for x in options["labels"]] for text in TEXTS])
    wanted = firsts.log_softmax(1)[:, 0]
    ranking = model.rank("w3", TEXTS, **options)
    assert [index for index, _ in ranking] == wanted.argsort(descending=True).tolist()
    assert [x.score for x in ranking] == pytest.approx(wanted.sort(descending=True).values.tolist(), abs=2e-5)
    assert model.rank("w3", iter(TEXTS), top_k=2, **options) == ranking[:2]
    assert model.rank("w3", [], **options) == []


def test_rank_cuts_the_document_and_never_its_template(model, encoded, caplog):
    options = {"template": "w10 {query} w11 {document} w12 w13", "labels": ["w4", "w60"]}
    model.rank("w3", ["w20 w21 w22 w23 w24", "w30 w31", "w40 " * 10**6], max_input_tokens=8, **options)
    assert sorted(encoded) == [[10, 3, 11, *kept, 12, 13, 2] for kept in ([20, 21], [30, 31], [40, 40])]
    assert "2 of 3 inputs were cut to max_input_tokens (8)" in caplog.text
    with pytest.raises(
        pentode.PentodeError, match="document 0 cannot be cut to 6 tokens: the rest of its prompt has 6"
    ):
        model.rank("w3", ["w20"], max_input_tokens=6, **options)


def test_a_text_that_a_template_repeats_is_cut_in_each_place(model, encoded):
    model.classify(["w20 w21 w22 w23"], LABELS, template="w10 {} w11 {} w12", max_input_tokens=8)
    assert encoded == [[10, 20, 21, 11, 20, 21, 12, 2]]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda m: m.classify(TEXTS), "no classification head, so classify needs labels"),
        (lambda m: m.classify(TEXTS, []), "labels is empty"),
        (lambda m: m.classify(TEXTS, "w4"), "labels must be a list"),
        (lambda m: m.classify(TEXTS, ["w50 é", "w50 ü"]), "cannot tell the labels"),
        (lambda m: m.classify(TEXTS, ["w4", "东京"]), "cannot write '东京'"),
        (lambda m: m.classify(TEXTS, [[96]]), "label 0 holds id 96"),
        (lambda m: m.classify(TEXTS, LABELS, hypothesis_template="{}"), "for an NLI head"),
        (lambda m: m.classify(TEXTS, lables=LABELS), "classify has no option lables: did you mean labels"),
        (lambda m: m.rank("w3", TEXTS, labels=LABELS[:2]), "start with different tokens"),
        (lambda m: m.rank("w3", TEXTS, template="{query}"), "put {document} in it"),
        (lambda m: m.rank("w3", TEXTS, template="{title} {document}"), "the field 'title'"),
        (lambda m: m.rank(TEXTS, "w3"), "the query must be a string"),
        (lambda m: m.rank("w3", [None]), "document 0 goes in a template"),
        (lambda m: m.score(TEXTS, "w4", max_input_tokens=0), "max_input_tokens must be from 1"),
    ],
)
def test_bad_input(saved, call, said):
    with pytest.raises(pentode.PentodeError, match=said):
        call(pentode.load(saved[0], device="cpu"))


def headed(saved, folder, **fields):
    torch.manual_seed(1)
    model = transformers.T5ForSequenceClassification.from_pretrained(saved[0], **fields).eval().requires_grad_(False)
    for weight in model.classification_head.parameters():
        weight.normal_(std=0.2)
    model.save_pretrained(folder)
    add_word_tokenizer(folder)
    return model


def tokenizer_of(folder):
    from tokenizers import Tokenizer, processors

    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", model_input_names=["input_ids", "attention_mask"]
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"id2label": {0: "sad", 1: "glad", 2: "mad"}},
        {"num_labels": 4, "problem_type": "multi_label_classification"},
        {"num_labels": 1},
        {"num_labels": 1, "problem_type": "regression"},
    ],
    ids=str,
)
def test_a_classification_head_as_in_transformers_pipeline(saved, tmp_path, device, fields):
    reference = headed(saved, tmp_path, **fields)
    pipeline = transformers.pipeline(
        "text-classification", reference, tokenizer=tokenizer_of(tmp_path), top_k=None, device="cpu"
    )
    texts, names = [*TEXTS, "w5 </s> w6"], [*reference.config.id2label.values()]
    wanted = torch.tensor([[{x["label"]: x["score"] for x in own}[name] for name in names] for own in pipeline(texts)])
    (model := pentode.load(tmp_path, device=device, dtype="float32")).save(tmp_path / "saved.gguf")
    for source in (tmp_path, tmp_path / "saved.gguf", reference):
        model = pentode.load(source, device=device, dtype="float32", tokenizer=tmp_path)
        assert model.labels == names
        assert_close(model.classify(texts).cpu(), wanted, 5e-5)
    for call, said in (
        (lambda: model.generate(texts), "it can classify, but not generate"),
        (lambda: model.classify(texts, ["w4"]), "has its own labels"),
        (lambda: model.classify([[5, 6]]), "input 0 has no end token"),
    ):
        with pytest.raises(pentode.PentodeError, match=said):
            call()


@pytest.mark.parametrize("labels", [LABELS, LABELS[:1]])
def test_an_nli_head_is_zero_shot(saved, tmp_path, device, labels):
    reference = headed(
        saved, tmp_path, id2label={0: "entailment", 1: "neutral", 2: "contradiction"}, label2id={"entailment": 0}
    )
    pipeline = transformers.pipeline(
        "zero-shot-classification", reference, tokenizer=tokenizer_of(tmp_path), device="cpu"
    )
    wanted = [
        dict(zip(x["labels"], x["scores"], strict=True)) for x in pipeline(TEXTS, labels, hypothesis_template="w9 {}")
    ]
    model = pentode.load(tmp_path, device=device, dtype="float32")
    got = model.classify(TEXTS, labels, hypothesis_template="w9 {}")
    assert_close(got.cpu(), torch.tensor([[own[label] for label in labels] for own in wanted]), 5e-5)
    limit = len(model.tokenize(f"w9 {max(labels, key=len)}")) + 3
    cut = model.classify(TEXTS[1], labels, hypothesis_template="w9 {}", max_input_tokens=limit)
    pipeline.tokenizer.model_max_length = limit
    theirs = pipeline(TEXTS[1], labels, hypothesis_template="w9 {}")
    assert_close(cut[0].cpu(), torch.tensor([theirs["scores"][theirs["labels"].index(x)] for x in labels]), 5e-5)


def test_a_head_is_quantized_inspected_and_taken_from_an_adapter(saved, tmp_path, run):
    import peft

    reference = headed(saved, folder := tmp_path / "whole", num_labels=3)
    wanted = pentode.load(folder, device="cpu").classify(TEXTS)
    assert run("quantize", folder, tmp_path / "q.gguf", "--quant", "q8_0")[0] == 0
    assert_close(pentode.load(tmp_path / "q.gguf", device="cpu").classify(TEXTS), wanted, 0.05)
    assert "classifies as LABEL_0, LABEL_1, LABEL_2" in run("inspect", tmp_path / "q.gguf")[1]

    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["classification_head"], init_lora_weights=False)
    (tuned := peft.get_peft_model(reference, config).eval()).save_pretrained(tmp_path / "lora")
    ids = torch.tensor([[5, 9, 33, 2]])
    for source in (tmp_path / "lora", tuned):
        assert_close(pentode.load(source, device="cpu").classify(ids), tuned(ids).logits.softmax(-1), 5e-5)
