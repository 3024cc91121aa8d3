"""Modules over the operators."""

from pentode.nn.fake_quant import FakeQuant

__all__ = ["FakeQuant"]
