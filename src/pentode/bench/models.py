"""Time a model beside transformers, check its answers, and measure what quantisation lost."""

import math
import os
from typing import Any

import torch

from pentode.backends.select import backend_for
from pentode.backends.twin import TwinBackend
from pentode.bench.limits import Limits
from pentode.bench.result import OURS, Result
from pentode.bench.rival import load_rival, rival_runner
from pentode.bench.timing import repeated, seconds_of, time_in_turns
from pentode.bench.workloads import SHAPES, WORDS, Workload, pentode_runner, workload, workload_cost
from pentode.core.errors import ModelError
from pentode.core.facts import dtype_name
from pentode.files.stored import Blocks
from pentode.formats import WritableFormat
from pentode.model.load import model_of
from pentode.model.model import Model
from pentode.model.opening import open_checkpoint
from pentode.quantize import quality
from pentode.quantize.prompts import PROMPTS
from pentode.t5.network import Network
from pentode.t5.passes import teacher_force
from pentode.t5.weights import load_weights

_PROMPTS = PROMPTS[::4]
# For float32, and for 16-bit arithmetic or inputs that are rounded to 8 bits.
_EXACT, _ROUNDED = 1e-3, 0.15


class ModelBench:
    """A loaded model. `notes` gathers what the figures cannot say."""

    def __init__(
        self, source: str, tokenizer: str | None, quant: WritableFormat | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        checkpoint, text_codec = open_checkpoint(source, tokenizer)
        backend, twin = backend_for(device), TwinBackend(device)
        has_blocks = any(isinstance(tensor, Blocks) for tensor in checkpoint.tensors.values())
        self.notes: list[str] = []
        self.workloads = [name for name, (_, new_tokens) in SHAPES.items() if checkpoint.has_decoder or not new_tokens]
        self._config, self._quant = checkpoint.config, quant
        self._model = model_of(checkpoint, text_codec, backend, quant, dtype)
        self._arithmetic = "int8" if quant or has_blocks else dtype_name(dtype)
        self._tolerance = _EXACT if self._arithmetic == "float32" else _ROUNDED

        self._quality: dict[str, dict[str, float]] = {}
        if self._arithmetic != "float32":
            original = model_of(checkpoint, text_codec, backend, None, torch.float32, expands=True)
            self._quality = self._measure_quality(original, has_text=text_codec is not None)
            del original
        if has_blocks:
            self.notes.append("The file is already quantised, so quality is against its own weights in float32.")

        # The same weights, rounded alike, under plain PyTorch in float32.
        weights = load_weights(checkpoint, twin, quant, dtype)
        self._twin = Network(checkpoint.config, weights, twin, torch.float32, torch.float32)
        try:
            self._rival = load_rival(os.path.expanduser(source), checkpoint.has_decoder, device, dtype)
        except ModelError as reason:
            self._rival = None
            self.notes.append(f"There is no rival: {reason}.")

    def time(self, name: str, limits: Limits, rounds: int) -> Result:
        work, config, answers = self._workload(name), self._config, {}
        calls = {OURS: pentode_runner(self._model, work)}
        if self._rival:
            calls["transformers"] = rival_runner(self._rival, work, config.start_token, config.end_token)

        def keep(side: str) -> None:
            answers[side] = calls[side]()

        runners = {side: repeated(keep, [side], 1, self._model.device.type) for side in calls}
        first_calls = {side: seconds_of(run) for side, run in runners.items()}
        times = time_in_turns(runners, rounds, warms=False)

        if self._rival and not self._quant and not self._error(work, answers["transformers"]) <= self._tolerance:
            self.notes.append(
                f"On {name}, transformers' answer is not the reference's: it may read the model otherwise."
            )
        cost, error = workload_cost(self._twin, work), self._error(work, answers[OURS])
        limit, floor = limits.binding(cost, "read", self._arithmetic)
        inputs = f"{len(work.sources)} sources of {sum(map(len, work.sources))} tokens, and {work.new_tokens} new each"
        lost = self._quality.get(name, {})
        return Result(name, inputs, times, first_calls, cost, limit, floor, error, self._tolerance, lost)

    def _workload(self, name: str) -> Workload:
        return workload(*SHAPES[name], words=min(self._config.vocabulary, WORDS), end_token=self._config.end_token)

    def _error(self, work: Workload, answer: Any) -> float:
        """Of embeddings, the relative distance. Of ids, the most that one falls short of the twin's own choice.

        That is a share of the choice's lead over the mean logit. Equal ids cannot be asked: a near tie changes them.
        """
        if not work.new_tokens:
            exact = Model(self._twin, None, torch.float32).encode(work.sources)
            return float((answer - exact).norm() / exact.norm())
        logits = teacher_force(self._twin, work.sources, answer)
        mean = logits.mean(1)
        logits[:, self._config.end_token] = -math.inf
        best, chosen = logits.amax(1), logits.gather(1, torch.tensor(answer, device=logits.device).view(-1, 1))[:, 0]
        return float(((best - chosen) / (best - mean)).max())

    def _measure_quality(self, original: Model, has_text: bool) -> dict[str, dict[str, float]]:
        """For each workload."""
        prompts: Any = _PROMPTS if has_text else [[source] for source in self._workload("batch").sources]
        of_encoder = of_decoder = _numbers(quality.of_embeddings(original, self._model, prompts))
        if not has_text:
            self.notes.append("With no tokenizer, quality is the encoder's alone, on random ids: give --tokenizer.")
        elif "decode" in self.workloads:
            of_decoder = _numbers(quality.of_answers(original, self._model, prompts))
        return {"decode": of_decoder, "encode": of_encoder, "batch": of_decoder}


def _numbers(measured: quality.Quality) -> dict[str, float]:
    return {heading: float(figure.replace("%", "e-2")) for heading, figure in measured.figures.items()}
