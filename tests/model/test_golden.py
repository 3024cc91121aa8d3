"""Answers made by transformers 4.57 in float32."""

import json

import pytest
import torch
import transformers
from support.backends import TWIN, open_backend
from support.checkpoints import GOLDEN

import pentode
from pentode.runtime.load import load_on

ANSWERS = json.loads((GOLDEN / "answers.json").read_text())
LOCAL = [pytest.param(case, id=case["model"]) for case in ANSWERS["cases"] if case.get("local")]
HUB = [pytest.param(case, id=case["model"]) for case in ANSWERS["cases"] if not case.get("local")]


def log_probabilities(model, source, target):
    """A random model may write pad ids, which `score` would drop."""
    if model._network.config.pad_token in (target[0], target[-1]):
        return model.logits(source, target).log_softmax(-1)[range(len(target)), target]
    return model.score([source], [target])[0]


def check_rows(model, rows, max_new_tokens):
    sources = [row["source_ids"] for row in rows]
    encoded = model.encode(sources).cpu()
    scored = [log_probabilities(model, row["source_ids"], row["greedy_ids"]) for row in rows]
    greedy = model.generate(sources, max_new_tokens=max_new_tokens)
    search = {"num_beams": ANSWERS["num_beams"], "length_penalty": ANSWERS["length_penalty"]}
    beams = model.generate(sources, max_new_tokens=max_new_tokens, **search)
    for row, states, scores, best, beam in zip(rows, encoded, scored, greedy, beams, strict=True):
        length = len(row["source_ids"])
        assert states[length - 1, :16].tolist() == pytest.approx(row["encoder_last_row"], abs=1e-4)
        assert not states[length:].any()
        assert scores.tolist() == pytest.approx(row["greedy_logprobs"], abs=1e-3)
        assert (best.ids, best.text) == (row["greedy_ids"], row.get("greedy_text"))
        assert best.score == pytest.approx(sum(row["greedy_logprobs"]), abs=3e-3)
        assert beam.ids == row["beam_ids"]
        assert beam.score == pytest.approx(row["beam_score"], abs=1e-4)


@pytest.mark.parametrize("case", LOCAL)
def test_tiny_checkpoints(compiled_backend, case):
    model = load_on(compiled_backend, GOLDEN / case["model"])
    for rows in (case["rows"], *([row] for row in case["rows"])):
        check_rows(model, rows, case["max_new_tokens"])


@pytest.mark.parametrize("case", LOCAL)
def test_the_twins_themselves(case):
    check_rows(load_on(TWIN, GOLDEN / case["model"]), case["rows"], case["max_new_tokens"])


def test_triton_kernels_work_together():
    case = ANSWERS["cases"][1]
    row, model = case["rows"][1], load_on(open_backend("triton"), GOLDEN / case["model"])
    assert model.generate([row["source_ids"]], max_new_tokens=3)[0].ids == row["greedy_ids"][:3]
    (scores,) = model.score([row["source_ids"]], [row["greedy_ids"][:20]])
    assert scores.tolist() == pytest.approx(row["greedy_logprobs"][:20], abs=1e-3)


@pytest.mark.hub
@pytest.mark.parametrize("case", HUB)
def test_real_checkpoints(device, case):
    model = pentode.load(case["model"], device=device, dtype=torch.float32)
    # The recorded ids have a token for trailing whitespace, which SentencePiece and transformers 5 do not give.
    theirs = transformers.AutoTokenizer.from_pretrained(case["model"])
    for row in case["rows"]:
        assert model.tokenize(row["source"]) == theirs.encode(row["source"])
    # And the recorded text has not had the clean-up that t5-small's tokenizer asks for.
    rows = [row | {"greedy_text": theirs.decode(row["greedy_ids"], skip_special_tokens=True)} for row in case["rows"]]
    check_rows(model, rows, case["max_new_tokens"])
    check_rows(model, rows[:1], case["max_new_tokens"])  # one sequence takes other kernels
