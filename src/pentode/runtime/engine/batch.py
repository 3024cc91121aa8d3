"""The running batch for one number of beams: which sequence group has each place, and which have ended.

The host learns that from a snapshot of the slots, which it reads only once later steps are queued, so the device never
waits for it.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pentode.core.sizes import next_power_of_two
from pentode.ir.slots import ENDED, PAUSED
from pentode.runtime.engine.callback import Callback, Question
from pentode.runtime.engine.needs import Needs
from pentode.runtime.engine.request import Answer, not_a_number, start_of
from pentode.runtime.engine.sequence_group import SequenceGroup
from pentode.runtime.engine.slot_buffers import SlotBuffers
from pentode.runtime.engine.snapshot import Snapshot
from pentode.runtime.network import Network, Screening

Outcomes = list[tuple[SequenceGroup, list[Answer] | Exception]]


class _Copy(NamedTuple):
    running: dict[int, SequenceGroup]
    is_due: np.ndarray  # for each place, whether it has had all its steps, whatever the device says
    wait: Callable[[], Snapshot]


class Batch:
    """Its methods queue work, and only `collect` waits for any."""

    def __init__(self, network: Network, beams: int, candidates: int, notify: Callable[[], None]) -> None:
        """A callback's thread calls `notify` when it has answered."""
        self._network, self._backend, self.beams, self._notify = network, network.backend, beams, notify
        self.running: dict[int, SequenceGroup] = {}  # by place
        self.has_stepped = False  # since it was last empty
        self._width, self._clock = 0, 1  # places that a step runs; steps so far
        self._sampling = self._controlled = self.calling = 0  # how many groups sample, have controls, have a callback
        self._screened = 0  # and how many may have their head screened
        # Of each place, on that clock. The first is moved back by every draft, to stay a bound on the position.
        self._first_steps, self._last_steps = np.zeros((2, 0), np.int64)
        self._paused: dict[SequenceGroup, Question] = {}
        self._copies: deque[_Copy] = deque()
        self.buffers = SlotBuffers(network, beams, candidates, self.running)

    @property
    def is_paused(self) -> bool:
        """Whether every group waits for its callback."""
        return len(self._paused) == len(self.running)

    def admit(self, groups: Sequence[SequenceGroup], expected: int) -> None:
        """If the buffers must grow, they make room for so many more groups too."""
        count = len(self.running) + len(groups)
        places = [place for place in range(count) if place not in self.running][: len(groups)]
        self._width = max(self._width, self._backend.bucket(count))
        longest = max(len(group.item.prefix) + group.item.params.max_new_tokens for group in groups)
        if self._width > self.buffers.places or longest > self.buffers.slots.capacity:
            self._grow(self._backend.bucket(count + expected), next_power_of_two(longest))
        for place, group in zip(places, groups, strict=True):
            self.running[place], group.place = group, place
        self._count(groups, 1)
        self._first_steps[places] = [self._clock - len(group.item.prefix) for group in groups]
        self._last_steps[places] = [
            self._clock + (0 if x.item.callback else x.item.params.max_new_tokens) for x in groups
        ]
        self.buffers.start(groups)
        if self.calling:
            start, prefixes = self._network.config.start_token, {x: x.item.prefix for x in groups if x.item.callback}
            self._ask({group: [[start_of(ids, start), *ids]] * self.beams for group, ids in prefixes.items()})

    def remove(self, groups: Sequence[SequenceGroup], are_done: bool = False) -> None:
        places = [group.place for group in groups]
        if places and not are_done:
            self.buffers.set_done(places, ENDED)
        for group in groups:
            del self.running[group.place]
            if question := self._paused.pop(group, None):
                question.is_withdrawn = True
        self._count(groups, -1)
        self._last_steps[places] = 0
        if not self.running:
            self._width, self.has_stepped = 0, False
            self._copies.clear()

    def resume(self) -> Outcomes:
        """Let the groups whose callback has answered take one step. Removes those for which it raised."""
        if not self._paused:
            return []
        busy = {group.item.callback for group, question in self._paused.items() if question.allowed is None}
        answered = {group: x.allowed for group, x in self._paused.items() if group.item.callback not in busy}
        failed: Outcomes = [(group, x) for group, x in answered.items() if isinstance(x, Exception)]
        self.remove([group for group, _ in failed])
        if going := {group: x for group, x in answered.items() if isinstance(x, list)}:
            for group, allowed in going.items():
                group.allowed = allowed
                del self._paused[group]
            self.buffers.write_tables(going)
            self.buffers.set_done(places := [group.place for group in going], 0)
            self._last_steps[places] = self._clock + 1
        return failed

    def step(self, kv_cache: Tensor) -> None:
        """A few positions, and then a snapshot. A device that the host waits for anyway is first asked for news."""
        self._narrow()
        if steps := min(self._backend.steps_per_copy, self._steps_left):
            needs = self._needs
            for _ in range(steps):
                if drafted := self.buffers.step_drafts(needs, kv_cache):
                    self._first_steps -= drafted
                else:
                    self.buffers.program(self._width, needs, kv_cache)()
            self._clock, self.has_stepped = self._clock + steps, True
        if (steps or not self._copies) and (self._backend.copies_in_flight or self._has_news()):
            self._copies.append(self._copy())

    def collect(self) -> Outcomes:
        """Removes the groups that the oldest snapshot shows to have ended, and tells the listeners of the others."""
        if len(self._copies) <= (self._backend.copies_in_flight if self._steps_left else 0):
            return []
        running, is_due, wait = self._copies.popleft()
        seen, now = wait(), time.monotonic()
        is_nan = np.isnan(seen.running_scores.max(1)) | np.isnan(seen.scores.max(1))
        has_ended = (seen.done == ENDED) | (is_due & (seen.done != PAUSED)) | is_nan

        def current(chosen: np.ndarray) -> list[tuple[int, SequenceGroup]]:
            groups = ((place, running.get(place)) for place in np.flatnonzero(chosen).tolist())
            return [(place, group) for place, group in groups if group and self.running.get(group.place) is group]

        for place, group in running.items():
            request = group.request
            request.first_token_time = request.first_token_time or now
            is_heard = request.listeners and self.beams == 1 and not has_ended[place]
            if is_heard and seen.scores[place, 0] > -math.inf and self.running.get(group.place) is group:
                request.stream(group.index, group.number, group.written(seen, place))
        if self.calling:
            paused = [
                (x, group)
                for x, group in current(~has_ended & (seen.done == PAUSED))
                if seen.positions[x] > group.asked_at
            ]
            self._ask({group: group.histories(seen, place) for place, group in paused})
        ended, done, has_nan = current(has_ended), seen.done.tolist(), is_nan.tolist()
        self.remove([group for _, group in ended], are_done=all(done[place] for place, _ in ended))
        return [(group, not_a_number() if has_nan[place] else group.outcome(seen, place)) for place, group in ended]

    def mark_written(self) -> None:
        for place, group in self.running.items():
            group.own.written = min(int(self._clock - self._first_steps[place]) * self.beams, group.own.rows)

    @property
    def _steps_left(self) -> int:
        return max(int(self._last_steps.max()) - self._clock, 0)

    @property
    def _needs(self) -> Needs:
        some = Screening.ALL if self._screened == len(self.running) else Screening.SOME
        return Needs(self._sampling > 0, self._controlled > 0, some if self._screened else Screening.NONE)

    def _count(self, groups: Iterable[SequenceGroup], change: int) -> None:
        for params in (group.item.params for group in groups):
            self._sampling += change * params.do_sample
            self._controlled += change * params.has_controls
            self.calling += change * params.pauses
            self._screened += change * (params.is_plain and self.beams == 1 and self._network.screens)

    def _grow(self, places: int, capacity: int) -> None:
        held = self.buffers.places
        places = held if self._width <= held else max(places, self._backend.bucket(held * 3 // 2))
        self.buffers.grow(places, capacity)
        self._first_steps, self._last_steps = np.pad(
            [self._first_steps, self._last_steps], [(0, 0), (0, places - held)]
        )

    def _ask(self, histories: Mapping[SequenceGroup, Sequence[list[int] | None]]) -> None:
        by_callback: dict[Callback, list[Question]] = {}
        for group, beams in histories.items():
            assert group.item.callback is not None
            group.asked_at, self._paused[group] = len(beams[0] or ()) - 1, Question(group.item.index, beams)
            by_callback.setdefault(group.item.callback, []).append(self._paused[group])
        for callback, questions in by_callback.items():
            callback.ask(questions, self._notify)

    def _narrow(self) -> None:
        """Along a ladder of widths, since each is a program to compile. The KV cache stays where it is."""
        width, backend = self._width, self._backend
        fewest = max(len(self.running), backend.fewest_slots / self.beams)
        while (narrower := math.floor(width * backend.narrowing)) >= fewest:
            width = narrower
        if width < self._width and (origins := [place for place in self.running if place >= width]):
            places = [place for place in range(width) if place not in self.running][: len(origins)]
            self.buffers.move(origins, places)
            for steps in (self._first_steps, self._last_steps):
                steps[places], steps[origins] = steps[origins], 0
            for origin, place in zip(origins, places, strict=True):
                self.running[place] = group = self.running.pop(origin)
                group.place = place
        self._width = width

    def _has_news(self) -> bool:
        """A step leaves the host's caches cold, and a snapshot then takes a tenth as long as a lone sequence's step."""
        done, scores, beams = self.buffers.done.tolist(), self.buffers.slots.scores.tolist(), self.beams
        return any(
            done[place * beams]
            or group.request.listeners
            or not group.request.first_token_time
            or self._last_steps[place] <= self._clock
            or any(map(math.isnan, scores[place * beams : (place + 1) * beams]))
            for place, group in self.running.items()
            if group not in self._paused
        )

    def _copy(self) -> _Copy:
        longest = self._clock - int(self._first_steps[self._last_steps > 0].min())
        wait = self.buffers.copy(self._width, longest, has_history=self.calling > 0)
        return _Copy(dict(self.running), self._last_steps[: self._width] <= self._clock, wait)
