"""Intel's matrix units, acted out with vectors on a processor that lacks them. The layouts are Intel's manual's."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from pentode.backends.cpu import CpuBackend, amx, isa
from pentode.backends.cpu.ir import BF16, F32, I8, I32, Variable, constant, loop
from pentode.backends.cpu.maths import fma
from pentode.backends.cpu.pointer import local


class _Emulated(isa.Isa):
    has_amx = True


EMULATED = _Emulated("emulated-amx", 16, 32, isa.AVX512_VNNI.features)


class Units:
    """Each method emits the work of the instruction that it is named for."""

    def __call__(self, instruction, *operands):
        getattr(self, instruction)(*operands)

    def ldtilecfg(self, shapes):
        memory = local(F32, 8, 16 * 16)
        self._tiles = [memory.row(register).view(F32, 16) for register in range(8)]

    def tilerelease(self):
        del self._tiles

    def tilezero(self, register):
        for row in loop(0, 16):
            self._tiles[register].row(row).store(constant(0, F32, 16))

    def tileloadd64(self, register, start, stride):
        for row in loop(0, 16):
            self._tiles[register].row(row).view(I8).store(start.view(I8, stride).row(row).load(64))

    def tilestored64(self, register, start, stride):
        for row in loop(0, 16):
            start.view(I8, stride).row(row).store(self._tiles[register].row(row).view(I8).load(64))

    def tdpbf16ps(self, into, left, right):
        sums = [Variable(self._tiles[into].row(row).load(16)) for row in range(16)]
        for pair in loop(0, 16):
            pairs = self._tiles[right].row(pair).view(I32).load(16)
            for place, factors in enumerate([pairs << 16, pairs >> 16 << 16]):
                for row, total in enumerate(sums):
                    factor = self._tiles[left].row(row).view(BF16)[2 * pair + place]
                    total.value = fma(factor, factors.view(F32), total.value)
        for row, total in enumerate(sums):
            self._tiles[into].row(row).store(total.value)


@contextmanager
def amx_backend():
    if isa.AMX in isa.runnable():
        yield CpuBackend(isa.AMX)
    elif isa.AVX512_VNNI in isa.runnable():
        with patch.object(amx, "_emit", Units()):
            yield CpuBackend(EMULATED)
    else:
        pytest.skip("this processor has neither AMX nor the vectors that act it out")
