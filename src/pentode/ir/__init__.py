"""The steps and the decoding state that every backend implements."""
