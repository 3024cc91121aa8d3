"""The networks that the engine runs, each with its config and its weights' names."""
