"""The public Model: text or ids in, text or tensors out."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from inspect import signature
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError, require_known
from pentode.runtime import scoring
from pentode.runtime.engine.request import Score
from pentode.runtime.files.assets import Assets
from pentode.runtime.frontend import Frontend
from pentode.runtime.generation import Generation, Generator
from pentode.runtime.inputs import Inputs, Mask, Row, Truncated, in_template, rows_of, sound
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.option_kinds import integer
from pentode.runtime.options import LANGUAGE_SYNONYMS, RANK_LABELS, RANK_TEMPLATE, checked
from pentode.runtime.saving import gguf_path, save_network
from pentode.runtime.scoring import Ranked
from pentode.runtime.submitted import Request
from pentode.runtime.template import frame_of

log = logging.getLogger("pentode")

Method = TypeVar("Method", bound=Callable[..., Any])


def _checking_keywords(method: Method) -> Method:
    """Python's own error is no PentodeError, and before 3.13 suggests no name."""
    names = [*signature(method).parameters][1:]

    @wraps(method)
    def checking(*arguments: Any, **keywords: Any) -> Any:
        require_known(method.__name__, keywords, names, synonyms={"input_ids": names[0], **LANGUAGE_SYNONYMS})
        return method(*arguments, **keywords)

    return cast(Method, checking)


