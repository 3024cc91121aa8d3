"""Quantized files, and what their rounding costs."""
