"""Continuous batching for any encoder-decoder network: requests, the scheduler, the KV cache and the runners."""
