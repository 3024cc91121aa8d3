"""Compile every GPU kernel of a real-shaped model."""

import json
import sys

import pytest
import torch
from offline import offline_backend

from pentode.formats import FORMATS
from pentode.runtime.load import load_on


def main(card, folder, quant, dtype):
    backend = offline_backend(card)
    model = load_on(backend, folder, FORMATS.get(quant), getattr(torch, dtype))
    model.generate([[5, 6, 1]], max_new_tokens=3)
    first_call = len(backend.kernels)
    for batch, length, new_tokens in [(1, 1, 1), (2, 16, 70), (7, 33, 5), (16, 128, 5), (64, 17, 5), (130, 200, 2)]:
        model.generate([[5] * length] * batch, max_new_tokens=new_tokens)
    other_sizes = len(backend.kernels) - first_call
    with pytest.raises(ValueError, match="no answer"):  # since no kernel has run
        model.generate(
            [[5, 6, 1]], max_new_tokens=3, num_beams=4, do_sample=True, min_p=0.1, suppress_tokens=[7], prefix=[8]
        )
    model.encode([[5, 6, 1]], attention_mask=[[1, 0, 1]])
    model.score([[5, 6, 1]], [[7, 1]])
    print(json.dumps({"kernels": list(backend.kernels.values()), "new for other sizes": other_sizes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
