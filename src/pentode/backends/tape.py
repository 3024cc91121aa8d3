"""Work of many launches, recorded once for each layout as bare C calls, and replayed at new addresses.

A CUDA graph would need the same addresses every time. A tape needs only the same shapes, so one serves every layer of
a model, and its tensors come from PyTorch's allocator and go back to it as usual.
"""

import ctypes
import re
import struct
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pentode.core.errors import DeviceError
from pentode.core.generated import generated, listed
from pentode.core.sizes import round_up

Tensors = Sequence[Any]  # each is a tensor or None
# A function of settings and tensors that only allocates, takes views, and asks the backend for work.
Pass = Callable[..., Tensors]
Replay = Callable[..., Tensors]  # of a pass, given where its tensors now lie
Words = tuple[int, ...]  # the addresses in a replay's calls
Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], Callable[[], Tensor]]

ALIGNMENT = 16  # of a replay's tensors, which the recorded kernels may count on
_SCRATCH_ALIGNMENT = 256
_Place = tuple[int, int]  # which of a replay's tensors, and how far from its address
# Functions that write or read a tensor's values, though they return no new tensor.
_USES_VALUES = re.compile(r"[^_]_$|^__(i|setitem|bool|float|array)|^(item|tolist|numpy|equal|allclose)$")


class UnrecordableError(RuntimeError):
    """The function is not a pass."""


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
        kwargs, name = kwargs or {}, function.__name__
        if name.startswith("rand"):  # before it moves the generator on
            raise _left_out(name)
        result = function(*args, **kwargs)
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
        """Each argument is for ctypes, or an `Address`, or a list of words to be passed as a pointer to each.

        In a list, a ctypes array stands for a value of many words.
        """
        self.calls.append((function, arguments))


class _Active(threading.local):
    recording: Recording | None = None


active = _Active()
recorders: list[Any] = []  # the open backends that have `record`


