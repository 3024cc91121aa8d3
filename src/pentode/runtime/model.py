"""The public Model: text or ids in, text or tensors out."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ArgumentTypeError
from pentode.runtime.engine.options import checked_options
from pentode.runtime.engine.request import Generate, Source
from pentode.runtime.files.assets import Assets
from pentode.runtime.frontend import Frontend
from pentode.runtime.generation import Generation, Request, generations
from pentode.runtime.inputs import Inputs, Mask, Truncated, named_rows
from pentode.runtime.models.t5.network import T5
from pentode.runtime.saving import gguf_path, save_network

log = logging.getLogger("pentode")


class Model:
    """A model, made by `pentode.load`. Any threads and event loops may share one, and their calls share one batch."""

    def __init__(self, network: T5, assets: Assets, dtype: torch.dtype) -> None:
        self._network, self._frontend = network, Frontend(network, assets, dtype)
        self._reader = self._frontend.reader

    @property
    def device(self) -> torch.device:
        return self._frontend.device

    def generate(
        self, inputs: Inputs, *, attention_mask: Mask | None = None, skip_special_tokens: bool = True, **options: Any
    ) -> list[Generation]:
        """`num_return_sequences` results for each input, flat and in input order.

        The options, such as max_new_tokens and num_beams, mean what they mean in transformers. One that is not given
        comes from the checkpoint's generation settings. Padding at either end of an input is dropped. With an
        `attention_mask`, that alone says what is hidden.
        """
        frontend = self._frontend
        checked, sources = frontend.options(options), self._reader.sources(inputs, attention_mask)
        results = frontend.run(frontend.generation(sources, checked, range(len(sources))))
        return generations(frontend, [answer for answers in results for answer in answers], skip_special_tokens)

    def submit(
        self,
        input: str | Sequence[int] | Tensor,
        *,
        attention_mask: Sequence[int] | Tensor | None = None,
        skip_special_tokens: bool = True,
        **options: Any,
    ) -> Request:
        """Queue one input with the options of `generate`, and return at once. It joins the batch that is running."""
        return Request(self._frontend, self._item(input, attention_mask, options), skip_special_tokens)

    def stream(self, text: str | Sequence[int], *, skip_special_tokens: bool = True, **options: Any) -> Iterator[str]:
        """Pieces of one answer as they are written, which join to the text that `generate` gives with one beam.

        It takes the options of `generate`, for one beam and one sequence. Closing the iterator cancels the answer.
        """
        single = {"num_beams": 1, "num_return_sequences": 1}
        if any(checked_options(options).get(name, 1) > 1 for name in single):
            raise ArgumentError("stream writes one sequence with one beam: use generate for more")
        item = self._item(text, None, options | single)
        self._reader.require_tokenizer()

        def pieces() -> Iterator[str]:
            request = Request(self._frontend, item, skip_special_tokens)
            try:
                yield from request
            finally:
                request.cancel()

        return pieces()

    def embed(self, inputs: Inputs, *, pooling: str | None = None, normalize: bool | None = None) -> Tensor:
        """One float32 vector for each input: as the checkpoint's modules.json says, or else the mean of its tokens'.

        `pooling` takes the place of the checkpoint's own, and `normalize` adds or removes the scaling to length 1.
        """
        embedder, rows = self._frontend.embedder.with_options(pooling, normalize), named_rows(inputs, "input")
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
        return self._frontend.embed(sources, embedder)[0]

    def encode(self, inputs: Inputs, attention_mask: Mask | None = None) -> Tensor:
        """The encoder's output, [batch, length, d_model], with zeros after each input that is short of the longest.

        A token is hidden only where `attention_mask` is 0, never for its id. As in transformers it still has an output.
        """
        return self._frontend.encode(self._reader.whole(inputs, attention_mask))[0]

    def logits(self, source_ids: Sequence[int] | Tensor, target_ids: Sequence[int] | Tensor) -> Tensor:
        """Teacher-forced logits for one pair: float32 [len(target_ids), vocabulary]. Row i predicts target i."""
        source, target = self._reader.one(source_ids, "source_ids"), self._reader.one(target_ids, "target_ids")
        logits: Tensor = self._frontend.score([Source(source)], [target], wants_logits=True)[0]
        return logits

    def score(self, inputs: Inputs, targets: Inputs, *, attention_mask: Mask | None = None) -> list[Tensor]:
        """For each pair, the log-probability of each target token: float32 [target length].

        Padding at either end of an input or a target is dropped, and so is -100. The mask is for the inputs.
        """
        sources, answers = self._reader.sources(inputs, attention_mask), self._reader.targets(targets)
        if len(sources) != len(answers):
            raise ArgumentError(f"score needs one target for each input, but has {len(answers)} for {len(sources)}")
        return self._frontend.score(sources, answers)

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
        save_network(gguf_path(path), self._network, self._frontend.assets)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a Model cannot be pickled or copied: call pentode.load in each process")

    def _item(self, row: object, mask: object, options: dict[str, Any]) -> Generate:
        checked = self._frontend.options(options)
        return self._frontend.generation([self._reader.source(row, mask, "input")], checked, [0])[0]
