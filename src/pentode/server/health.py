"""Warming the engine before the first request, and telling whether it still works."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import Any

from pentode.core.errors import ArgumentError, first_line
from pentode.runtime.engine.request import Score, Source
from pentode.runtime.frontend import Frontend
from pentode.runtime.generation import Generator
from pentode.runtime.inputs import Row

log = logging.getLogger("pentode")

_TRUST_SECONDS = 5  # for which an answer shows that the engine works
_PATIENCE_SECONDS = 0.5  # of /health, since a probe may wait behind a long pass
_STALL_SECONDS = 600

_WARM_LENGTHS = [4], [40] * 20
_WARM_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    *(
        {"do_sample": samples, "temperature": 1.0, "num_beams": beams, "num_return_sequences": 1, **control}
        for samples, beams in ((False, 1), (True, 1), (False, 4))
        for control in ({}, {"stop": "."})
    ),
)


def warm_up(frontend: Frontend) -> None:
    """Compiles the kernels that requests will want. It raises if the model could serve none."""
    network, tokenizer = frontend.network, frontend.reader.require_tokenizer()
    word, target = tokenizer.encode("the"), tokenizer.for_targets().encode("the")
    for lengths in _WARM_LENGTHS:
        sources = [Source((word * length)[-min(length, network.config.max_tokens) :]) for length in lengths]
        frontend.encode(sources)
        if network.has_decoder and not network.classifier:
            frontend.run([Score(source, [target]) for source in sources])
            frontend.run([Score(sources[0], [target], "logits")])
            copying = {"num_beams": 1, "do_sample": False, "prefix": word * 2}  # from the source, so that it drafts
            for options in (*_WARM_OPTIONS, copying):
                with suppress(*[ArgumentError] * bool(options)):  # they may not suit the checkpoint's own
                    generator = Generator(frontend, frontend.options(options | {"max_new_tokens": 5, "seed": 0}))
                    generator.run(generator.call_prompts([Row("input", source.ids) for source in sources]))


class Health:
    """Unless a request has just succeeded, it sends one token through the engine."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._worked_at, self._probed_at = frontend, time.monotonic(), -math.inf
        self._probe: asyncio.Task[None] | None = None
        self._has_failed = False

    def note(self, has_worked: bool) -> None:
        self._worked_at = time.monotonic() if has_worked else -math.inf

    async def is_good(self) -> bool:
        now = time.monotonic()
        if not self._frontend.loop.is_alive:
            return False
        if now - self._worked_at < _TRUST_SECONDS:
            return True
        if self._probe is None or self._probe.done():
            self._probe, self._probed_at = asyncio.create_task(self._run_probe()), now
        await asyncio.wait([self._probe], timeout=_PATIENCE_SECONDS)
        return not self._has_failed and now - self._probed_at < _STALL_SECONDS

    async def _run_probe(self) -> None:
        try:
            await asyncio.to_thread(self._frontend.encode, [Source(self._frontend.network.config.end_tokens[:1])])
        except Exception as error:
            if not self._has_failed:
                log.error("The engine has stopped working: %s", first_line(error))
            self._has_failed = True
        else:
            self._has_failed, self._worked_at = False, time.monotonic()