class Tape:
    """For one thread at a time. Unless it `watches`, it trusts that the function is a pass."""

    def __init__(
        self, function: Pass, settings: Hashable, tensors: Tensors, allocator: Allocator, watches: bool = True
    ) -> None:
        if len(devices := {x.device for x in tensors if x is not None}) > 1:
            raise DeviceError(f"the tensors must share a device, but are on {sorted(map(str, devices))}")
        tensors = _apart(tensors)
        active.recording = recording = Recording()
        try:
            with recording if watches else nullcontext():
                results = function(settings, *tensors)
        finally:
            active.recording = None
        given, made = ([x for x in some if x is not None] for some in (tensors, results))
        if len(_storages(given + made)) < len(given + made) or not all(map(_fills_storage, made)):
            raise UnrecordableError("a recorded pass returns a view")
        recording.hold(given + made)
        sizes = {start: storage.nbytes() for start, storage in recording.storages.items()}
        places, scratch_bytes = self._places(recording, given + made)
        self._makers = [allocator(x.shape, x.stride(), x.dtype) for x in made]
        self._makers += [allocator((scratch_bytes,), (1,), torch.int8)] if scratch_bytes else []
        self._given, self._are_results = len(given), [x is not None for x in results]
        self._lay_out_calls(recording.calls, places, sizes)

    def replayer(self, queue: Callable[[Words], None]) -> Replay:
        """It allocates the results and the scratch memory, and gives `queue` what `play` takes."""
        given, own = range(self._given), range(self._given, self._given + len(self._makers))
        words = (f"a{owner}" + f" + offset{slot}" * bool(offset) for slot, (owner, offset) in enumerate(self._moving))
        made = map("x{}".format, own)
        lines = [
            f"def replay({listed('a{}', given)}):",
            *(f"a{owner} = (x{owner} := make{owner}()).data_ptr()" for owner in own),
            f"queue(({listed('{}', words)}))",
            f"return {listed('{}', (next(made) if is_result else None for is_result in self._are_results))}",
        ]
        names: dict[str, Any] = {f"make{owner}": make for owner, make in zip(own, self._makers, strict=True)}
        names |= {f"offset{slot}": offset for slot, (_, offset) in enumerate(self._moving) if offset}
        replay: Replay = generated("\n    ".join(lines), queue=queue, **names)
        return replay

    def play(self, words: Words) -> None:
        self._bytes[:] = self._pack(*words)
        for function, arguments in self.calls:
            if status := function(*arguments):
                raise RuntimeError(f"{function.__name__} reported error {status}")

    def _places(self, recording: Recording, owned: list[Tensor]) -> tuple[dict[int, _Place | None], int]:
        """From where each storage starts to where it will in a replay, or None if it stays. And the scratch bytes."""
        places: dict[int, _Place | None] = {}
        for owner, x in enumerate(owned):
            start = x.untyped_storage().data_ptr()
            places[start] = owner, start - x.data_ptr()
        others = [(start, x.nbytes(), weakref.ref(x)) for start, x in recording.storages.items() if start not in places]
        operators = {start: recording.operators.get(x) for start, x in recording.storages.items()}
        recording.storages.clear()
        scratch_bytes, self._constants = 0, []
        for start, nbytes, reference in others:
            if (storage := reference()) is None:
                places[start] = len(owned), scratch_bytes
                scratch_bytes += round_up(nbytes, _SCRATCH_ALIGNMENT)
            else:  # it has outlived the pass, so a cache holds it
                places[start] = None
                self._constants.append(storage)
                del operators[start]  # it needs to be filled only once
        if name := next(filter(None, operators.values()), None):
            raise _left_out(name)
        return places, scratch_bytes

    def _lay_out_calls(
        self, calls: list[tuple[Any, Sequence[Any]]], places: dict[int, _Place | None], sizes: dict[int, int]
    ) -> None:
        """Every address that moves is a word of one array, so that one call moves them all."""
        starts, slots = sorted(places), dict[_Place, int]()
        given = [x for _, arguments in calls for x in arguments]
        words = [word for x in given for word in (x if type(x) is list else [x]) if type(word) is Address]
        slot_of = {}
        for word in words:
            place = places[start := starts[bisect_right(starts, word) - 1]]
            assert 0 <= word - start <= sizes[start], "a call has an address that the recording does not hold"
            if place:
                slot_of[word] = slots.setdefault((place[0], place[1] + word - start), len(slots))
        self._moving, self._pack = [*slots], struct.Struct(f"{len(slots)}Q").pack
        self._bytes, self._values = memoryview(bytearray(8 * len(slots))), list[Any]()

        def cell(word: int) -> ctypes.c_void_p:
            if type(word) is Address and word in slot_of:
                return ctypes.c_void_p.from_buffer(self._bytes, 8 * slot_of[word])
            return ctypes.c_void_p(word)

        def prepared(argument: Any) -> Any:
            if type(argument) is not list:
                return cell(argument) if type(argument) is Address else argument
            self._values.append(values := [cell(x) if isinstance(x, int) else x for x in argument])
            return (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

        self.calls = [(function, tuple(map(prepared, arguments))) for function, arguments in calls]


def _left_out(operator: str) -> Exception:
    return UnrecordableError(f"a recorded pass uses PyTorch's {operator}, which a replay would leave out")


def _apart(tensors: Tensors) -> Tensors:
    """With a stand-in for each that shares memory with one before it, as it might not the next time."""
    spans: list[range] = []

    def own(x: Tensor) -> Tensor:
        start = (storage := x.untyped_storage()).data_ptr()
        if any(start < span.stop and span.start < start + storage.nbytes() for span in spans):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        spans.append(range(start, start + storage.nbytes()))
        return x

    return [None if x is None else own(x) for x in tensors]


def _fills_storage(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes()


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    """Of the tensors among these, and in their lists and tuples."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return {x.untyped_storage() for x in flat if isinstance(x, Tensor)}
