"""Which work runs next. An item waits, is encoded with others, and if it generates then takes a place in a batch.

Requests take turns. Beyond the limits on slots and on the KV cache there is headroom, which only a request that holds
nothing may use, so long or wide requests leave room for short ones. Those that overtake such a request while it waits
for memory hold no more than the headroom in all, so short ones cannot keep out a large one either. Sequences that wait
for a callback, perhaps for long, are kept to a part of the places and of the KV cache.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from pentode.ir.slots import candidate_count
from pentode.runtime.engine.batch import Batch, Outcomes
from pentode.runtime.engine.kv_cache import KVCache, Span
from pentode.runtime.engine.passes import Passes
from pentode.runtime.engine.request import Answer, Encode, Generate, Item, Request, Score
from pentode.runtime.engine.sequence_group import SequenceGroup
from pentode.runtime.network import Network

_CALLBACK_SECONDS = 0.002  # for which a new request may go unseen, while all others wait for callbacks
_FILLING_PASSES = 4  # before a first step, when another request may be waiting for it
_LOOKAHEAD = 16  # requests of a lane that may overtake. Every step considers them while the KV cache is full.


class Limits(NamedTuple):
    """An item that is larger than one of them is taken alone, and counts as that much."""

    encoder_rows: int  # in a pass, which may have as many of the decoder's
    slots: int
    kv_rows: int
    idle_bytes: int  # that the KV cache, or the encoder's buffers, may keep for later

    @classmethod
    def within(cls, budget: int, network: Network) -> "Limits":
        """An eighth for the encoder. The rest is the KV cache's, with its slack and its headroom."""
        backend, eighth = network.backend, budget // 8
        return cls(
            encoder_rows=max(min(backend.encoder_rows, eighth // network.activation_bytes), 1),
            slots=max(min(backend.max_slots, eighth // (8 * network.config.vocabulary)), 1),
            kv_rows=max(budget * 2 // 3 // max(network.kv_bytes, 1), 1),
            idle_bytes=eighth,
        )


def _with_headroom(limit: int) -> int:
    return limit + limit // 8


@dataclass(eq=False, slots=True)
class _Encoded:
    """An item that generates, from when its source is in the KV cache."""

    index: int
    item: Generate
    reserved: int  # rows of the KV cache
    width: int  # how many of its groups may run at once
    shared: Span | None = None
    prefix_logprobs: Callable[[], list[float]] = list
    has_overtaken: bool = False
    started: int = 0
    answers: dict[int, list[Answer]] = field(default_factory=dict)  # by group

    @property
    def may_start(self) -> bool:
        return self.started < min(self.item.groups, len(self.answers) + self.width)


@dataclass(eq=False, slots=True)
class _Progress:
    """Of one request."""

    request: Request
    lane: "_Lane"
    waiting: deque[int]  # its items, longest first, so that those of a pass are alike and the last to end are short
    ready: deque[_Encoded] = field(default_factory=deque)  # with groups that have not started
    encoded: dict[int, _Encoded] = field(default_factory=dict)
    running: set[SequenceGroup] = field(default_factory=set)
    scoring: Iterator[list[Any] | None] | None = None  # of its next item, if that has more targets than a pass takes

    @property
    def pauses(self) -> bool:
        return isinstance(item := self.request.items[0], Generate) and item.params.pauses


@dataclass(eq=False)
class _Lane:
    """Requests whose items can share a pass. Its queues are in order of turn.

    They are not plain dicts, which find their first key only by passing every key that was removed before it.
    """

    batch: Batch | None
    waiting: OrderedDict[_Progress, None] = field(default_factory=OrderedDict)
    ready: OrderedDict[_Progress, None] = field(default_factory=OrderedDict)


class Scheduler:
    """If a method raises, it may be left in any state: the engine then makes another."""

    def __init__(self, network: Network, limits: Limits) -> None:
        self._network, self.limits = network, limits
        self.kv_cache, self._passes = KVCache(network), Passes(network, limits.idle_bytes, limits.slots)
        self._answered: SimpleQueue[None] = SimpleQueue()
        self._lanes: dict[object, _Lane] = {}  # in order of turn
        self._progress: dict[Request, _Progress] = {}
        self._reserved = 0  # rows of the KV cache that the encoded items may come to hold
        self._overtaken = 0  # of those, the rows of items that overtook another
        self._overtaker: _Progress | None = None  # if `next_lane` chose its lane for that one alone
        self._passes_ahead = 0  # since nothing was running
        self.in_pass: list[tuple[Request, int]] = []  # while one runs

    def add(self, request: Request) -> None:
        items, lane = request.items, self._lane(request.items[0])
        if not (unfinished := [index for index in range(len(items)) if index not in request.results]):
            return request.finish(0, request.results[0])  # it was interrupted as it ended
        progress = _Progress(request, lane, deque(sorted(unfinished, key=lambda index: -len(items[index].source.ids))))
        self._progress[request], lane.waiting[progress] = progress, None
        return None

    def remove(self, request: Request) -> None:
        if progress := self._progress.get(request):
            progress.lane.waiting.pop(progress, None)
            self._stop(progress, list(progress.running))
            for encoded in list(progress.encoded.values()):
                self._release(progress, encoded)
            del self._progress[request]

    def next_lane(self) -> _Lane | None:
        """The one whose turn it is, among those that could use a pass now."""
        is_blocked, self._overtaker = False, None
        for lane in self._lanes.values():
            if lane.batch is None:
                if lane.waiting:
                    return lane
            elif lane.waiting:
                for progress in islice(self._hungry(lane), _LOOKAHEAD):
                    if not self._fits(encoded := self._encoded(progress, progress.waiting[0])):
                        is_blocked = True
                    elif not is_blocked:
                        return lane
                    elif not progress.encoded and self._overtaken + encoded.reserved <= self.limits.kv_rows // 8:
                        self._overtaker = progress
                        return lane
        return None

    def run_pass(self, lane: _Lane) -> None:
        key = next(key for key, own in self._lanes.items() if own is lane)
        self._lanes[key] = self._lanes.pop(key)
        self._passes_ahead = self._passes_ahead + 1 if self.running_batches() else 1
        taken = self._take(lane)
        self.in_pass = [(progress.request, index) for progress, index in taken]
        items: list[Any] = [request.items[index] for request, index in self.in_pass]
        if lane.batch is not None:
            self._prefill([(progress, progress.encoded[index]) for progress, index in taken])
        elif results := self._passes.encode(items) if isinstance(items[0], Encode) else self._score(*taken[0], items):
            for (request, index), result in zip(self.in_pass, results, strict=True):
                request.finish(index, result)
        self.in_pass = []

    def admit(self) -> None:
        """Give the free places to groups whose sources are encoded."""
        for lane in self._lanes.values():
            if lane.ready and lane.batch and (groups := self._startable(lane, lane.batch)):
                lane.batch.admit(groups, expected=sum(1 for _ in self._upcoming(lane, len(groups))))

    def decode(self) -> None:
        """A few steps of every batch."""
        for batch in self.running_batches():
            self._end(batch.resume())
        batches = [batch for batch in self.running_batches() if not batch.is_paused]
        for batch in batches:
            assert self.kv_cache.buffer is not None
            batch.step(self.kv_cache.buffer)
        for batch in batches:
            self._end(batch.collect())

    def await_callbacks(self) -> None:
        with suppress(Empty):
            self._answered.get(timeout=_CALLBACK_SECONDS)

    def running_batches(self) -> list[Batch]:
        return [lane.batch for lane in self._lanes.values() if lane.batch and lane.batch.running]

    def is_filling(self) -> bool:
        """Whether more is to be encoded before a first step, since sequences that start together need fewer steps."""
        if any(batch.has_stepped for batch in self.running_batches()):
            return False
        return (len(self._progress) == 1 or self._passes_ahead < _FILLING_PASSES) and self.next_lane() is not None

    def active(self) -> list[tuple[Request, int, int]]:
        """The items that hold any of the KV cache, each with how many of its groups may run at once."""
        return [(request, x.index, x.width) for request, own in self._progress.items() for x in own.encoded.values()]

    def bytes_wanted(self) -> int:
        rows = sum(len(request.items[index].source.ids) for request, index in self.in_pass)
        return max(8 * rows * self._network.activation_bytes, 3 * self._reserved * self._network.kv_bytes // 2)

    def trim(self) -> None:
        """When idle, give back what is too large to keep."""
        self._passes.trim()
        if (
            self.kv_cache.nbytes + sum(x.batch.buffers.nbytes for x in self._lanes.values() if x.batch)
            > self.limits.idle_bytes
        ):
            self._passes.forget_kv_cache()
            self.kv_cache, self._lanes = KVCache(self._network), {}

    def _lane(self, item: Item) -> _Lane:
        if not isinstance(item, Generate):
            return self._lanes.setdefault(type(item), _Lane(None))
        if (sizes := (item.beams, candidate_count(item.beams, item.params.end_count))) not in self._lanes:
            answered = self._answered
            self._lanes[sizes] = _Lane(
                Batch(self._network, *sizes, lambda: answered.put(None) if answered.empty() else None)
            )
        return self._lanes[sizes]

    def _places(self, batch: Batch) -> tuple[int, int]:
        """Without the headroom, and with it."""
        places = max(self.limits.slots // batch.beams, 1)
        return places, max(_with_headroom(places), places + (self.limits.slots > 1))

    def _hungry(self, lane: _Lane) -> Iterator[_Progress]:
        """Requests that could fill a free place, if only their next source were encoded."""
        assert lane.batch is not None
        (places, most), taken = self._places(lane.batch), len(lane.batch.running)
        for progress in lane.waiting if taken < most else ():
            could_start = not progress.ready and (taken < places or not progress.running)
            if could_start and self._may_reserve(progress) and self._allowance(progress, lane.batch, 0):
                yield progress

    def _allowance(self, progress: _Progress, batch: Batch, starting: int) -> int:
        """How many more groups it may start, as far as callbacks go, beside so many of theirs that are starting."""
        places, most = self._places(batch)
        if not progress.pauses:
            return most
        paused = starting + batch.calling
        return max(places // 2 - paused, int(not progress.running and paused < places - places // 4))

    def _may_reserve(self, progress: _Progress) -> bool:
        """For its next item. One that holds nothing may wait for the rows, and any other must find them free."""
        wanted = self._encoded(progress, progress.waiting[0]).reserved
        return not progress.encoded or self._reserved + wanted <= self.limits.kv_rows // (1 + progress.pauses)

    def _encoded(self, progress: _Progress, index: int) -> _Encoded:
        item, most = progress.request.items[index], self.limits.kv_rows
        assert isinstance(item, Generate)
        shared_rows, own_rows = len(item.source.ids) + len(item.prefix), item.beams * item.params.max_new_tokens
        width = max(min(item.groups, self.limits.slots // item.beams, (most - shared_rows) // own_rows), 1)
        return _Encoded(index, item, min(shared_rows + width * own_rows, most), width)

    def _fits(self, encoded: _Encoded) -> bool:
        return self._reserved + encoded.reserved <= _with_headroom(self.limits.kv_rows)

    def _take(self, lane: _Lane) -> list[tuple[_Progress, int]]:
        """The items of one pass. They may outnumber the free places, since a large pass is quicker per row."""
        taken: list[tuple[_Progress, int]] = []
        rows = target_rows = 0
        for progress, index in self._in_turn(lane):
            item = progress.request.items[index]
            rows += len(item.source.ids)
            target_rows += sum(map(len, item.targets)) if isinstance(item, Score) else len(getattr(item, "prefix", ()))
            if taken and (max(rows, target_rows) > self.limits.encoder_rows or progress.scoring):
                break
            if lane.batch is not None:
                if not self._fits(encoded := self._encoded(progress, index)):
                    break
                progress.encoded[index] = encoded
                encoded.has_overtaken = progress is self._overtaker
                self._reserved += encoded.reserved
                self._overtaken += encoded.reserved * encoded.has_overtaken
            taken.append((progress, progress.waiting.popleft()))
            if progress.scoring:
                break
        for progress in dict.fromkeys(progress for progress, _ in taken):
            progress.request.has_started = True
            del lane.waiting[progress]
            if progress.waiting:
                lane.waiting[progress] = None
        return taken

    def _in_turn(self, lane: _Lane) -> Iterator[tuple[_Progress, int]]:
        """Each request's next item, again and again until it has none left or may reserve no more."""
        if self._overtaker:
            yield self._overtaker, self._overtaker.waiting[0]
            return
        for progress in lane.waiting if lane.batch is None else self._hungry(lane):
            while progress.waiting and (lane.batch is None or self._may_reserve(progress)):
                yield progress, progress.waiting[0]

    def _score(self, progress: _Progress, index: int, items: list[Score]) -> list[Any] | None:
        """None if the first item, which is then the only one, has targets left for its request's next turn."""
        passes, progress.scoring = progress.scoring or self._passes.score(items, self.limits.encoder_rows), None
        if (results := next(passes)) is None:
            progress.scoring, progress.lane.waiting[progress] = passes, None
            progress.waiting.appendleft(index)
        return results

    def _prefill(self, taken: list[tuple[_Progress, _Encoded]]) -> None:
        items = [encoded.item for _, encoded in taken]
        spans = [self._allocate(item.source.visible_length + len(item.prefix)) for item in items]
        assert self.kv_cache.buffer is not None
        prefixes = self._passes.prefill(items, [span.start for span in spans], self.kv_cache.buffer)
        for (progress, encoded), span, logprobs in zip(taken, spans, prefixes, strict=True):
            encoded.shared, encoded.prefix_logprobs, span.written = span, logprobs, span.rows
            progress.ready.append(encoded)
            progress.lane.ready[progress] = None

    def _startable(self, lane: _Lane, batch: Batch) -> list[SequenceGroup]:
        free, most = (places - len(batch.running) for places in self._places(batch))
        groups, served, drafts = list[SequenceGroup](), [], batch.buffers.drafter is not None
        pausing = 0
        for progress in lane.ready if most > 0 else ():
            ready, before = progress.ready, len(groups)
            end = before + self._allowance(progress, batch, pausing)
            while ready and ready[0].may_start and len(groups) < min(free if progress.running else most, end):
                encoded, item = ready[0], ready[0].item
                assert encoded.shared is not None
                own = self._allocate(item.beams * item.params.max_new_tokens)
                groups.append(
                    SequenceGroup(progress.request, encoded.index, encoded.started, item, encoded.shared, own, drafts)
                )
                progress.running.add(groups[-1])
                encoded.started += 1
                if encoded.started == item.groups:
                    ready.popleft()
            pausing += progress.pauses * (len(groups) - before)
            served += [progress] * (len(groups) > before)
            if len(groups) == most:
                break
        for progress in served:
            del lane.ready[progress]
            if progress.ready:
                lane.ready[progress] = None
        return groups

    def _upcoming(self, lane: _Lane, starting: int = 0) -> Iterator[Generate]:
        """Waiting items that there would be places for. Buffers that must grow make room for them too."""
        assert lane.batch is not None
        waiting: Iterator[Any] = (own.request.items[index] for own in lane.waiting for index in own.waiting)
        return islice(waiting, max(self._places(lane.batch)[0] - len(lane.batch.running) - starting, 0))

    def _allocate(self, rows: int) -> Span:
        if span := self.kv_cache.allocator.allocate(rows):
            return span
        upcoming = (item for lane in self._lanes.values() if lane.batch for item in self._upcoming(lane))
        expected = sum(len(item.source.ids) + item.beams * item.params.max_new_tokens for item in upcoming)
        expected += max(self._reserved - self.kv_cache.allocator.used - rows, 0)
        capacity = self.kv_cache.capacity_for(rows, expected, _with_headroom(self.limits.kv_rows))
        batches = [lane.batch for lane in self._lanes.values() if lane.batch]
        if capacity != self.kv_cache.allocator.capacity:
            self._passes.forget_kv_cache()
            for batch in batches:
                batch.buffers.forget_programs()  # they hold the KV cache that they were compiled for
        for batch in self.running_batches():
            batch.mark_written()
        origins = self.kv_cache.rearrange(capacity)
        for batch in self.running_batches():
            batch.buffers.follow(origins)
        return self._allocate(rows)

    def _end(self, outcomes: Outcomes) -> None:
        self._free(group for group, _ in outcomes)
        for group, outcome in outcomes:
            self._conclude(self._progress[group.request], group, outcome)

    def _conclude(self, progress: _Progress, group: SequenceGroup, outcome: list[Answer] | Exception) -> None:
        if (encoded := progress.encoded.get(group.index)) is None:  # another of its groups has just failed
            return
        if not isinstance(outcome, Exception):
            encoded.answers[group.number] = group.with_prefix(outcome, encoded.prefix_logprobs())
            if len(encoded.answers) < group.item.groups:
                return
            outcome = [answer for _, answers in sorted(encoded.answers.items()) for answer in answers]
        self._release(progress, encoded)
        progress.request.finish(group.index, outcome)

    def _stop(self, progress: _Progress, groups: list[SequenceGroup]) -> None:
        if groups and progress.lane.batch:
            progress.lane.batch.remove(groups)
        self._free(groups)

    def _free(self, groups: Iterable[SequenceGroup]) -> None:
        for group in groups:
            self._progress[group.request].running.remove(group)
            self.kv_cache.allocator.free(group.own)

    def _release(self, progress: _Progress, encoded: _Encoded) -> None:
        assert encoded.shared is not None
        if encoded.started > len(encoded.answers):
            self._stop(progress, [group for group in progress.running if group.index == encoded.index])
        if encoded.started < encoded.item.groups:
            progress.ready.remove(encoded)
            if not progress.ready:
                del progress.lane.ready[progress]
        self.kv_cache.allocator.free(encoded.shared)
        del progress.encoded[encoded.index]
        self._reserved -= encoded.reserved
        self._overtaken -= encoded.reserved * encoded.has_overtaken
