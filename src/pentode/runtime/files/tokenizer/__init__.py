"""Text to the ids that a checkpoint was trained on, and back, from whichever files hold its tokenizer."""

from pentode.runtime.files.tokenizer.opening import (
    FILENAMES,
    embedded_tokenizer,
    find_tokenizer,
    gguf_tokenizer,
    open_tokenizer,
)
from pentode.runtime.files.tokenizer.tokenizer import Tokenizer

__all__ = ["FILENAMES", "Tokenizer", "embedded_tokenizer", "find_tokenizer", "gguf_tokenizer", "open_tokenizer"]
