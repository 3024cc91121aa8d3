"""Architectures and decoding options that the golden answers do not cover."""

import pytest
import torch
from support.checkpoints import ending_t5, random_t5
from support.rig import assert_close

import pentode

SOURCES = [[5, 9, 33, 1], [40, 41, 7, 7, 7, 20, 63, 12, 1], [66, 1]]
TARGET = [4, 60, 13, 13, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"feed_forward_proj": "gated-silu", "num_decoder_layers": 1, "num_layers": 3},
        {"feed_forward_proj": "gelu", "d_model": 40, "d_ff": 50, "d_kv": 4, "num_heads": 19},
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "d_kv": 128},
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6, "layer_norm_epsilon": 0.1},
        {"num_heads": 1, "num_layers": 1},
    ],
    ids=["uneven depths", "odd sizes", "unscaled head", "few buckets", "one head"],
)
def test_architectures(tmp_path, device, fields):
    reference = random_t5(tmp_path, **fields)
    model = pentode.load(tmp_path, device=device, dtype="float32")
    wanted = reference(torch.tensor([SOURCES[1]]), labels=torch.tensor([TARGET])).logits[0]
    assert_close(model.logits(SOURCES[1], TARGET).cpu(), wanted, 2e-5)
    wanted_ids = reference.generate(torch.tensor([SOURCES[1]]), max_new_tokens=9, no_repeat_ngram_size=1)[0, 1:]
    assert model.generate([SOURCES[1]], max_new_tokens=9, no_repeat_ngram_size=1)[0].ids == wanted_ids.tolist()


@pytest.mark.parametrize("family", ["MT5", "UMT5"])
def test_relatives_saved_by_the_installed_transformers(tmp_path, family):
    reference = random_t5(tmp_path, family=family)
    wanted = reference(torch.tensor([SOURCES[1]]), labels=torch.tensor([TARGET])).logits[0]
    assert_close(pentode.load(tmp_path, device="cpu").logits(SOURCES[1], TARGET), wanted, 2e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("t5")


@pytest.fixture(scope="module")
def reference(folder):
    return ending_t5(folder)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 9},
        {"repetition_penalty": 1.6},
        {"no_repeat_ngram_size": 2},
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 5, "num_return_sequences": 2, "length_penalty": 0.0},
        {"num_beams": 2, "length_penalty": -1.0, "min_new_tokens": 4},
        {"num_beams": 4, "num_return_sequences": 4, "early_stopping": True},
        {"num_beams": 4, "num_return_sequences": 4, "early_stopping": "never", "length_penalty": 1.5},
        {"num_beams": 3, "num_return_sequences": 3, "repetition_penalty": 2.0, "no_repeat_ngram_size": 2},
    ],
    ids=str,
)
def test_decoding_options(folder, reference, device, options):
    model = pentode.load(folder, device=device, dtype="float32")
    results = iter(model.generate(SOURCES, max_new_tokens=24, **options))
    for source in SOURCES:
        wanted = reference.generate(
            torch.tensor([source]), max_new_tokens=24, return_dict_in_generate=True, output_scores=True, **options
        )
        for index, ids in enumerate(wanted.sequences[:, 1:].tolist()):
            result = next(results)
            assert result.ids == (ids[: ids.index(1) + 1] if 1 in ids else ids)
            assert result.finish_reason == ("stop" if 1 in ids else "length")
            if "num_beams" in options:
                assert result.score == pytest.approx(float(wanted.sequences_scores[index]), rel=1e-4)
    assert next(results, None) is None


def test_the_reference_ends_at_many_lengths(folder, reference):
    results = pentode.load(folder, device="cpu").generate(
        SOURCES, max_new_tokens=24, num_beams=4, num_return_sequences=4
    )
    assert len({len(result.ids) for result in results}) >= 4


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.6, "top_k": 0}, {"top_k": 4}, {"top_p": 0.5, "top_k": 20, "temperature": 1.4}],
    ids=str,
)
def test_sampling_draws_from_the_same_distribution(folder, reference, device, options):
    settings, draws = {"do_sample": True, "max_new_tokens": 1, **options}, 6000
    wanted = reference.generate(torch.tensor(SOURCES[:1]), return_dict_in_generate=True, output_scores=True, **settings)
    probabilities = wanted.scores[0][0].softmax(-1)
    model = pentode.load(folder, device=device, dtype="float32")
    results = model.generate(SOURCES[:1], num_return_sequences=draws, seed=0, **settings)
    counts = torch.tensor([result.ids[0] for result in results]).bincount(minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    assert ((counts - draws * probabilities).abs() <= 4.5 * (draws * probabilities).sqrt() + 1).all()


def test_sampled_beams_score_as_theirs_do(folder, reference, device):
    pytest.importorskip("transformers", "5.27", "5.17 does not put the drawn candidates in order of score")
    settings = {"do_sample": True, "num_beams": 3, "temperature": 1.5, "top_k": 10, "max_new_tokens": 3}
    torch.manual_seed(0)
    wanted = reference.generate(
        torch.tensor(SOURCES[:1] * 400), return_dict_in_generate=True, output_scores=True, **settings
    ).sequences_scores
    results = pentode.load(folder, device=device, dtype="float32").generate(SOURCES[:1] * 400, seed=0, **settings)
    got = torch.tensor([result.score for result in results])
    assert abs(got.mean() - wanted.mean()) < 4 * wanted.std() * (2 / 400) ** 0.5
    assert 0.7 < got.std() / wanted.std() < 1.4


def test_a_mask_hides_only_what_it_says(folder, reference, device):
    ids = torch.tensor([[5, 0, 9, 1, 0, 0], [0, 0, 7, 8, 9, 1], [3, 4, 5, 6, 7, 1]])
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1]])
    model = pentode.load(folder, device=device, dtype="float32")
    assert_close(model.encode(ids, mask).cpu(), reference.encoder(ids, mask).last_hidden_state, 2e-5)
    assert_close(model.encode(ids).cpu(), reference.encoder(ids).last_hidden_state, 2e-5)


@pytest.mark.parametrize("slots", [64, 2], ids=["all at once", "in turns"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_mask_has_the_last_word_in_generate_and_score(folder, reference, device, monkeypatch, num_beams, slots):
    """Its pad id is 0. A hole keeps its neighbours apart."""
    ids = torch.tensor([[5, 0, 9, 1, 0, 0], [0, 0, 7, 8, 9, 1], [3, 4, 5, 6, 7, 1], [9, 9, 5, 60, 7, 1]] * 2)
    mask = torch.tensor([[1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1], [1, 0, 0, 0, 1, 1], [0, 0, 1, 0, 1, 0]] * 2)
    model = pentode.load(folder, device=device, dtype="float32")
    monkeypatch.setattr(model._network.backend, "max_slots", slots)
    options = {"attention_mask": mask, "min_new_tokens": 6, "max_new_tokens": 6, "num_beams": num_beams}
    wanted = reference.generate(ids, **options)[:, 1:]
    results = model.generate(ids, **options)
    assert [result.ids for result in results] == wanted.tolist()
    odds = reference(ids, mask, labels=wanted.contiguous()).logits.log_softmax(-1).gather(2, wanted[..., None])[..., 0]
    assert_close(torch.stack(model.score(ids, wanted, attention_mask=mask)).cpu(), odds, 2e-5)
    assert_close(torch.tensor([result.score for result in results]), odds.sum(1) / (1 if num_beams == 1 else 6), 2e-5)
