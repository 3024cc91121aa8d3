"""BART and the families like it, against transformers, on tiny checkpoints whose biases and norms are random too."""

from functools import cache

import pytest
import torch
from support.checkpoints import FAMILIES, random_model
from support.rig import assert_close

import pentode

WORDS = [[5, 9, 33], [40, 41, 7, 7, 7, 20, 63, 12, 8, 19, 50], [66]]
TARGET = [4, 60, 13, 13, 27]
# Without this, transformers would end each answer with the end token that some configs force.
UNFORCED = {"forced_eos_token_id": None}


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


def logits_of(reference, source, target, **more):
    inputs = [reference.generation_config.decoder_start_token_id, *target[:-1]]
    return reference(torch.tensor([source]), decoder_input_ids=torch.tensor([inputs]), **more).logits[0]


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
