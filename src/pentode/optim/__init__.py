"""Optimizers that update all the tensors of a group in one fused kernel."""

from pentode.optim.adafactor import Adafactor
from pentode.optim.dual import AdagradDA, Ftrl
from pentode.optim.incremental import (
    Adadelta,
    Adagrad,
    Adamax,
    AddSign,
    GradientDescent,
    PowerSign,
    ProximalAdagrad,
    ProximalGradientDescent,
    RMSProp,
)

__all__ = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "AdagradDA",
    "Adamax",
    "AddSign",
    "Ftrl",
    "GradientDescent",
    "PowerSign",
    "ProximalAdagrad",
    "ProximalGradientDescent",
    "RMSProp",
]
