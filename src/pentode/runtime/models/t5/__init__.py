"""T5: its configuration, its weights, and the network written as plans."""
