"""Generating, embedding and ranking, within the limits and in no protocol's terms."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pentode.core.errors import PentodeError
from pentode.runtime import scoring
from pentode.runtime.engine.request import Request
from pentode.runtime.generation import Generator, Prompt
from pentode.runtime.inputs import Inputs, Row, in_template, rows_of, sound
from pentode.runtime.options import DECLARATIONS, checked
from pentode.runtime.template import frame_of
from pentode.server import checks
from pentode.server.answers import Answers
from pentode.server.bodies import LanguageBody
from pentode.server.calls import current_call
from pentode.server.errors import HttpError
from pentode.server.service import Service

_LIGHT_BYTES = 8192  # of a body that the event loop may tokenize by itself
_LONGEST_WITH_RIVALS = 1024  # tokens, whose logits are held at once
_QUOTATION_OR_WORD = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\])*+\1|\w+""")


async def generate(
    service: Service,
    inputs: Inputs,
    options: dict[str, Any],
    fields: Mapping[str, str],
    rivals: int | None = None,
    echoed: int = 0,
) -> Answers:
    """Starts it. `options` are `Model.generate`'s and ignore_eos, and `fields` gives the protocol's names for some.

    The protocol adds `echoed` characters of the request to each answer.
    """
    call = current_call.get()
    is_light = call.body_bytes <= _LIGHT_BYTES and options.keys().isdisjoint(("template", "split"))
    with _refusing(fields):
        generator, prompts = await service.compute(is_light, _prepare, service, inputs, options, rivals)
    copied = checks.check_copies(service.limits, generator.options, prompts, echoed)
    call.watch(request := Request([item for prompt in prompts for item in prompt.items]))
    answers = Answers(service, generator, prompts, request, rivals, copied)
    service.metrics.prompt_tokens.inc(answers.prompt_tokens)
    service.frontend.loop.submit(request)
    return answers


def _prepare(
    service: Service, inputs: Inputs, given: dict[str, Any], rivals: int | None
) -> tuple[Generator, list[Prompt]]:
    frontend, limits, rows = service.frontend, service.limits, rows_of(inputs, "input")
    template, skips = given.pop("template", None), given.pop("skip_special_tokens", True)
    if given.pop("ignore_eos", False):
        most = given.get("max_new_tokens") or frontend.options(given).max_new_tokens
        given["min_new_tokens"] = min(most, frontend.network.config.max_tokens)
    options = frontend.options(given)
    count = checks.check_rows(limits, rows, options.num_return_sequences, options.split)
    if template is not None:
        checks.check_template(limits, frontend.reader.require_tokenizer(), template, rows, count)
    prompts = (generator := Generator(frontend, options, skips)).call_prompts(rows, template)
    items = [item for prompt in prompts for item in prompt.items]
    checks.check_sources(limits, [item.source.ids for item in items])
    checks.check_work(limits, items)
    if rivals and any(len(item.prefix) + item.params.max_new_tokens > _LONGEST_WITH_RIVALS for item in items):
        raise HttpError(
            400, f"the likeliest tokens are given only for answers of up to {_LONGEST_WITH_RIVALS:,} tokens"
        )
    return generator, prompts


class Vectors(NamedTuple):
    values: np.ndarray  # float32 [inputs, width]
    tokens: int


def embed(
    service: Service,
    inputs: Inputs,
    dimensions: int | None,
    pooling: str | None,
    normalize: bool | None,
    max_input_tokens: int | None,
    languages: LanguageBody,
) -> Vectors:
    """It waits for the engine."""
    with _refusing():
        frontend = service.frontend_of_call().in_languages(languages.source_lang, languages.target_lang)
        embedder = service.frontend.embedder.with_options(pooling, normalize)
        if dimensions not in (None, embedder.width):
            raise HttpError(400, f"dimensions can only be the model's own, {embedder.width}", "dimensions")
        rows = rows_of(inputs, "input", None, checked("max_input_tokens", max_input_tokens))
        checks.check_rows(service.limits, rows)
        sources = [source.ids for source in sound(frontend.reader.sources([*map(embedder.row, rows)]))]
        checks.check_own_ids(frontend.reader.require_tokenizer(), rows, sources)
    service.metrics.prompt_tokens.inc(tokens := checks.check_sources(service.limits, sources))
    vectors, _ = frontend.embed(sources, embedder)
    return Vectors(vectors.cpu().numpy(), tokens)


class Ranking(NamedTuple):
    documents: list[scoring.Ranked]  # best first
    tokens: int


def rank(
    service: Service,
    query: str,
    documents: Sequence[str],
    template: str,
    labels: Sequence[str],
    max_input_tokens: int | None,
    max_document_tokens: int | None,
    languages: LanguageBody,
) -> Ranking:
    """It waits for the engine."""
    with _refusing():
        frontend = service.frontend_of_call().in_languages(languages.source_lang, languages.target_lang)
        rows = rows_of(documents, "document")
        count = checks.check_rows(service.limits, rows)
        checks.check_template(service.limits, frontend.reader.require_tokenizer(), template, rows, count, query)
        judge, frame = scoring.ranker(frontend, labels), frame_of(template, "document", query=query)
        most = checked("max_input_tokens", max_input_tokens)
        if max_document_tokens:
            (rest,) = sound(frontend.reader.sources([Row("the query", "".join(frame))]))
            most = min(len(rest.ids) + max_document_tokens, most or service.max_input_tokens)
        prepared = sound(judge.prepare(in_template([row._replace(max_tokens=most) for row in rows], frame)))
    tokens = checks.check_sources(service.limits, [source.ids for own in prepared for source, _ in own.pairs])
    service.metrics.prompt_tokens.inc(tokens)
    return Ranking(scoring.ranked(judge.run(prepared)), tokens)


@contextmanager
def _refusing(fields: Mapping[str, str] = {}) -> Iterator[None]:
    """Before the engine has the work, any mistake is in the request. It is told in the protocol's names."""
    try:
        yield
    except PentodeError as error:
        message = _QUOTATION_OR_WORD.sub(lambda word: fields.get(word[0], word[0]), str(error))
        first = message.partition(" ")[0]
        raise HttpError(400, message, first if first in DECLARATIONS or first in fields.values() else None) from None
