"""Tapes on the CPU, with C's own memory functions in place of a GPU's launches."""

import ctypes

from pentode.backends.tape import Address, Tape, active
from support.backends import TWIN

STATUS = 0


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
def launch(words):
    """Takes its arguments as a kernel does."""
    ctypes.memmove(words[0][0], words[1][0], words[2][0])
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
def move(out, x, nbytes):
    ctypes.memmove(out, x, nbytes)
    return STATUS


move.__name__ = "move"


def note(out, x, function=move):
    """Record a copy."""
    active.recording.hold([out, x])
    arguments = [Address(out.data_ptr()), Address(x.data_ptr()), x.nbytes]
    if function is launch:
        active.recording.call(lambda words: launch(ctypes.cast(words, launch.argtypes[0])), arguments)
    else:
        active.recording.call(move, *arguments)


def replay_of(function, settings, tensors):
    tape = Tape(function, settings, tensors, TWIN.allocator)
    return tape.replayer(tape.play)
