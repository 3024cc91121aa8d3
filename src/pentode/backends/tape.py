"""Work of many launches, recorded once for each layout as bare C calls, and replayed at new addresses.

A CUDA graph would need the same addresses every time. A tape needs only the same shapes, so one serves every layer of
a model, and its tensors come from PyTorch's allocator and go back to it as usual.
"""

import ctypes
import re
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pentode.core.errors import DeviceError
from pentode.core.plan_cache import PlanCache
from pentode.core.sizes import round_up

Tensors = Sequence[Any]  # each is a tensor or None
# A function of settings and contiguous tensors that only allocates, takes views, and asks the backend for work.
Pass = Callable[..., Tensors]

_ALIGNMENT = 256  # of scratch memory
# Functions that write or read a tensor's values, though they return no new tensor.
_USES_VALUES = re.compile(r"[^_]_$|^__(i|setitem|bool|float|array)|^(item|tolist|numpy|equal|allclose)$")


class Address(int):
    """Inside a tensor that the recording holds."""


class Recording(TorchFunctionMode):
    """While one is active on a thread, the backend launches nothing there, and notes its calls instead.

    Under `with`, it notes the memory that PyTorch's operators use. A dispatch mode would send formulas the slow way.
    """

    def __init__(self) -> None:
        self.storages: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice
        self.calls: list[tuple[Any, Sequence[Any]]] = []
        self.operators = weakref.WeakKeyDictionary[torch.UntypedStorage, str]()  # one that used each storage

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), function.__name__
        if name == "__get__" or "empty" in name:  # an attribute, or an allocation
            return result
        made, is_in_place = _storages([result]), kwargs.get("inplace") or kwargs.get("out") is not None
        if (uses_values := is_in_place or _USES_VALUES.search(name)) or made:
            given = _storages([*args, *kwargs.values()])
            if uses_values or not made <= given:  # and so it is no view
                self.operators.update(dict.fromkeys(given | made, name))
        return result

    def hold(self, tensors: Iterable[Any]) -> None:
        self.storages.update((storage.data_ptr(), storage) for storage in _storages(tensors))

    def call(self, function: Any, *arguments: Any) -> None:
        """Each argument is for ctypes, or an `Address`, or a list of words to be passed as a pointer to each."""
        self.calls.append((function, arguments))


class _Active(threading.local):
    recording: Recording | None = None


active = _Active()
# Watching for operators makes a recording 1.7 times as slow, so a pass is not watched again at other lengths.
_watched = PlanCache[bool](512)


class Tape:
    """For one thread at a time. `failure` makes an error from a function and the status that it returned."""

    def __init__(self, function: Pass, settings: Hashable, tensors: Tensors, failure: Callable[[Any, int], Exception]):
        device, *others = {x.device for x in tensors if x is not None}
        if others:
            raise DeviceError(f"the tensors must share a device, but are on {sorted(map(str, [device, *others]))}")
        self._device, self._failure = device, failure
        # The real tensors might overlap this time and not the next.
        stand_ins = [None if x is None else torch.empty_like(x) for x in tensors]
        # Sizes of 1 decide whether a reshape copies.
        kind = function, settings, *[x is not None and (x.dtype, *[size == 1 for size in x.shape]) for x in tensors]
        active.recording = recording = Recording()
        try:
            with nullcontext() if _watched.get(kind) else recording:
                results = function(settings, *stand_ins)
        finally:
            active.recording = None
        assert all(x is None or (x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()) for x in results)
        self._makers = [None if x is None else _maker(x) for x in results]
        owned = [x for x in (*stand_ins, *results) if x is not None]
        recording.hold(owned)
        self._sizes = {start: storage.nbytes() for start, storage in recording.storages.items()}
        self._lay_out_calls(recording.calls, self._places(recording, owned))
        _watched.add(kind, True)

    def __call__(self, addresses: list[int]) -> list[Tensor | None]:
        """Given where its tensors now lie."""
        results = [make() if make else None for make in self._makers]
        scratch = torch.empty_strided((self._scratch_bytes,), (1,), dtype=torch.int8, device=self._device)
        bases = np.array([*addresses, *[x.data_ptr() for x in results if x is not None], scratch.data_ptr(), 0])
        self._words[self._moving] = bases[self._owners] + self._offsets
        for function, arguments in self._calls:
            if status := function(*arguments):
                raise self._failure(function, status)
        return results

    def _places(self, recording: Recording, owned: list[Tensor]) -> dict[int, tuple[int, int]]:
        """From where each storage starts, to which of a replay's bases it will follow, and by how far."""
        places = {x.data_ptr(): (owner, 0) for owner, x in enumerate(owned)}
        others = [(start, x.nbytes(), weakref.ref(x)) for start, x in recording.storages.items() if start not in places]
        operators = {start: recording.operators.get(x) for start, x in recording.storages.items()}
        recording.storages.clear()
        self._scratch_bytes, self._constants = 0, []
        for start, nbytes, reference in others:
            if (storage := reference()) is None:
                places[start] = len(owned), self._scratch_bytes
                self._scratch_bytes += round_up(nbytes, _ALIGNMENT)
            else:  # it has outlived the pass, so a cache holds it
                places[start] = len(owned) + 1, start
                self._constants.append(storage)
                del operators[start]  # it needs to be filled only once
        if name := next(filter(None, operators.values()), None):
            raise RuntimeError(f"a recorded pass uses PyTorch's {name}, which a replay would leave out")
        return places

    def _lay_out_calls(self, calls: list[tuple[Any, Sequence[Any]]], places: dict[int, tuple[int, int]]) -> None:
        """Every address becomes a word of one array, so that one assignment moves them all."""
        given = [x for _, arguments in calls for x in arguments if type(x) in (list, Address)]
        words = [word for x in given for word in (x if type(x) is list else [x])]
        self._words = np.array(words, np.int64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(words))
        first_pointer, used = self._pointers.ctypes.data, 0

        def prepared(argument: Any) -> Any:
            nonlocal used
            if type(argument) not in (list, Address):
                return argument
            offset, used = 8 * used, used + (len(argument) if type(argument) is list else 1)
            if type(argument) is list:
                return ctypes.c_void_p(first_pointer + offset)
            return ctypes.c_void_p.from_buffer(self._words.data, offset)

        self._calls = [(function, tuple(map(prepared, arguments))) for function, arguments in calls]
        starts, moves = sorted(places), []
        for index, word in enumerate(words):
            if type(word) is Address:
                owner, offset = places[start := starts[bisect_right(starts, word) - 1]]
                assert 0 <= word - start <= self._sizes[start], "a call has an address that the recording does not hold"
                moves.append((index, owner, offset + word - start))
        self._moving, self._owners, self._offsets = np.array(moves, np.int64).T.copy()


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    """Of the tensors among these, and in their lists and tuples."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return {x.untyped_storage() for x in flat if isinstance(x, Tensor)}


def _maker(x: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, tuple(x.shape), x.stride(), dtype=x.dtype, device=x.device)
