"""Readers of users' files. They know containers; the model knows what the tensors mean."""
