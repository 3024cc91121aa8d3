"""BART and the families like it, against transformers, on tiny checkpoints whose biases and norms are random too."""

from functools import cache

import pytest
import torch
import transformers
from support.checkpoints import FAMILIES, logits_of, random_model
from support.rig import assert_close

import pentode
from pentode.backends.cpu import CpuBackend
from pentode.formats import Q8_0
from pentode.runtime.engine.batch import Batch
from pentode.runtime.load import load_on

WORDS = [[5, 9, 33], [40, 41, 7, 7, 7, 20, 63, 12, 8, 19, 50], [66]]
TARGET = [4, 60, 13, 13, 27]
# Without this, transformers would end each answer with the end token that some configs force.
UNFORCED = {"forced_eos_token_id": None}
SEPARATE = {"share_encoder_decoder_embeddings": False, "pad_token_id": 3, "decoder_start_token_id": 3}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, and its model in transformers."""

    @cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, random_model(folder, family, **UNFORCED)

    return saved


def sources_for(reference):
    return [[*words, reference.config.eos_token_id] for words in WORDS]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_encoder_outputs(saved, device, family):
    folder, reference = saved(family)
    model, source = pentode.load(folder, device=device, dtype="float32"), sources_for(reference)[1]
    assert_close(model.logits(source, TARGET).cpu(), logits_of(reference, source, TARGET), 2e-5)
    assert_close(model.encode([source]).cpu(), reference.get_encoder()(torch.tensor([source]))[0], 2e-5)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_alone_and_in_a_mixed_batch(saved, device, family, beams):
    folder, reference = saved(family)
    model, sources = pentode.load(folder, device=device, dtype="float32"), sources_for(reference)
    options = {"max_new_tokens": 14, "num_beams": beams, "no_repeat_ngram_size": 2}
    wanted = [reference.generate(torch.tensor([source]), **options)[0, 1:].tolist() for source in sources]
    assert len({*map(tuple, wanted)}) > 1
    assert max(map(len, wanted)) > 8
    assert [answer.ids for answer in model.generate(sources, **options)] == wanted
    assert model.generate([sources[0]], **options)[0].ids == wanted[0]


@pytest.mark.parametrize("family", ["Bart", "M2M100"])
def test_a_prefix_and_a_score_have_their_positions(saved, device, family):
    folder, reference = saved(family)
    model, sources = pentode.load(folder, device=device, dtype="float32"), sources_for(reference)
    answers = model.generate(sources, prefix=[TARGET, TARGET[:2], []], min_new_tokens=4, max_new_tokens=4)
    for source, answer, scores in zip(sources, answers, model.score(sources, [x.ids for x in answers]), strict=True):
        wanted = logits_of(reference, source, answer.ids).log_softmax(-1)[range(len(answer.ids)), answer.ids]
        assert_close(torch.tensor(answer.logprobs), wanted, 2e-5)
        assert_close(scores.cpu(), wanted, 2e-5)


@pytest.mark.parametrize("family", ["Bart", "M2M100"])
def test_padding_inside_a_sequence(saved, device, family):
    """It has a position in BART. In M2M100 it has none, and only the KV cache counts it."""
    folder, reference = saved(family)
    model, source, mask = pentode.load(folder, device=device, dtype="float32"), [5, 1, 1, 9, 33, 2], [1, 0, 1, 1, 0, 1]
    target, masked = [4, 1, 13, 27], {"attention_mask": torch.tensor([mask])}
    wanted = logits_of(reference, source, target, **masked).log_softmax(-1)[range(4), target]
    assert_close(model.score([source], [target], attention_mask=[mask])[0].cpu(), wanted, 2e-5)

    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [target[len(ids) - 1]], "max_new_tokens": 4}
    steps = reference.generate(
        torch.tensor([source]), **masked, **forced, return_dict_in_generate=True, output_logits=True
    )
    (answer,) = model.generate([source], attention_mask=[mask], **forced)
    assert_close(torch.tensor(answer.logprobs), torch.cat(steps.logits).log_softmax(-1)[range(4), target], 2e-5)


def test_the_last_position(saved, device):
    folder, reference = saved("M2M100")
    model, source = pentode.load(folder, device=device, dtype="float32"), [*range(3, 70), *range(3, 31), 2]
    (answer,) = model.generate([source], min_new_tokens=96)
    wanted = logits_of(reference, source, answer.ids).log_softmax(-1)[range(96), answer.ids]
    assert_close(torch.tensor(answer.logprobs), wanted, 1e-4)


@pytest.mark.parametrize(("reads", "writes"), [(90, 64), (70, 90)])
def test_marian_with_two_vocabularies(tmp_path, device, reads, writes):
    reference = random_model(tmp_path, "Marian", vocab_size=reads, decoder_vocab_size=writes, **SEPARATE, **UNFORCED)
    model, source, target = pentode.load(tmp_path, device=device, dtype="float32"), [reads - 1, 9, 0], [writes - 1, 5]
    assert_close(model.logits(source, target).cpu(), logits_of(reference, source, target), 2e-5)
    wanted = reference.generate(torch.tensor([source]), max_new_tokens=9)[0, 1:].tolist()
    assert model.generate([source], max_new_tokens=9)[0].ids == wanted
    for pair in ([reads], target), (source, [writes]):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            model.logits(*pair)
    with pytest.raises(ValueError, match="different vocabularies"):
        model.generate([source], encoder_repetition_penalty=2.0)


@pytest.mark.parametrize("family", ["Bart", "MBart"])
def test_a_classification_head(tmp_path, device, family):
    reference = random_model(tmp_path, family, head="ForSequenceClassification", num_labels=4)
    model, sources = pentode.load(tmp_path, device=device, dtype="float32"), [[0, 5, 9, 2], [7, 2, 2, 8, 2, 60]]
    wanted = torch.cat([reference(torch.tensor([source])).logits.softmax(1) for source in sources])
    assert_close(model.classify(sources).cpu(), wanted, 2e-5)


def test_drafts_and_the_screened_head_keep_the_answer(tmp_path, monkeypatch):
    reference = random_model(tmp_path, "Bart", vocab_size=4200, **UNFORCED)
    for layer in reference.model.decoder.layers:  # so that a source can hold its own answer
        layer.encoder_attn.out_proj.weight *= 1e-4
    reference.final_logits_bias *= 4
    reference.save_pretrained(tmp_path)
    plain, options = CpuBackend(), {"min_new_tokens": 30, "max_new_tokens": 30}
    plain.screens, plain.most_forks = False, 0
    whole, usual = (load_on(backend, tmp_path, Q8_0) for backend in (plain, CpuBackend()))
    source = whole.generate([[5, 2]], **options)[0].ids
    (wanted,), steps, step = whole.generate([source], **options), [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda *arguments: steps.append(step(*arguments)))
    (answer,) = usual.generate([source], **options)
    assert (answer.ids, len(steps) < 20) == (wanted.ids, True)
    assert wanted.logprobs != answer.logprobs == pytest.approx(wanted.logprobs, abs=0.05)


@pytest.mark.hub
def test_bart_base_from_its_bare_model():
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-base")
    source, target = [0, 133, 15169, 3607, 5, 50264, 23, 1117, 4, 2], [0, 133, 15169, 3607, 5, 4103, 23, 1117, 4, 2]
    wanted = logits_of(reference, source, target)
    assert_close(pentode.load("facebook/bart-base", device="cpu").logits(source, target), wanted, 2e-5)
