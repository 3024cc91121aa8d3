"""Batch jobs: from a file of texts to a file of answers, in one process or many."""
