"""Facts, costs and errors: the vocabulary of every other layer."""
