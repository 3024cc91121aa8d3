"""The public operators."""

from pentode.ops.norm import rms_norm

__all__ = ["rms_norm"]
