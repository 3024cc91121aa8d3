import zlib
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from support.backends import COMPILED

from pentode.backends.cpu import isa


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter spends over half its time on two things that change no result."""
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    # It patches the language again at every call of a device function, though once for each module will do.
    def call(self, *arguments, **keywords):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **keywords)

    patched, interpreter.InterpretedFunction.__call__ = set(), call
    # It repeats integer arithmetic in 64 bits, for assertions that are turned off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture
def is_brief(backend, is_exhaustive):
    """Whether to leave out large cases, since the backend is Triton's interpreter."""
    return hasattr(backend, "routes") and backend.device.type == "cpu" and not is_exhaustive


@pytest.fixture
def on_one_isa(request, is_exhaustive):
    """For cases that each compile kernels of their own: the CPU's instruction sets share them out."""
    names, own = [one.name for one in isa.runnable() if one.name in COMPILED], request.node.callspec.params["backend"]
    taker = names[zlib.crc32(request.node.name.replace(own, "").encode()) % len(names)]
    if own in names and own != taker and not is_exhaustive:
        pytest.skip("another instruction set takes this case, unless --exhaustive is given")
