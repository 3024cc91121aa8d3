"""The public Model: text or ids in, text or tensors out."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.runtime.embedding import Embedder, embedder_of
from pentode.runtime.engine.defaults import resolve_options
from pentode.runtime.engine.generator import Generator
from pentode.runtime.engine.options import Options, checked_options
from pentode.runtime.files.assets import Assets
from pentode.runtime.inputs import InputReader, Inputs, Mask, Truncated, named_rows, read_mask
from pentode.runtime.models.t5 import passes
from pentode.runtime.models.t5.network import Network
from pentode.runtime.models.t5.pool import Pool
from pentode.runtime.saving import gguf_path, save_network

log = logging.getLogger("pentode")

# One pass takes no more rows than these, unless a single sequence has more.
_SOURCE_ROWS = 8192
_TARGET_ROWS = 1024  # each holds a row of logits
_PADDED_ROWS = 2**14  # that are pooled at once


@dataclass(frozen=True)
class Generation:
    """One generated sequence."""

    text: str | None
    """Without special tokens, unless they were asked for. None if the model has no tokenizer."""
    ids: list[int]
    """Without the start token, and with the end token if one was reached."""
    score: float
    """The sum of the tokens' log-probabilities; for beams, over `len(ids) ** length_penalty`."""
    finish_reason: Literal["stop", "length"]


