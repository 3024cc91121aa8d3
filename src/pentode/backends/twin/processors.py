"""The twins of the logits processors, in the order that transformers applies them, for one slot."""

import math
from typing import Any

import torch
from torch import Tensor

from pentode.ir.slots import MOST_LOG_GROWTH, Field, Slots
from pentode.ir.tables import STOPPED


def fields_of(slots: Slots, slot: int) -> list[Any]:
    fields, floats = slots.state[slot].tolist(), slice(Field.TEMPERATURE, Field.END_TOKENS)
    fields[floats] = slots.float_state[slot, floats].tolist()
    return list(fields)


class Processors:
    def __init__(self, slots: Slots, slot: int, tables: Tensor) -> None:
        """This moves the slot past its last token, in its trie of choices and its automaton of stop strings."""
        self.fields, self._tables = fields_of(slots, slot), tables
        fields, state = self.fields, slots.state[slot]
        self._history = slots.history[slot, : fields[Field.POSITION] + 1].tolist()
        self._written = fields[Field.POSITION] - fields[Field.PREFIX_LENGTH]
        self.end_tokens = self._list(fields[Field.END_TOKENS])
        if self._written and fields[Field.CHOICES] and not fields[Field.PAUSES]:
            node = self._child(fields[Field.CHOICES] + fields[Field.CHOICE_NODE], fields[Field.TOKEN])
            state[Field.CHOICE_NODE] = fields[Field.CHOICE_NODE] = node
        if self._written and fields[Field.STOP_STRINGS]:
            state[Field.STOP_STATE] = fields[Field.STOP_STATE] = self._stop_state_after(fields[Field.TOKEN])

    def apply(self, scores: Tensor) -> None:
        fields, ends = self.fields, self.end_tokens
        if fields[Field.CHOICES]:
            allowed = self._list(fields[Field.CHOICES] + fields[Field.CHOICE_NODE])
            _keep_only(scores, allowed, scores[allowed])
        self._add_biases(scores)
        _penalize(scores, self._list(fields[Field.SOURCE_TOKENS]), fields[Field.SOURCE_PENALTY])
        _penalize(scores, self._history, fields[Field.REPETITION_PENALTY])
        self._ban_ngrams(scores, self._history, fields[Field.NGRAM_SIZE])
        self._ban_ngrams(scores, self._list(fields[Field.SOURCE_IDS]), fields[Field.SOURCE_NGRAM_SIZE])
        if self._written < fields[Field.MIN_TOKENS]:
            scores[ends] = -torch.inf
        forces_first = bool(fields[Field.FORCED_FIRST] and not fields[Field.PREFIX_LENGTH])
        if forces_first and not self._written:
            _keep_only(scores, self._list(fields[Field.FORCED_FIRST]), 0.0)
        if fields[Field.FORCED_LAST] and self._written == fields[Field.MAX_TOKENS] - 1:
            _keep_only(scores, self._list(fields[Field.FORCED_LAST]), 0.0)
        if (late := self._written - fields[Field.DECAY_START]) > 0:
            growth = math.expm1(min(late * fields[Field.LOG_DECAY], MOST_LOG_GROWTH))
            scores[ends] += scores[ends].abs().nan_to_num(posinf=0) * growth
        if self._written == forces_first:
            scores[self._list(fields[Field.BANNED_FIRST])] = -torch.inf

    def ends_with(self, token: int) -> bool:
        has_stops = bool(self.fields[Field.STOP_STRINGS])
        return token in self.end_tokens or (has_stops and self._stop_state_after(token) == STOPPED)

    def _list(self, start: int) -> list[int]:
        return self._tables[start + 1 :][: self._tables[start]].tolist()

    def _child(self, node: int, token: int) -> int:
        """Or 0, which is the root, if there is none."""
        tokens = self._list(node)
        return int(self._tables[node + 1 + len(tokens) + tokens.index(token)]) if token in tokens else 0

    def _add_biases(self, scores: Tensor) -> None:
        node = root = self.fields[Field.BIASES]
        for token in [*reversed(self._history), -1]:
            tokens = self._list(entries := node + 1 + 2 * int(self._tables[node]))
            scores[tokens] += self._tables[entries + 1 + len(tokens) :][: len(tokens)].view(torch.float32)
            if (node := root + self._child(node, token)) == root:
                return

    def _ban_ngrams(self, scores: Tensor, text: list[int], size: int) -> None:
        stem = self._history[len(self._history) - size + 1 :]
        for end in range(size - 1, len(text)) if 0 < size <= len(self._history) + 1 else ():
            if text[end - size + 1 : end] == stem:
                scores[text[end]] = -torch.inf

    def _stop_state_after(self, token: int) -> int:
        state: int = self.fields[Field.STOP_STATE]
        spellings = self._tables[self.fields[Field.SPELLINGS] :]
        for byte in spellings[spellings[token] : spellings[token + 1]].tolist():
            if state != STOPPED:
                state = int(self._tables[self.fields[Field.STOP_STRINGS] + state + byte])
        return state


def _keep_only(scores: Tensor, tokens: list[int], values: Tensor | float) -> None:
    scores.fill_(-torch.inf)[tokens] = values


def _penalize(scores: Tensor, tokens: list[int], penalty: float) -> None:
    seen = scores[tokens]
    scores[tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
