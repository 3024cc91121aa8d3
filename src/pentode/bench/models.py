"""Time a model beside transformers, check their answers, and measure what quantization lost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pentode.backends.select import backend_for
from pentode.backends.twin import TwinBackend
from pentode.bench.limits import matmul_arithmetic
from pentode.bench.result import OURS, Result, Side
from pentode.bench.rival import RIVAL, load_rival, rival_runner
from pentode.bench.timing import Runner, Spread, repeated, seconds_of, time_in_turns
from pentode.bench.workloads import (
    SHAPES,
    WORDS,
    Workload,
    pentode_runner,
    shortfall,
    without_drafts,
    workload,
    workload_cost,
)
from pentode.core.errors import ModelError
from pentode.formats import WritableFormat
from pentode.runtime.files.assets import Assets
from pentode.runtime.files.stored import Blocks
from pentode.runtime.load import model_of
from pentode.runtime.model import Model
from pentode.runtime.models.transformer import Transformer
from pentode.runtime.models.weights import load_weights
from pentode.runtime.opening import open_checkpoint
from pentode.runtime.quantize import quality
from pentode.runtime.quantize.prompts import PROMPTS

_ROUNDS = 3
_PROMPTS = PROMPTS[::4]
# For float32; and for 16-bit arithmetic or inputs that are rounded to 8 bits, which cost up to 0.04 on small models.
_EXACT, _ROUNDED = 1e-3, 0.15

_Timed = dict[str, tuple[Spread, float, Any]]  # each side's times, its first call's, and its last answer


class ModelBench:
    """A checkpoint to time. `notes` gathers what the figures cannot say."""

    def __init__(self, source: str, quant: WritableFormat | None, device: torch.device, dtype: torch.dtype) -> None:
        self._source, self._quant, self._device, self._dtype = source, quant, device, dtype
        self._checkpoint, assets = open_checkpoint(source)
        self._assets = Assets(assets.tokenizer)  # decoding is greedy, whatever the checkpoint's own settings
        self._config = config = self._checkpoint.config
        ids = {"words": min(config.source_vocabulary, WORDS), "end_token": config.end_tokens[0]}
        fitted = partial(min, config.max_tokens)
        self._workloads = {
            name: workload([*map(fitted, lengths)], fitted(new_tokens), **ids)
            for name, (lengths, new_tokens) in SHAPES.items()
            if self._checkpoint.has_head or not new_tokens
        }
        has_blocks = any(isinstance(tensor, Blocks) for tensor in self._checkpoint.tensors.values())
        self._is_packed = has_blocks or quant is not None
        self._is_exact = dtype == torch.float32 and not self._is_packed
        self.names = list(self._workloads)
        self.notes = ["The file is already quantized, so quality is against its own weights in float32."] * has_blocks

    def run(self, names: list[str], announce: Callable[[str], None]) -> list[Result]:
        """In stages, each of which loads what it compares with and then frees it: a large model has little room."""
        announce("Loading the model")
        backend = without_drafts(backend_for(self._device))
        model = model_of(self._checkpoint, self._assets, backend, self._quant, self._dtype)
        timed = self._time(model, names, announce)
        qualities = {}
        if not self._is_exact:
            announce("Measuring quality")
            qualities = self._measure_quality(model, names)
        del model

        announce("Checking the answers")
        sides: dict[str, dict[str, Side]] = {name: {} for name in names}
        for side in timed[names[0]]:
            twin = self._twin(self._quant if side == OURS else None)
            if side == OURS:
                costs = {name: workload_cost(twin, self._workloads[name]) for name in names}
            for name in names:
                seconds, first, answer = timed[name][side]
                sides[name][side] = Side(seconds, first, _error(twin, self._workloads[name], answer))
            del twin
        return [
            Result(
                name=name,
                inputs=str(self._workloads[name]),
                cost=costs[name],
                traffic="read",
                arithmetic=matmul_arithmetic(self._device, self._dtype, self._is_packed),
                sides=sides[name],
                tolerance=_EXACT if self._is_exact else _ROUNDED,
                quality=qualities.get(name, {}),
            )
            for name in names
        ]

    def _time(self, model: Model, names: list[str], announce: Callable[[str], None]) -> dict[str, _Timed]:
        rival, timed = None, {}
        try:
            rival = load_rival(self._source, self._checkpoint.has_head, self._device, self._dtype)
        except ModelError as reason:
            self.notes.append(f"There is no rival: {reason}.")
        for name in names:
            announce(f"Timing {name}")
            calls = {OURS: pentode_runner(model, self._workloads[name])}
            if rival is not None:
                calls[RIVAL] = rival_runner(rival, self._workloads[name], self._config)
            timed[name] = _time_answers(calls, self._device)
        return timed

    def _measure_quality(self, model: Model, names: list[str]) -> dict[str, dict[str, float]]:
        backend = backend_for(self._device)
        original = model_of(self._checkpoint, self._assets, backend, None, torch.float32, expands=True)
        if self._assets.tokenizer:
            trial = quality.trial_of(_PROMPTS, self._assets.tokenizer, self._config)
        else:
            self.notes.append("The model has no tokenizer, so quality is the encoder's alone, on random ids.")
            trial = quality.Trial(self._workloads["encode"].sources)
        measures = {
            name: quality.of_answers
            if self._assets.tokenizer and self._workloads[name].new_tokens
            else quality.of_embeddings
            for name in names
        }
        figures = {measure: measure(original, model, trial).figures for measure in set(measures.values())}
        return {name: figures[measure] for name, measure in measures.items()}

    def _twin(self, quant: WritableFormat | None) -> Transformer:
        """The weights as a side has rounded them, under plain PyTorch in float32."""
        backend = TwinBackend(self._device)
        weights = load_weights(self._checkpoint, backend, quant, self._dtype)
        return Transformer(self._config, weights, backend, torch.float32, torch.float32)


def _time_answers(calls: dict[str, Runner], device: torch.device) -> _Timed:
    answers = {}

    def keep(side: str) -> None:
        answers[side] = calls[side]()

    runners = {side: repeated(keep, [side], 1, device.type) for side in calls}
    firsts = {side: seconds_of(run) for side, run in runners.items()}
    times = time_in_turns(runners, _ROUNDS, warms=False)
    return {side: (times[side], firsts[side], answers[side]) for side in calls}


def _error(twin: Transformer, work: Workload, answer: Any) -> float:
    """Of embeddings, the relative distance. Of ids, their shortfall."""
    reference = Model(twin, Assets(), torch.float32)
    if not work.new_tokens:
        exact = reference.encode(work.sources)
        return float((answer - exact).norm() / exact.norm())
    logits = torch.cat([reference.logits(*pair) for pair in zip(work.sources, answer, strict=True)])
    return shortfall(logits, answer, twin.config.end_tokens)
