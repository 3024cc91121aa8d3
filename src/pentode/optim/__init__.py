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
from pentode.optim.standard import SGD, Adam, AdamW

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "AdagradDA",
    "Adam",
    "AdamW",
    "Adamax",
    "AddSign",
    "Ftrl",
    "GradientDescent",
    "PowerSign",
    "ProximalAdagrad",
    "ProximalGradientDescent",
    "RMSProp",
]