class Model:
    """A T5 model, made by `pentode.load`. Threads may share one."""

    def __init__(self, network: Network, assets: Assets, dtype: torch.dtype) -> None:
        self._network, self._assets, self._dtype = network, assets, dtype
        self._reader = InputReader(assets.tokenizer, network.config)
        self._generator, self._encoder_passes = Generator(network), Pool(network, passes.EncoderPass)

    @property
    def device(self) -> torch.device:
        return self._network.backend.device

    def generate(
        self, inputs: Inputs, *, attention_mask: Mask | None = None, skip_special_tokens: bool = True, **options: Any
    ) -> list[Generation]:
        """`num_return_sequences` results for each input, flat and in input order.

        The options are max_new_tokens, min_new_tokens, num_beams, length_penalty, early_stopping, do_sample,
        temperature, top_k, top_p, repetition_penalty, no_repeat_ngram_size, num_return_sequences and seed. They mean
        what they mean in transformers, and one that is not given comes from the checkpoint's generation settings.
        Padding at either end of an input is dropped. With an `attention_mask`, that alone says what is hidden.
        """
        checked, sources = self._options(options), self._reader.sources(inputs, attention_mask)
        return self._generate(sources, checked, range(len(sources)), skip_special_tokens)

    def stream(self, text: str | Sequence[int], *, skip_special_tokens: bool = True, **options: Any) -> Iterator[str]:
        """Pieces of one answer as they are written, which join to the text that `generate` gives with one beam.

        It takes the options of `generate`, for one beam and one sequence.
        """
        single = {"num_beams": 1, "num_return_sequences": 1}
        if any(checked_options(options).get(name, 1) > 1 for name in single):
            raise ArgumentError("stream writes one sequence with one beam: use generate for more")
        growing = self._generator.stream(self._reader.unpadded(text, "input"), self._options(options | single))
        return self._reader.require_tokenizer().decode_stream(growing, skip_special_tokens)

    def embed(self, inputs: Inputs, *, pooling: str | None = None, normalize: bool | None = None) -> Tensor:
        """One float32 vector for each input: as the checkpoint's modules.json says, or else the mean of its tokens'.

        `pooling` takes the place of the checkpoint's own, and `normalize` adds or removes the scaling to length 1.
        """
        embedder, rows = self._embedder.with_options(pooling, normalize), named_rows(inputs, "input")
        if embedder.prompt and not all(isinstance(row, str) for _, row in rows):
            raise ArgumentTypeError("this model puts a prompt before each text, so embed takes text and not ids")
        sources = [
            self._reader.unpadded(
                embedder.text(row) if isinstance(row, str) else row, name, max_tokens=embedder.max_tokens
            )
            for name, row in rows
        ]
        if cut := sum(isinstance(ids, Truncated) for ids in sources):
            log.warning(
                "%d of %d texts were cut to the model's max_seq_length of %d", cut, len(rows), embedder.max_tokens
            )
        return self._embed(sources, embedder)

    def encode(self, inputs: Inputs, attention_mask: Mask | None = None) -> Tensor:
        """The encoder's output, [batch, length, d_model], with zeros after each input that is short of the longest.

        A token is hidden only where `attention_mask` is 0, never for its id. As in transformers it still has an output.
        """
        sources = self._reader.many(inputs, "input")
        lengths = [len(ids) for ids in sources]
        mask = None if attention_mask is None else read_mask(attention_mask, lengths)
        shape = len(sources), max(lengths, default=0), self._network.config.width
        encoded = torch.zeros(shape, dtype=self._dtype, device=self.device)
        for run in _runs([length / _SOURCE_ROWS for length in lengths]):
            visible = list(chain.from_iterable(mask[run])) if mask else []
            sizes = passes.EncodingShape.holding(self._network.backend, lengths[run], bool(mask), self._dtype)
            with self._encoder_passes.borrow(sizes) as encoder_pass:
                encoder_pass.run(sources[run], visible, encoded[run])
        return encoded

    def logits(self, source_ids: Sequence[int] | Tensor, target_ids: Sequence[int] | Tensor) -> Tensor:
        """Teacher-forced logits for one pair: float32 [len(target_ids), vocabulary]. Row i predicts target i."""
        source, target = self._reader.one(source_ids, "source_ids"), self._reader.one(target_ids, "target_ids")
        logits = passes.teacher_force(self._network, [source], [target])
        passes.require_number(float(logits.sum()))
        return logits

    def score(self, inputs: Inputs, targets: Inputs, *, attention_mask: Mask | None = None) -> list[Tensor]:
        """For each pair, the log-probability of each target token: float32 [target length].

        Padding at either end of an input or a target is dropped, and so is -100. The mask is for the inputs.
        """
        sources, answers = self._reader.sources(inputs, attention_mask), self._reader.targets(targets)
        if len(sources) != len(answers):
            raise ArgumentError(f"score needs one target for each input, but has {len(answers)} for {len(sources)}")
        shares = [max(len(s) / _SOURCE_ROWS, len(t) / _TARGET_ROWS) for s, t in zip(sources, answers, strict=True)]
        scores: list[Tensor] = []
        for run in _runs(shares):
            logits = passes.teacher_force(self._network, sources[run], answers[run])
            ids = passes.packed_ids(answers[run]).to(self.device, torch.int64)
            chosen = logits.log_softmax(-1).gather(1, ids[:, None])[:, 0]
            passes.require_number(float(chosen.sum()))
            scores += chosen.split([len(answer) for answer in answers[run]])
        return scores

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, with the end token. No length limit applies, so it can measure a text for splitting."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"tokenize takes one string, not {type(text).__name__}")
        return self._reader.require_tokenizer().encode(text)

    def detokenize(self, ids: Sequence[int] | Tensor, *, skip_special_tokens: bool = True) -> str:
        """The text of some ids."""
        return self._reader.require_tokenizer().decode(self._reader.ids(ids, "ids"), skip_special_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GGUF of the weights as they are held, with the tokenizer and settings: whole, or not at all."""
        save_network(gguf_path(path), self._network, self._assets)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Model cannot be pickled or copied: call pentode.load in each process")

    @cached_property
    def _embedder(self) -> Embedder:
        with torch.inference_mode(False):
            return embedder_of(self._assets.sentence_modules, self._network.config.width, self.device)

    def _options(self, arguments: Mapping[str, Any]) -> Options:
        self._network.require_decoder()
        return resolve_options(self._assets.generation, arguments)

    def _generate(
        self,
        sources: list[list[int]],
        options: Options,
        indices: Sequence[int],
        skip_special_tokens: bool | None = True,
    ) -> list[Generation]:
        """From checked ids. With the seed, an input's index decides its random draws. None leaves decoding to a job."""
        answers, tokenizer = self._generator.generate(sources, options, indices), self._reader.tokenizer
        texts: Sequence[str | None] = [None] * len(answers)
        if tokenizer and skip_special_tokens is not None:
            texts = tokenizer.decode_many([answer.ids for answer in answers], skip_special_tokens)
        end_tokens = self._network.config.end_tokens
        return [
            Generation(
                text, answer.ids, answer.score, "stop" if answer.ids and answer.ids[-1] in end_tokens else "length"
            )
            for text, answer in zip(texts, answers, strict=True)
        ]

    def _embed(self, sources: Sequence[list[int]], embedder: Embedder) -> Tensor:
        prompt_tokens = len(self.tokenize(embedder.text(""))) - 1 if embedder.prompt else 0
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))  # for little padding
        vectors, first = torch.empty(len(sources), embedder.width, dtype=torch.float32, device=self.device), 0
        while first < len(order):
            run = order[first : first + max(1, _PADDED_ROWS // len(sources[order[first]]))]
            rows = [sources[index] for index in run]
            vectors[run] = embedder.vectors(self.encode(rows), [*map(len, rows)], prompt_tokens)
            first += len(run)
        passes.require_number(float(vectors.sum()))
        return vectors


def _runs(shares: list[float]) -> Iterator[slice]:
    """Cut a list into runs whose shares add up to no more than 1."""
    first, total = 0, 0.0
    for index, share in enumerate(shares):
        if index > first and total + share > 1:
            yield slice(first, index)
            first, total = index, 0.0
        total += share
    if shares:
        yield slice(first, len(shares))
