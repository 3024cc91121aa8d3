"""Each side against transformers in float32: whether a timed answer is right, and what its format costs."""

import json
import math
from functools import cached_property
from importlib import metadata

import torch
from cpu_rivals import Transformers
from quality import measure, reference_answers
from workloads import MODEL, shortfall

from pentode.bench.report import hardware
from pentode.runtime.files.output import whole_file

# The most error that is not wrong, in float32 and quantized. An unrelated answer has about 1.
EXACT, ROUNDED = 1e-3, 0.3


class Judge:
    def __init__(self, folder):
        self._reference, self._cache = Transformers(), folder / "quality.json"

    def error(self, work, answer):
        """Of an encoder's output, 1 less the least cosine of a token. Of ids, their shortfall."""
        if not work.new_tokens:
            exact, answer = self._reference.runner(work)().double(), torch.as_tensor(answer)
            if answer.shape != exact.shape:
                return math.inf
            return 1 - float(torch.cosine_similarity(answer.double(), exact, dim=-1).min())
        if [len(ids) for ids in answer] != [work.new_tokens] * len(work.sources):
            return math.inf
        logits = torch.cat([self._reference.logits(*pair) for pair in zip(work.sources, answer, strict=True)])
        return shortfall(logits, answer)

    def quality(self, side):
        kl, agreement = measure(side, *self._answers)
        return {"mean_kl": kl, "same_top_token": agreement}

    def rival_quality(self, name, rival):
        """It is kept in the folder, for as long as the rival's version and the processor, which picks its kernels."""
        key = f"{name}, {metadata.version(rival.package)}, {hardware(torch.device('cpu'))['processor']}"
        known = json.loads(self._cache.read_text()) if self._cache.exists() else {}
        if key not in known:
            known[key] = self.quality(rival)
            with whole_file(self._cache) as file:
                file.write(json.dumps(known, indent=2).encode())
        return known[key]

    @cached_property
    def _answers(self):
        return reference_answers(MODEL)
