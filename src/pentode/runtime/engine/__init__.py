"""Greedy decoding, sampling and beam search over batches of slots."""
