"""Modules over the operators."""

from pentode.nn.fake_quant import FakeQuant
from pentode.nn.linear import QuantizedLinear
from pentode.nn.position import RelativePositionBias

__all__ = ["FakeQuant", "QuantizedLinear", "RelativePositionBias"]
