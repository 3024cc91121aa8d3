"""The public Model: text or ids in, text or tensors out."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.files.tokenizer import Tokenizer
from pentode.generation.batch import require_number
from pentode.generation.generator import Generator
from pentode.generation.options import Options
from pentode.model.inputs import InputReader, Inputs, read_mask, without_padding
from pentode.model.saving import gguf_path, save_network
from pentode.t5 import passes
from pentode.t5.network import Network
from pentode.t5.pool import Pool

# One pass takes no more rows than these, unless a single sequence has more.
_SOURCE_ROWS = 8192
_TARGET_ROWS = 1024  # each holds a row of logits


@dataclass(frozen=True)
class Generation:
    """One generated sequence."""

    text: str | None
    """Without special tokens. None if the model has no tokenizer."""
    ids: list[int]
    """Without the start token, and with the end token if one was reached."""
    score: float
    """The sum of the tokens' log-probabilities; for beams, over `len(ids) ** length_penalty`."""
    finish_reason: Literal["stop", "length"]


class Model:
    """A T5 model, made by `pentode.load`. Threads may share one."""

    def __init__(self, network: Network, tokenizer: Tokenizer | None, dtype: torch.dtype) -> None:
        self._network, self._dtype = network, dtype
        self._reader = InputReader(tokenizer, network.config.vocabulary)
        self._generator, self._encoder_passes = Generator(network), Pool(network, passes.EncoderPass)

    @property
    def device(self) -> torch.device:
        return self._network.backend.device

    def generate(
        self,
        inputs: Inputs,
        *,
        max_new_tokens: int = 256,
        min_new_tokens: int = 0,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        early_stopping: bool | Literal["never"] = False,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = 50,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        no_repeat_ngram_size: int = 0,
        num_return_sequences: int = 1,
        seed: int | None = None,
    ) -> list[Generation]:
        """`num_return_sequences` results for each input, flat and in input order.

        The options mean what they mean in transformers. A seed repeats its samples within one release and device.
        """
        options = Options(
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            num_beams=num_beams,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            do_sample=do_sample,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            num_return_sequences=num_return_sequences,
            seed=seed,
        )
        sources = self._reader.many(inputs, "input")
        return self._generate(sources, options, range(len(sources)))

    def stream(self, text: str | Sequence[int], **options: Any) -> Iterator[str]:
        """Pieces of one answer as they are written, which join to the text that `generate` gives.

        It takes the options of `generate`, for one beam and one sequence.
        """
        if unknown := options.keys() - Options.__dataclass_fields__:
            raise ArgumentTypeError(f"stream has no option {', '.join(sorted(unknown))}")
        checked = Options(**options)
        if checked.num_beams > 1 or checked.num_return_sequences > 1:
            raise ArgumentError("stream writes one sequence with one beam: use generate for more")
        self._network.require_decoder()
        growing = self._generator.stream(self._unpadded(self._reader.one(text, "input")), checked)
        return _new_text(growing, self._reader.require_tokenizer())

    def encode(self, inputs: Inputs, attention_mask: Tensor | Sequence[Sequence[int]] | None = None) -> Tensor:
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
        return passes.teacher_force(self._network, [source], [target])

    def score(self, inputs: Inputs, targets: Inputs) -> list[Tensor]:
        """For each pair, the log-probability of each target token: float32 [target length]."""
        sources = [self._unpadded(ids) for ids in self._reader.many(inputs, "input")]
        answers = self._reader.many(targets, "target")
        if len(sources) != len(answers):
            raise ArgumentError(f"score needs one target for each input, but has {len(answers)} for {len(sources)}")
        shares = [max(len(s) / _SOURCE_ROWS, len(t) / _TARGET_ROWS) for s, t in zip(sources, answers, strict=True)]
        scores: list[Tensor] = []
        for run in _runs(shares):
            logits = passes.teacher_force(self._network, sources[run], answers[run])
            ids = passes.packed_ids(answers[run]).to(self.device, torch.int64)
            chosen = logits.log_softmax(-1).gather(1, ids[:, None])[:, 0]
            require_number(float(chosen.sum()))
            scores += chosen.split([len(answer) for answer in answers[run]])
        return scores

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, with the end token. No length limit applies, so it can measure a text for splitting."""
        if not isinstance(text, str):
            raise ArgumentTypeError(f"tokenize takes one string, not {type(text).__name__}")
        return self._reader.require_tokenizer().encode(text)

    def detokenize(self, ids: Sequence[int] | Tensor) -> str:
        """The text of some ids, without special tokens."""
        return self._reader.require_tokenizer().decode(self._reader.ids(ids, "ids"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a GGUF of the weights as they are held, with the tokenizer. It appears whole or not at all."""
        save_network(gguf_path(path), self._network, self._reader.tokenizer)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Model cannot be pickled or copied: call pentode.load in each process")

    def _generate(
        self, sources: list[list[int]], options: Options, indices: Sequence[int], decodes: bool = True
    ) -> list[Generation]:
        """From checked ids. With the seed, an input's index decides its random draws. A job decodes for itself."""
        sources = [self._unpadded(ids) for ids in sources]
        tokenizer, end_token = self._reader.tokenizer, self._network.config.end_token
        return [
            Generation(
                text=tokenizer.decode(answer.ids) if tokenizer and decodes else None,
                ids=answer.ids,
                score=answer.score,
                finish_reason="stop" if answer.ids[-1:] == [end_token] else "length",
            )
            for answer in self._generator.generate(sources, options, indices)
        ]

    def _unpadded(self, ids: list[int]) -> list[int]:
        return without_padding(ids, self._network.config.end_token, self._network.config.pad_token)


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


def _new_text(growing: Iterator[list[int]], tokenizer: Tokenizer) -> Iterator[str]:
    text, shown = "", 0
    for ids in growing:
        text = tokenizer.decode(ids)
        settled = len(text.rstrip("\N{REPLACEMENT CHARACTER}"))  # a character may be split over byte tokens
        if settled > shown:
            yield text[shown:settled]
            shown = settled
    if text[shown:]:
        yield text[shown:]
