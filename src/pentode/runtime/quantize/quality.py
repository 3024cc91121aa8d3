"""How far a quantized model is from its original, on the built-in prompts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pentode.backends.select import backend_for, resolve_device
from pentode.runtime.engine.request import Ids
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.inputs import InputReader, rows_of, sound
from pentode.runtime.load import model_of
from pentode.runtime.model import Model
from pentode.runtime.models.checkpoint import Checkpoint
from pentode.runtime.models.spec import Config

_ANSWER_TOKENS = 48
# About four times what Q4_0 costs flan-t5-base.
_MOST_KL, _LEAST_COSINE = 0.1, 0.96
_FORMATS = {"mean KL": ".2g", "same top token": ".1%", "mean cosine": ".5f", "least cosine": ".5f"}


class Trial(NamedTuple):
    sources: Sequence[Ids]
    options: Mapping[str, Any] = {}  # of `generate`


class Quality(NamedTuple):
    figures: dict[str, float]  # by their headings
    is_poor: bool

    def formatted(self) -> list[tuple[str, str]]:
        return [(heading, format(figure, _FORMATS[heading])) for heading, figure in self.figures.items()]


def load_expanded(checkpoint: Checkpoint, tokenizer: Tokenizer | None, device: str | None) -> Model:
    """With no blocks: matmuls with those round their input too, and a reference should not. It decodes greedily."""
    backend = backend_for(resolve_device(device))
    return model_of(checkpoint, Assets(tokenizer), backend, None, backend.default_dtype, expands=True)


def trial_of(prompts: Sequence[str], tokenizer: Tokenizer, config: Config) -> Trial:
    """They are in English, and a model of many languages answers in French."""
    languages = tokenizer.languages.nearest_pair("eng", "fra") if tokenizer.languages else {}
    reader = InputReader(tokenizer, config).in_languages(languages.get("source_lang"), languages.get("target_lang"))
    sources = sound(reader.sources(rows_of(prompts, "prompt", max_tokens=config.max_tokens)))
    return Trial([x.ids for x in sources], {**languages, "max_new_tokens": min(_ANSWER_TOKENS, config.max_tokens)})


def of_answers(original: Model, quantized: Model, trial: Trial) -> Quality:
    """Both are teacher-forced on the original's greedy answers."""
    divergences, agreements = [], []
    for source, answer in zip(trial.sources, original.generate(trial.sources, **trial.options), strict=True):
        exact, rounded = (model.logits(source, answer.ids).double().log_softmax(-1) for model in (original, quantized))
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
        agreements.append(exact.argmax(-1) == rounded.argmax(-1))
    kl, agreement = (float(torch.cat(by_token).double().mean()) for by_token in (divergences, agreements))
    return Quality({"mean KL": kl, "same top token": agreement}, is_poor=not kl <= _MOST_KL)


def of_embeddings(original: Model, quantized: Model, trial: Trial) -> Quality:
    """The cosine between the two encoders' outputs for each token."""
    pairs = ([model.encode([ids])[0].double() for model in (original, quantized)] for ids in trial.sources)
    cosines = torch.cat([torch.cosine_similarity(exact, rounded, dim=-1) for exact, rounded in pairs])
    mean, least = float(cosines.mean()), float(cosines.min())
    return Quality({"mean cosine": mean, "least cosine": least}, is_poor=not mean >= _LEAST_COSINE)
