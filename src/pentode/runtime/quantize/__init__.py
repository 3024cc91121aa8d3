"""Quantised files, and what their rounding costs."""
