"""Importing this makes the garbage collector run less often. scripts/test loads it as a pytest plugin.

PyTorch and transformers leave a million objects, and walking them again and again took a sixth of the tests' time.
"""

import gc

gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # which also shortens the collections that tests ask for