class Model:
    """A model, made by `pentode.load`. Any threads and event loops may share one, and their calls share one batch."""

    def __init__(self, network: Transformer, assets: Assets, dtype: torch.dtype) -> None:
        self._network, self._frontend = network, Frontend(network, assets, dtype)
        self._reader = self._frontend.reader

    @property
    def device(self) -> torch.device:
        return self._frontend.device

    @property
    def labels(self) -> list[str] | None:
        """The names of a classification head's outputs, if the checkpoint has one."""
        return [*self._network.classifier.labels] if self._network.classifier else None

    def generate(
        self,
        inputs: Inputs | None = None,
        *,
        input_ids: Inputs | None = None,
        attention_mask: Mask | None = None,
        skip_special_tokens: bool = True,
        template: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> list[Generation]:
        """`num_return_sequences` results for each input, flat and in input order.

        The options, such as max_new_tokens and num_beams, mean what they mean in transformers. One that is not given
        comes from the checkpoint's generation settings. Padding at either end of an input is dropped. With an
        `attention_mask`, that alone says what is hidden. `input_ids` is transformers' name for the inputs.
        """
        generator = Generator(self._frontend, self._frontend.options(options), skip_special_tokens)
        if (given := input_ids if inputs is None else inputs) is None or (inputs is not None and input_ids is not None):
            raise ArgumentTypeError("generate takes its inputs once: as its first argument, or as input_ids")
        prompts = generator.call_prompts(rows_of(given, "input", attention_mask), template)
        _report([prompt.is_truncated for prompt in prompts], generator.options.max_input_tokens)
        return [x for own in generator.generations(prompts, generator.run(prompts, progress=progress)) for x in own]

    def submit(
        self,
        input: str | Sequence[int] | Tensor,
        *,
        attention_mask: Sequence[int] | Tensor | None = None,
        skip_special_tokens: bool = True,
        template: str | None = None,
        **options: Any,
    ) -> Request:
        """Queue one input with the options of `generate`, and return at once. It joins the batch that is running."""
        generator = Generator(self._frontend, self._frontend.options(options), skip_special_tokens)
        return Request(generator, *generator.call_prompts([_one_row(input, attention_mask)], template))

    def stream(
        self,
        text: str | Sequence[int],
        *,
        skip_special_tokens: bool = True,
        template: str | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Pieces of one answer as they are written, which join to the text that `generate` gives with one beam.

        It takes the options of `generate`, for one beam and one sequence. Closing the iterator cancels the answer.
        """
        single = {"num_beams": 1, "num_return_sequences": 1}
        if any((checked(name, options.get(name)) or 1) > 1 for name in single):
            raise ArgumentError("stream writes one sequence with one beam: use generate for more")
        generator = Generator(self._frontend, self._frontend.options(options | single), skip_special_tokens)
        (prompt,) = generator.call_prompts([_one_row(text, None)], template)
        self._reader.require_tokenizer()
        _report([prompt.is_truncated], generator.options.max_input_tokens)

        def pieces() -> Iterator[str]:
            request = Request(generator, prompt)
            try:
                yield from request
            finally:
                request.cancel()

        return pieces()

    @_checking_keywords
    def embed(
        self,
        inputs: Inputs,
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_input_tokens: int | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        progress: bool = False,
    ) -> Tensor:
        """One float32 vector for each input: as the checkpoint's modules.json says, or else the mean of its tokens'.

        `pooling` takes the place of the checkpoint's own, and `normalize` adds or removes the scaling to length 1.
        """
        embedder, rows = self._frontend.embedder.with_options(pooling, normalize), _rows(inputs, None, max_input_tokens)
        reader = self._reader.in_languages(source_lang, target_lang)
        sources = [source.ids for source in sound(reader.sources([*map(embedder.row, rows)]))]
        _report([isinstance(ids, Truncated) for ids in sources], max_input_tokens or embedder.describe_limit())
        with self._frontend.showing(progress, len(sources)) as advance:
            return self._frontend.embed(sources, embedder, advance=advance)[0]

    @_checking_keywords
    def encode(
        self,
        inputs: Inputs,
        attention_mask: Mask | None = None,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> Tensor:
        """The encoder's output, [batch, length, d_model], with zeros after each input that is short of the longest.

        A token is hidden only where `attention_mask` is 0, never for its id. As in transformers it still has an output.
        """
        reader = self._reader.in_languages(source_lang, target_lang)
        return self._frontend.encode(reader.whole(rows_of(inputs, "input", attention_mask)))[0]

    def logits(self, source_ids: Sequence[int] | Tensor, target_ids: Sequence[int] | Tensor) -> Tensor:
        """Teacher-forced logits for one pair: float32 [len(target_ids), vocabulary]. Row i predicts target i."""
        self._frontend.require_head()
        (source,) = self._reader.whole([Row("source_ids", source_ids)])
        (target,) = self._reader.whole([Row("target_ids", target_ids)], are_targets=True)
        item = Score(source, [self._reader.languages.started(target.ids)], "logits")
        return self._network.backend.hand_over(*self._frontend.run([item]))

    @_checking_keywords
    def score(
        self,
        inputs: Inputs,
        targets: Inputs,
        *,
        attention_mask: Mask | None = None,
        max_input_tokens: int | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        progress: bool = False,
    ) -> list[Tensor]:
        """For each pair, the log-probability of each target token: float32 [target length].

        One target may serve all inputs, or one input all targets. Padding at either end of an input or a target is
        dropped, and so is -100. The mask is for the inputs.
        """
        self._frontend.require_head()
        frontend = self._frontend.in_languages(source_lang, target_lang)
        sources = sound(frontend.reader.sources(_rows(inputs, attention_mask, max_input_tokens)))
        answers = sound(frontend.reader.targets(rows_of(targets, "target")))
        if len(sources) != len(answers) and 1 not in (len(sources), len(answers)):
            raise ArgumentError(
                f"score needs one target for each input, or one of either, but has {len(answers)} for {len(sources)}"
            )
        _report([isinstance(source.ids, Truncated) for source in sources], max_input_tokens)
        if len(sources) == 1:
            pairs: list[scoring.Pair] = [(sources[0], answers)] * bool(answers)
        else:
            answers *= len(sources) // max(len(answers), 1)
            pairs = [(source, [ids]) for source, ids in zip(sources, answers, strict=True)]
        logprobs = scoring.teacher_forced(frontend, pairs, progress=progress)
        return [*self._tensor(np.concatenate(logprobs)).split([*map(len, answers)])] if pairs else []

    @_checking_keywords
    def rank(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        template: str = RANK_TEMPLATE,
        labels: Sequence[str] = RANK_LABELS,
        top_k: int | None = None,
        max_input_tokens: int | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        progress: bool = False,
    ) -> list[Ranked]:
        """The documents by their relevance to the query, best first, with the scores that monoT5 gives.

        A score is the log-softmax of the first label, over the labels' first tokens. Only a document is ever cut.
        """
        if not isinstance(query, str):
            raise ArgumentTypeError(f"the query must be a string, not {type(query).__name__}")
        kept = None if top_k is None else integer(0).check("top_k", top_k)
        rows = in_template(
            _rows(documents, None, max_input_tokens, "document"), frame_of(template, "document", query=query)
        )
        judge = scoring.ranker(self._frontend.in_languages(source_lang, target_lang), labels)
        return scoring.ranked(self._judged(judge, rows, progress))[:kept]

    @_checking_keywords
    def classify(
        self,
        inputs: Inputs,
        labels: Iterable[str] | Iterable[Sequence[int]] | None = None,
        *,
        attention_mask: Mask | None = None,
        template: str | None = None,
        hypothesis_template: str | None = None,
        max_input_tokens: int | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        progress: bool = False,
    ) -> Tensor:
        """Each label's probability for each input: float32 [inputs, labels].

        It is the softmax of each label's log-probability as the answer, with its end token. A checkpoint with a
        classification head uses that instead. Given labels, an NLI head judges `hypothesis_template` for each.
        """
        judge = scoring.classifier(self._frontend.in_languages(source_lang, target_lang), labels, hypothesis_template)
        rows = _rows(inputs, attention_mask, max_input_tokens)
        rows = rows if template is None else in_template(rows, frame_of(template))
        return self._tensor(np.reshape(self._judged(judge, rows, progress), (len(rows), len(judge.labels))))

    def tokenize(self, text: str, *, source_lang: str | None = None, target_lang: str | None = None) -> list[int]:
        """The ids of an input, with its special tokens. No length limit applies, so it can measure a text."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"tokenize takes one string, not {type(text).__name__}")
        return self._reader.in_languages(source_lang, target_lang).languages.for_sources.encode(text)

    def detokenize(self, ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = True) -> str:
        """The text of some ids."""
        return self._reader.require_tokenizer().decode(self._reader.ids(ids, "ids"), skip_special_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GGUF of the weights as they are held, with the tokenizer and settings: whole, or not at all."""
        save_network(gguf_path(path), self._network, self._frontend.assets)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Model cannot be pickled or copied: call pentode.load in each process")

    def _judged(self, judge: scoring.Judge, rows: list[Row], progress: bool) -> list[np.ndarray]:
        prepared = sound(judge.prepare(rows))
        _report([own.is_truncated for own in prepared], rows[0].max_tokens if rows else None)
        return judge.run(prepared, progress=progress)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def _rows(inputs: Inputs, mask: Mask | None, max_input_tokens: object, what: str = "input") -> list[Row]:
    return rows_of(inputs, what, mask, checked("max_input_tokens", max_input_tokens))


def _one_row(input: Any, mask: Any) -> Row:
    if not isinstance(input, Mapping):
        return Row("input", input, mask)
    if len(rows := rows_of(input, "input", mask)) != 1:
        raise ArgumentError(f"the tokenizer's result has {len(rows)} inputs: give one, or use generate")
    return rows[0]


def _report(are_truncated: list[bool], limit: int | str | None) -> None:
    if count := sum(are_truncated):
        words = limit if isinstance(limit, str) else f"max_input_tokens ({limit})"
        log.warning("%d of %d inputs were cut to %s", count, len(are_truncated), words)
