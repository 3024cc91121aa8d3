"""The engine as its clients, `Model` and jobs, see it: checked ids go in, and ids or tensors come out."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ModelError
from pentode.ir.slots import SamplingParams, candidate_count
from pentode.runtime.embedding import Embedder, embedder_of
from pentode.runtime.engine.loop import EngineLoop
from pentode.runtime.engine.options import Options, checked_options
from pentode.runtime.engine.request import Answer, Encode, Generate, Ids, Item, Request, Score, Source, not_a_number
from pentode.runtime.files.assets import Assets
from pentode.runtime.generation_config import resolve_options
from pentode.runtime.inputs import InputReader
from pentode.runtime.network import Network

_PADDED_ROWS = 2**14  # that are pooled at once
_KEPT_OPTIONS = 64


@lru_cache(_KEPT_OPTIONS)
def _sampling_params(options: Options, vocabulary: int) -> SamplingParams:
    values = {name: getattr(options, name) for name in SamplingParams.__dataclass_fields__}
    values["top_k"] = options.top_k if options.top_k < vocabulary else 0
    return SamplingParams(**values)


class Frontend:
    """If a call `keeps_going`, an input's error takes the place of its result. Otherwise the first is raised."""

    def __init__(self, network: Network, assets: Assets, dtype: torch.dtype) -> None:
        self.network, self.assets, self.dtype, self.device = network, assets, dtype, network.backend.device
        self.reader, self.loop = InputReader(assets.tokenizer, network.config), EngineLoop(network)
        # Resolving options is half the cost of a `submit`, and most calls repeat another's.
        self._resolved = lru_cache(_KEPT_OPTIONS)(lambda **given: resolve_options(assets.generation, given))
        weakref.finalize(self, self.loop.stop).atexit = False
        network.backend.copy_to_host(network.backend.empty(1))()  # the weights may be on their way, on another stream

    @cached_property
    def embedder(self) -> Embedder:
        with torch.inference_mode(False):
            return embedder_of(self.assets.sentence_modules, self.network.config.width, self.device)

    def require_decoder(self) -> None:
        if not self.network.has_decoder:
            raise ModelError("this checkpoint holds only an encoder: it can encode, but not generate or score")

    def options(self, arguments: Mapping[str, Any]) -> Options:
        self.require_decoder()
        return self._resolved(**checked_options(arguments))

    def sampling_params(self, options: Options) -> SamplingParams:
        config = self.network.config
        if candidate_count(options.num_beams, len(config.end_tokens)) > config.vocabulary:
            most = config.vocabulary // (1 + len(config.end_tokens))
            raise ArgumentError(f"num_beams can be at most {most}, for a vocabulary of {config.vocabulary} tokens")
        return _sampling_params(options, config.vocabulary)

    def generation(self, sources: Sequence[Source], options: Options, indices: Sequence[int]) -> list[Generate]:
        """With the seed, an input's index decides its random draws. A seed that is not given is drawn here and now."""
        seed, params, count = options.seed, self.sampling_params(options), options.num_return_sequences
        if seed is None:  # from PyTorch's generator, so that torch.manual_seed repeats a run as it does in transformers
            seed = int(torch.randint(2**62, (), device="cpu")) if options.do_sample else 0
        groups, answers = (count, 1) if options.samples_independently else (1, count)
        inputs = zip(sources, indices, strict=True)
        return [Generate(source, params, options.num_beams, groups, answers, seed, index) for source, index in inputs]

    def run(self, items: Sequence[Item], keeps_going: bool = False) -> list[Any]:
        return self.loop.run(Request(items, keeps_going)) if items else []

    def finish_reason(self, answer: Answer) -> Literal["stop", "length"]:
        return "stop" if answer.ids and answer.ids[-1] in self.network.config.end_tokens else "length"

    def score(
        self, sources: Sequence[Source], targets: Sequence[Ids], wants_logits: bool = False, keeps_going: bool = False
    ) -> list[Any]:
        self.require_decoder()
        results = self.run([Score(*pair, wants_logits) for pair in zip(sources, targets, strict=True)], keeps_going)
        return [self.network.backend.hand_over(x) if isinstance(x, Tensor) else x for x in results]

    def encode(self, sources: Sequence[Source], keeps_going: bool = False) -> tuple[Tensor, list[Exception | None]]:
        """[sources, length, width], with zeros after each that is short of the longest."""
        backend, lengths = self.network.backend, [len(source.ids) for source in sources]
        shape = len(sources), max(lengths, default=0), self.network.config.width
        with backend.on_engine_stream(), torch.inference_mode(False):
            padded = torch.zeros(shape, dtype=self.dtype, device=self.device)
            items = [Encode(source, out[:length]) for source, out, length in zip(sources, padded, lengths, strict=True)]
        errors = self.run(items, keeps_going)
        return backend.hand_over(padded), errors

    def embed(
        self, sources: Sequence[Ids], embedder: Embedder, keeps_going: bool = False
    ) -> tuple[Tensor, dict[int, Exception]]:
        """The vectors, and by its index the error of any that has none."""
        prompt_tokens = len(self.reader.require_tokenizer().encode(embedder.text(""))) - 1 if embedder.prompt else 0
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))  # for little padding
        vectors = torch.empty(len(sources), embedder.width, dtype=torch.float32, device=self.device)
        errors, first = dict[int, Exception](), 0
        while first < len(order):
            run = order[first : first + max(1, _PADDED_ROWS // len(sources[order[first]]))]
            states, outcomes = self.encode([Source(sources[index]) for index in run], keeps_going)
            vectors[run] = embedder.vectors(states, [len(sources[index]) for index in run], prompt_tokens)
            errors |= {index: error for index, error in zip(run, outcomes, strict=True) if error}
            first += len(run)
        errors = dict.fromkeys(vectors.sum(1).isnan().nonzero()[:, 0].tolist(), not_a_number()) | errors
        if errors and not keeps_going:
            raise errors[min(errors)]
        return vectors, errors
