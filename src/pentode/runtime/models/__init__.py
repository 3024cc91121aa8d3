"""One network for every family of models, and for each family its config and its weights' names."""
