"""The runtime for encoder-decoder models: `load`, `Model`, and the engine and files behind them."""
