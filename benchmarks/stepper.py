"""Decoding for a rival that has no loop of its own."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from workloads import END_TOKEN

START_TOKEN = 0


class Stepper(ABC):
    @abstractmethod
    def encode(self, sources):
        """Starts a batch, and returns the encoder's output."""

    @abstractmethod
    def step(self, tokens, position):
        """The logits that follow one more token of each sequence: [batch, vocabulary]."""

    def runner(self, work):
        def run():
            self.encode(work.sources)
            tokens = np.full((work.new_tokens + 1, len(work.sources)), START_TOKEN)
            for position in range(work.new_tokens):
                logits = self.step(tokens[position], position)
                logits[:, END_TOKEN] = -np.inf
                tokens[position + 1] = logits.argmax(-1)
            return tokens[1:].T.tolist()

        return run if work.new_tokens else lambda: self.encode(work.sources)

    def logits(self, source, target):
        """A token at a time, as in decoding: ONNX Runtime would round all positions with one scale, and lose more."""
        self.encode([source])
        tokens = enumerate([START_TOKEN, *target[:-1]])
        return torch.cat([torch.tensor(self.step(np.array([token]), position)) for position, token in tokens])
