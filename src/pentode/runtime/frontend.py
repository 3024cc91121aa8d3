"""The engine as its clients, `Model` and jobs, see it: checked ids go in, and ids or tensors come out."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from pentode.core.errors import ArgumentError, ModelError
from pentode.runtime.controls import Controls
from pentode.runtime.embedding import Embedder, embedder_of
from pentode.runtime.engine.loop import EngineLoop
from pentode.runtime.engine.request import Advance, Encode, Ids, Item, Request, Source, not_a_number
from pentode.runtime.files.assets import Assets
from pentode.runtime.generation_config import forced_first, resolve_options
from pentode.runtime.inputs import InputReader
from pentode.runtime.network import Network
from pentode.runtime.options import NEVER_KEPT, Options, checked_options

_PADDED_ROWS = 2**14  # that are pooled at once
_KEPT_OPTIONS = 64
_KEYWORDS = "attention_mask", "input_ids", "skip_special_tokens", "template", "progress"  # beside a call's options


class Frontend:
    """If a call `keeps_going`, an input's error takes the place of its result. Otherwise the first is raised."""

    def __init__(self, network: Network, assets: Assets, dtype: torch.dtype) -> None:
        self.network, self.assets, self.dtype, self.device = network, assets, dtype, network.backend.device
        self.reader = InputReader(assets.tokenizer, network.config, forced_first(assets.generation))
        self.controls, self.loop = Controls(self.reader, network.config), EngineLoop(network)
        self._watcher: Callable[[Request], None] | None = None
        # Resolving options is half the cost of a `submit`, and most calls repeat another's.
        self._resolved = lru_cache(_KEPT_OPTIONS)(partial(_resolved, assets.generation, network.config.max_tokens))
        weakref.finalize(self, self.loop.stop).atexit = False
        network.backend.copy_to_host(network.backend.empty(1))()  # the weights may be on their way, on another stream

    @cached_property
    def embedder(self) -> Embedder:
        with torch.inference_mode(False):
            return embedder_of(self.assets.sentence_modules, self.network.config.width, self.device)

    def require_head(self) -> None:
        if not self.network.has_decoder:
            raise ModelError("this checkpoint holds only an encoder: it can encode, but not generate or score")
        if self.network.classifier:
            raise ModelError("this checkpoint has a classification head: it can classify, but not generate or score")

    def options(self, arguments: Mapping[str, Any]) -> Options:
        self.require_head()
        given = checked_options(arguments, _KEYWORDS)
        return (self._resolved if NEVER_KEPT.isdisjoint(given) else self._resolved.__wrapped__)(**given)

    def run(self, items: Sequence[Item], keeps_going: bool = False, advance: Advance | None = None) -> list[Any]:
        if not items:
            return []
        request = Request(items, keeps_going, advance)
        if self._watcher:
            self._watcher(request)
        return self.loop.run(request)

    def watched_by(self, watcher: Callable[[Request], None]) -> "Frontend":
        """The same engine, for a caller that must be able to cancel each request that it waits for."""
        watched = copy(self)
        watched._watcher = watcher
        return watched

    def in_languages(self, source_lang: object, target_lang: object) -> "Frontend":
        """The same engine, with a reader for these languages."""
        if (reader := self.reader.in_languages(source_lang, target_lang)) is self.reader:
            return self
        own = copy(self)
        own.reader = reader
        return own

    @contextmanager
    def showing(self, progress: bool, total: int) -> Iterator[Advance | None]:
        """A progress bar, if one is wanted."""
        if not progress:
            yield None
            return
        from tqdm.auto import tqdm

        with tqdm(total=total, unit="input", smoothing=0) as bar:  # inputs end in bursts, so only their mean rate helps
            yield bar.update

    def encode(
        self, sources: Sequence[Source], keeps_going: bool = False, advance: Advance | None = None
    ) -> tuple[Tensor, list[Exception | None]]:
        """[sources, length, width], with zeros after each that is short of the longest."""
        backend, lengths = self.network.backend, [len(source.ids) for source in sources]
        shape = len(sources), max(lengths, default=0), self.network.config.width
        with backend.on_engine_stream(), torch.inference_mode(False):
            padded = torch.zeros(shape, dtype=self.dtype, device=self.device)
            items = [Encode(source, out[:length]) for source, out, length in zip(sources, padded, lengths, strict=True)]
        errors = self.run(items, keeps_going, advance)
        return backend.hand_over(padded), errors

    def embed(
        self, sources: Sequence[Ids], embedder: Embedder, keeps_going: bool = False, advance: Advance | None = None
    ) -> tuple[Tensor, dict[int, Exception]]:
        """The vectors, and by its index the error of any that has none."""
        prompt_tokens = len(self.reader.require_tokenizer().encode(embedder.text(""))) - 1 if embedder.prompt else 0
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))  # for little padding
        vectors = torch.empty(len(sources), embedder.width, dtype=torch.float32, device=self.device)
        errors, first = dict[int, Exception](), 0
        while first < len(order):
            run = order[first : first + max(1, _PADDED_ROWS // len(sources[order[first]]))]
            states, outcomes = self.encode([Source(sources[index]) for index in run], keeps_going, advance)
            vectors[run] = embedder.vectors(states, [len(sources[index]) for index in run], prompt_tokens)
            errors |= {index: error for index, error in zip(run, outcomes, strict=True) if error}
            first += len(run)
        errors = dict.fromkeys(vectors.sum(1).isnan().nonzero()[:, 0].tolist(), not_a_number()) | errors
        if errors and not keeps_going:
            raise errors[min(errors)]
        return vectors, errors


def _resolved(settings: Mapping[str, Any], positions: int, /, **given: Any) -> Options:
    for name in ("min_new_tokens", "max_new_tokens", "min_length", "max_length"):
        if given.get(name, 0) > (most := positions + name.endswith("length")):
            raise ArgumentError(f"{name} can be at most {most}, since this model has {positions} positions")
    return resolve_options(settings, given)
