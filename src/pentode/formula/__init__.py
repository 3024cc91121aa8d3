"""Elementwise formulas: traced once from Python, then spoken by every backend."""

from pentode.formula.expression import Expr, Formula, formula

__all__ = ["Expr", "Formula", "formula"]
