"""Where threads come from: PyTorch's own OpenMP pool, or else Python. A function here is an address, of its words."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from pentode.core import torch_private

Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # calls through it release the GIL


class PythonThreads:
    name = "Python threads"

    def run(self, function: int, words: Any, threads: int) -> None:
        """On so many threads, of which the caller is one."""
        with self.beside(function, words, threads, dismiss=lambda: None):
            Worker(function)(words)

    @contextmanager
    def beside(self, function: int, words: Any, threads: int, dismiss: Callable[[], None]) -> Iterator[None]:
        """The same, but the caller runs the block instead. Then `dismiss` must make the function return."""
        helpers = [threading.Thread(target=Worker(function), args=[words]) for _ in range(threads - 1)]
        try:
            for helper in helpers:
                helper.start()
            yield
            dismiss()  # twice, since Ctrl-C may come as either call starts
        finally:
            dismiss()
            for helper in filter(threading.Thread.is_alive, helpers):
                helper.join()


class OpenMp:
    name = "PyTorch's OpenMP pool"

    def __init__(self, library: ctypes.CDLL) -> None:
        self._run, self._start, self._end = (library[f"GOMP_parallel{part}"] for part in ("", "_start", "_end"))
        self._start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint]
        self._run.argtypes = [*self._start.argtypes, ctypes.c_uint]

    def run(self, function: int, words: Any, threads: int) -> None:
        self._run(function, words, threads, 0)

    @contextmanager
    def beside(self, function: int, words: Any, threads: int, dismiss: Callable[[], None]) -> Iterator[None]:
        try:  # Ctrl-C is raised just after a call returns
            self._start(function, words, threads)
            yield
            dismiss()
        finally:
            try:
                dismiss()
            finally:
                self._end()


@cache
def _openmp() -> OpenMp | None:
    try:
        return OpenMp(ctypes.CDLL(torch_private.EXTENSION_FILE))
    except (AttributeError, OSError):
        return None


_forked = False


def pool() -> OpenMp | PythonThreads:
    # In a forked child, OpenMP would wait for ever for threads that stayed with the parent.
    return (None if _forked else _openmp()) or PythonThreads()


def _note_fork() -> None:
    global _forked
    _forked = True
    if _openmp.cache_info().currsize:
        torch.set_num_threads(1)  # our threads were PyTorch's too, and its own operators would wait for them


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
