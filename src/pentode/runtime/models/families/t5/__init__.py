"""T5, mT5 and UMT5, and the forms that only they come in: llama.cpp's GGUFs, and lone encoders."""

from pentode.runtime.models.families.t5.family import ARCHITECTURES, T5, require_t5

__all__ = ["ARCHITECTURES", "T5", "require_t5"]
