"""Elementwise formulas: traced from Python, checked, differentiated, and spoken by every backend."""

from pentode.formula.expression import Expr
from pentode.formula.formula import Formula, Result

__all__ = ["Expr", "Formula", "Result"]
