"""How far a quantized model is from its original, on the built-in prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pentode.backends.select import backend_for, resolve_device
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.load import model_of
from pentode.runtime.model import Model
from pentode.runtime.models.checkpoint import Checkpoint

_ANSWER_TOKENS = 48
# About four times what Q4_0 costs flan-t5-base.
_MOST_KL, _LEAST_COSINE = 0.1, 0.96
_FORMATS = {"mean KL": ".2g", "same top token": ".1%", "mean cosine": ".5f", "least cosine": ".5f"}


class Quality(NamedTuple):
    figures: dict[str, float]  # by their headings
    is_poor: bool

    def formatted(self) -> list[tuple[str, str]]:
        return [(heading, format(figure, _FORMATS[heading])) for heading, figure in self.figures.items()]


def load_expanded(checkpoint: Checkpoint, tokenizer: Tokenizer | None, device: str | None) -> Model:
    """With no blocks: matmuls with those round their input too, and a reference should not. It decodes greedily."""
    backend = backend_for(resolve_device(device))
    return model_of(checkpoint, Assets(tokenizer), backend, None, backend.default_dtype, expands=True)


def of_answers(original: Model, quantized: Model, prompts: Sequence[str]) -> Quality:
    """Both are teacher-forced on the original's greedy answers."""
    divergences, agreements = [], []
    for prompt, answer in zip(prompts, original.generate(prompts, max_new_tokens=_ANSWER_TOKENS), strict=True):
        source = original.tokenize(prompt)
        exact, rounded = (model.logits(source, answer.ids).double().log_softmax(-1) for model in (original, quantized))
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
        agreements.append(exact.argmax(-1) == rounded.argmax(-1))
    kl, agreement = (float(torch.cat(by_token).double().mean()) for by_token in (divergences, agreements))
    return Quality({"mean KL": kl, "same top token": agreement}, is_poor=not kl <= _MOST_KL)


def of_embeddings(original: Model, quantized: Model, prompts: Sequence[str]) -> Quality:
    """The cosine between the two encoders' outputs for each token."""
    pairs = ([model.encode(prompt)[0].double() for model in (original, quantized)] for prompt in prompts)
    cosines = torch.cat([torch.cosine_similarity(exact, rounded, dim=-1) for exact, rounded in pairs])
    mean, least = float(cosines.mean()), float(cosines.min())
    return Quality({"mean cosine": mean, "least cosine": least}, is_poor=not mean >= _LEAST_COSINE)
