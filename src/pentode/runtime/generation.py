"""One call's generation: from its inputs to the engine's items, and from their answers to text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import torch

from pentode.core.errors import ArgumentError, ArgumentTypeError, PentodeError
from pentode.runtime.engine.request import Answer, Generate, Source, Started
from pentode.runtime.frontend import Frontend
from pentode.runtime.inputs import (
    Row,
    Truncated,
    first_error_or_all,
    in_template,
    is_ids,
    require_unicode,
    shared_length,
    sound,
)
from pentode.runtime.language_pair import LanguagePair
from pentode.runtime.options import MAX_TOKENS, Options
from pentode.runtime.splitting import Split, split
from pentode.runtime.template import Framed, frame_of


@dataclass(frozen=True)
class Generation:
    """One generated sequence."""

    text: str | None
    """Without special tokens, unless they were asked for, and without a stop string. None if there is no tokenizer."""
    ids: list[int]
    """Without the start token. With the prefix, and the end token or the stop string's tokens if one was reached."""
    score: float
    """The sum of `logprobs`. For beams, it is transformers' `sequences_scores`."""
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] = field(default_factory=list)
    """For each id, under the model: before any penalty, ban or temperature."""
    truncated: bool = False
    """Whether the input was cut to `max_input_tokens`."""


class Prefix(NamedTuple):
    ids: Sequence[int] = ()
    decoded: str = ""
    text: str = ""  # as it was given, if its ids cannot spell it


class Prompt(NamedTuple):
    """One input, ready for the engine."""

    items: list[Generate]  # one for each part
    prefix: Prefix
    split: Split | None

    @property
    def is_truncated(self) -> bool:
        return Truncated in [type(item.source.ids) for item in self.items]


