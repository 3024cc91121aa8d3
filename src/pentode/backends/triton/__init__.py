"""Triton kernels for every step, and their lowering to launches. A launch is plain data: `backends.cuda` runs it."""
