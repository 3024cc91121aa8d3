"""Training a transformers T5 through the rounding that its GGUF will hold, and writing that GGUF."""

from pentode.qat.exporting import export
from pentode.qat.preparing import prepare

__all__ = ["export", "prepare"]