class Generator:
    def __init__(self, frontend: Frontend, options: Options, skip_special_tokens: bool = True) -> None:
        """A seed that is not given is drawn here, from PyTorch's generator, so `torch.manual_seed` repeats a run."""
        self._reader = reader = frontend.reader.in_languages(options.source_lang, options.target_lang)
        if options.target_lang is not None:
            options = replace(options, forced_bos_token_id=reader.languages.first)
        self._start = reader.languages.start
        if options.decoder_start_token_id:
            (self._start,) = reader.in_vocabulary([*options.decoder_start_token_id], "decoder_start_token_id")
        self.frontend, self.options, self.skips_special_tokens = frontend, options, bool(skip_special_tokens)
        controls, function = frontend.controls, options.prefix_allowed_tokens_fn
        self._params = {0: controls.sampling_params(options, self.skips_special_tokens)}  # by the length of the prefix
        self._choices = controls.choices(options).texts if options.choices else None
        self._callback = function and controls.callback(function)
        draws_seed = options.seed is None and options.do_sample
        self._seed = int(torch.randint(2**62, (), device="cpu")) if draws_seed else options.seed or 0

    def prefixes(self, count: int) -> list[Prefix]:
        """Those of the options, for so many inputs."""
        given = self.options.prefix
        if not isinstance(given, list) or not given or is_ids(given):
            return [self.prefix(given)] * count
        if len(given) != count:
            raise ArgumentError(f"give one prefix, or one for each of the {count} inputs, not {len(given)}")
        return [self.prefix(value, f"prefix {index}") for index, value in enumerate(given)]

    def prefix(self, value: object, what: str = "the prefix") -> Prefix:
        """As in transformers, ids take the place of a forced first token. A text, or a choice, comes after it.

        So do ids that name no language, if target_lang does.
        """
        is_absent = value is None or (isinstance(value, float) and math.isnan(value))  # pandas' empty cell
        ids, tokenizer = [] if is_absent else self._reader.prefix(value, what), self._reader.tokenizer
        forced, is_language = self.options.forced_bos_token_id, self._reader.languages.is_language
        loses_language = self.options.target_lang and is_language(forced) and not is_language(ids)
        if (isinstance(value, str) or loses_language) if ids else self._choices:
            ids = [*forced, *ids]
        if not ids:
            return Prefix()
        self._params_after(len(ids), what)
        decoded = tokenizer.decode(ids, self.skips_special_tokens) if tokenizer else ""
        is_lossy = tokenizer and isinstance(value, str) and tokenizer.for_targets().unknown_share(value, ids)
        return Prefix(ids, decoded, str(value).rstrip() if is_lossy else decoded)

    def call_prompts(self, rows: list[Row], template: str | None = None) -> list[Prompt]:
        """The prompts of a whole call. It raises the first error among them."""
        rows = rows if template is None else in_template(rows, frame_of(template), strips=not self.options.split)
        return sound(self.prompts(rows, range(len(rows)), self.prefixes(len(rows))))

    def prompts(
        self, rows: Sequence[Row], indices: Sequence[int], prefixes: Sequence[Prefix]
    ) -> list[Prompt | PentodeError]:
        """With the seed, an input's index decides its random draws."""
        if self._reader.languages.lacks_target:
            self.require_target(x for row, x in zip(rows, prefixes, strict=True) if isinstance(row.value, str | Framed))
        if limit := self.options.max_input_tokens:
            rows = [row._replace(max_tokens=limit) for row in rows]
        if self.options.split:
            return self._split_prompts(rows, indices, prefixes)
        return [
            Prompt([self._item(source, index, 0, prefix)], prefix, None) if isinstance(source, Source) else source
            for source, index, prefix in zip(self._reader.sources(rows), indices, prefixes, strict=True)
        ]

    def require_target(self, prefixes: Iterable[Prefix]) -> None:
        """For texts with these prefixes. The options of transformers may name a language too."""
        languages = self._reader.languages
        is_named = not languages.lacks_target or self.options.forced_bos_token_id or self._start is not None
        if not is_named and not all(languages.is_language(prefix.ids) for prefix in prefixes):
            raise languages.missing_target()

    def run(self, prompts: Sequence[Prompt], keeps_going: bool = False, progress: bool = False) -> list[Any]:
        """For each prompt, the answers of each part. If it `keeps_going`, an error may take their place."""
        items = [item for prompt in prompts for item in prompt.items]
        with self.frontend.showing(progress, len(items)) as advance:
            results = iter(self.frontend.run(items, keeps_going, advance))
        by_prompt = ([*islice(results, len(prompt.items))] for prompt in prompts)
        return [*map(first_error_or_all, by_prompt)] if keeps_going else [*by_prompt]

    def generations(self, prompts: Sequence[Prompt], results: Sequence[list[list[Answer]]]) -> list[list[Generation]]:
        tokenizer, count = self._reader.tokenizer, self.options.num_return_sequences
        ids = [answer.ids for parts in results for answers in parts for answer in answers]
        texts: Iterator[str | None] = iter(
            tokenizer.decode_many(ids, self.skips_special_tokens) if tokenizer else [None] * len(ids)
        )
        generations = []
        for prompt, parts in zip(prompts, results, strict=True):
            own = [self._generation(prompt, answer, next(texts)) for answers in parts for answer in answers]
            generations.append([_joined(prompt.split, own[i::count]) for i in range(count)] if prompt.split else own)
        return generations

    def settled_text(self, prompt: Prompt, ids: list[int]) -> str:
        """The start of one part's text that no later token can change."""
        if self._choices:
            return ""
        decoded = self._reader.require_tokenizer().decode_partial(ids, self.skips_special_tokens)
        if len(decoded) <= len(prompt.prefix.decoded):
            return ""
        start, new = self._divided_text(prompt.prefix, decoded)
        stops = self.options.stop
        begun = (len(new) - size for stop in stops for size in range(1, len(stop)) if new.endswith(stop[:size]))
        return start + new[: min([self._stop_place(new), *begun])]

    def _params_after(self, length: int, what: str) -> None:
        """A prefix counts towards max_length and min_length, and towards the limit of any answer."""
        if length in self._params:
            return
        options, params = self.options, self._params[0]
        room = (options.max_new_tokens if options.max_length else MAX_TOKENS) - length
        if room < (1 if options.max_length and not self._choices else params.max_new_tokens):
            limit = options.describe_limit("max")
            why = (
                f"{limit} leaves no room after it" if options.max_length else f"with {limit} the limit is {MAX_TOKENS}"
            )
            raise ArgumentError(f"{what} has {length} tokens, and {why}")
        positions = self.frontend.network.config.max_tokens
        if positions - length < (params.max_new_tokens if self._choices else 1):
            raise ArgumentError(
                f"{what} has {length} tokens, which leaves no room in this model's {positions} positions"
            )
        most = min(params.max_new_tokens, room, positions - length)
        least = min(max(params.min_new_tokens - length * bool(options.min_length), 0), most)
        is_same = (most, least) == (params.max_new_tokens, params.min_new_tokens)
        self._params[length] = params if is_same else replace(params, min_new_tokens=least, max_new_tokens=most)

    def _item(self, source: Source, index: int, part: int, prefix: Prefix) -> Generate:
        options, count = self.options, self.options.num_return_sequences
        groups, answers = (count, 1) if options.samples_independently else (1, count)
        params = self._params[len(prefix.ids)]
        ids = prefix.ids if self._start is None else Started(prefix.ids, self._start)
        return Generate(
            source, params, options.num_beams, groups, answers, self._seed, index, part, ids, self._callback
        )

    def _split_prompts(
        self, rows: Sequence[Row], indices: Sequence[int], prefixes: Sequence[Prefix]
    ) -> list[Prompt | PentodeError]:
        divided = [_divided(row, str(self.options.split), self._reader.languages) for row in rows]
        sources = iter(self._reader.sources([part for x in divided if isinstance(x, tuple) for part in x[0]]))
        prompts: list[Prompt | PentodeError] = []
        for own, index, prefix in zip(divided, indices, prefixes, strict=True):
            try:
                ((parts, how),) = sound([own])
                numbered = enumerate(sound([*islice(sources, len(parts))]))
                prompts.append(
                    Prompt([self._item(source, index, part, prefix) for part, source in numbered], prefix, how)
                )
            except PentodeError as error:
                prompts.append(error)
        return prompts

    def _generation(self, prompt: Prompt, answer: Answer, text: str | None) -> Generation:
        is_cut, prefix = answer.is_cut, prompt.prefix
        if text is not None and (prefix.ids or self._choices or self.options.stop):
            start, new = self._divided_text(prefix, text)
            if self._choices:  # whose ids may not spell it
                choice = self._choices[tuple(answer.ids[len(prefix.ids) :])]
                new = " " * bool(start and new.startswith(" ") and not choice.startswith(" ")) + choice
            text, is_cut = start + new[: (end := self._stop_place(new))], is_cut and end == len(new)
        reason: Literal["stop", "length"] = "length" if is_cut else "stop"
        return Generation(text, answer.ids, answer.score, reason, answer.logprobs, prompt.is_truncated)

    def _divided_text(self, prefix: Prefix, text: str) -> tuple[str, str]:
        """The prefix's, and the rest."""
        end = shared_length(prefix.decoded, text)
        return text[:end] if prefix.text == prefix.decoded else prefix.text, text[end:]

    def _stop_place(self, text: str) -> int:
        return min((place for place in map(text.find, self.options.stop) if place >= 0), default=len(text))


def _divided(row: Row, unit: str, languages: LanguagePair) -> tuple[list[Row], Split] | PentodeError:
    if not isinstance(row.value, str | Framed) or row.mask is not None:
        return ArgumentTypeError(f"split takes texts with no attention_mask, and {row.name} is not one")
    text, frame = (row.value, ("", "")) if isinstance(row.value, str) else row.value
    try:
        how = split(require_unicode(text, row.name), unit)
    except PentodeError as error:
        return error
    parts = enumerate(languages.each_with_its_code(how.parts), 1)
    return [Row(f"{unit[:-1]} {n} of {row.name}", Framed(x, frame), None, row.max_tokens) for n, x in parts], how


def _joined(how: Split, parts: list[Generation]) -> Generation:
    return Generation(
        how.joined([part.text or "" for part in parts]),
        [*chain.from_iterable(part.ids for part in parts)],
        sum((part.score for part in parts), 0.0),
        "length" if any(part.finish_reason == "length" for part in parts) else "stop",
        [*chain.from_iterable(part.logprobs for part in parts)],
        any(part.truncated for part in parts),
    )
