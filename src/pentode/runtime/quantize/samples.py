"""From the user's prompts to the token sequences that calibration runs on."""

import random
from typing import NamedTuple

from pentode.backends.base import Backend
from pentode.core.sizes import ceil_div
from pentode.formats import Q8_0
from pentode.runtime.engine.request import Ids
from pentode.runtime.files.assets import Assets
from pentode.runtime.language_pair import LanguagePair
from pentode.runtime.load import model_of
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.quantize.text import MOST_PROMPTS

_SOURCE_TOKENS = 10_000  # prompts are repeated up to this, with other answers and other random tokens
_ANSWERS = 384
_SHORTEST_ANSWER, _LONGEST_ANSWER = 24, 48  # left alone, most answers are a word or two
# A few prompts use little of the vocabulary, and error would be pushed onto the rest. Random tokens in this share
# took about a tenth off flan-t5-base's KL.
_RANDOM_SHARE = 0.15


class Samples(NamedTuple):
    sources: list[list[int]]
    answers: list[Ids]  # equally many in a row for each source; none for an encoder


def samples_of(checkpoint: Checkpoint, prompts: list[list[int]], languages: LanguagePair, backend: Backend) -> Samples:
    sources = prompts * min(ceil_div(_SOURCE_TOKENS, sum(map(len, prompts))), MOST_PROMPTS // len(prompts))
    answers = sources * checkpoint.has_decoder  # a classifier's decoder reads the input itself
    if checkpoint.has_head:
        answers = _answers(checkpoint, sources, languages, backend)
    rng, config = random.Random(0), checkpoint.config

    def varied(ids: list[int], vocabulary: int) -> list[int]:
        return [rng.randrange(vocabulary) if rng.random() < _RANDOM_SHARE else token for token in ids[:-1]] + ids[-1:]

    return Samples(
        [varied(x, config.source_vocabulary) for x in sources],
        [languages.started(varied(x, config.vocabulary)) for x in answers],
    )


def _answers(
    checkpoint: Checkpoint, sources: list[list[int]], languages: LanguagePair, backend: Backend
) -> list[list[int]]:
    """The model's own, sampled from its whole distribution. This needs all of it at once, so it is held in Q8_0."""
    if languages.lacks_target and not languages.first:
        raise languages.missing_target()
    most = checkpoint.config.max_tokens
    answers = model_of(checkpoint, Assets(), backend, Q8_0, backend.default_dtype).generate(
        sources,
        min_new_tokens=min(_SHORTEST_ANSWER, most),
        max_new_tokens=min(_LONGEST_ANSWER, most),
        forced_bos_token_id=[*languages.first],
        decoder_start_token_id=languages.start,
        do_sample=True,
        top_k=0,
        num_return_sequences=ceil_div(_ANSWERS, len(sources)),
        seed=0,
    )
    return [answer.ids for answer in answers]
