"""The logits processors of one slot, in the order that transformers applies them. ir/tables.py has the layouts."""

import math
from collections.abc import Iterator

from pentode.backends.cpu.ir import BOOL, F32, Value, Variable, constant, loop, minimum, repeat_while, select, when
from pentode.backends.cpu.logits import Row
from pentode.backends.cpu.maths import exp
from pentode.backends.cpu.pointer import Pointer
from pentode.ir.slots import MOST_LOG_GROWTH, Field
from pentode.ir.tables import STOPPED


class Processors:
    def __init__(self, fields: Pointer, past: Pointer, tables: Pointer, has_controls: bool) -> None:
        self._fields, self._floats, self._past = fields, fields.view(F32), past
        self._tables, self._has_controls = tables, has_controls
        self._length, self._written = fields[Field.POSITION] + 1, fields[Field.POSITION] - fields[Field.PREFIX_LENGTH]
        self.end_tokens = self._table(Field.END_TOKENS)

    def apply(self, row: Row, raw: Row, shift: Value, gathered: Pointer) -> None:
        """row = processed(raw - shift)"""
        fields, past, length, scores = self._fields, self._past, self._length, row.start
        row.fill(raw, lambda _, x: x - shift)
        if self._has_controls:
            self.follow_last_token()
            with when(fields[Field.CHOICES] > 0):
                row.ban_all()
                for token in _listed(self._table(Field.CHOICES) + fields[Field.CHOICE_NODE]):
                    scores[token] = raw.start[token] - shift
            self._add_biases(scores)
            for token in _listed(self._table(Field.SOURCE_TOKENS)):
                scores[token] = _penalized(scores[token], self._floats[Field.SOURCE_PENALTY])
            source = self._table(Field.SOURCE_IDS)
            self._ban_ngrams(scores, source + 1, source[0], fields[Field.SOURCE_NGRAM_SIZE])
        with when(~self._floats[Field.REPETITION_PENALTY].equals(1.0)):
            for index in loop(0, length):
                gathered[index] = scores[past[index]]
            for index in loop(0, length):
                scores[past[index]] = _penalized(gathered[index], self._floats[Field.REPETITION_PENALTY])
        self._ban_ngrams(scores, past, length, fields[Field.NGRAM_SIZE])
        with when(self._written < fields[Field.MIN_TOKENS]):
            for token in _listed(self.end_tokens):
                scores[token] = -math.inf
        if self._has_controls:
            self._control_ends(row)

    def ends_with(self, token: Value) -> Value:
        ends = Variable(constant(0, BOOL))
        for end in _listed(self.end_tokens):
            ends.value |= token.equals(end)
        if self._has_controls:
            with when(self._fields[Field.STOP_STRINGS] > 0):
                ends.value |= self._stop_state_after(token).equals(STOPPED)
        return ends.value

    def follow_last_token(self) -> None:
        """In the trie of choices and the automaton of stop strings."""
        fields, token = self._fields, self._fields[Field.TOKEN]
        with when((self._written > 0) & fields[Field.PAUSES].equals(0)):
            fields[Field.CHOICE_NODE] = _child(self._table(Field.CHOICES) + fields[Field.CHOICE_NODE], token)
        with when((self._written > 0) & (fields[Field.STOP_STRINGS] > 0)):
            fields[Field.STOP_STATE] = self._stop_state_after(token)

    def _table(self, field: Field) -> Pointer:
        return self._tables + self._fields[field]

    def _add_biases(self, scores: Pointer) -> None:
        root, node, place = self._table(Field.BIASES), Variable(0), Variable(self._length)
        with repeat_while(lambda: place.value.equals(self._length) | (node.value > 0)):
            entries = root + node.value + 1 + 2 * root[node.value]
            for index in loop(1, entries[0] + 1):
                scores[entries[index]] += entries.view(F32)[entries[0] + index]
            place.value -= 1
            token = select(place.value < 0, -1, self._past.unless(place.value < 0, self._past + 1)[place.value])
            node.value = _child(root + node.value, token)

    def _ban_ngrams(self, scores: Pointer, text: Pointer, text_length: Value, size: Value) -> None:
        """Ban each token that, in the text, follows the slot's last `size - 1`."""
        for end in loop(size - 1, select((size > 0) & (size <= self._length + 1), text_length, -1)):
            with when(_end_alike(text + end, self._past + self._length, size - 1)):
                scores[text[end]] = -math.inf

    def _control_ends(self, row: Row) -> None:
        """The processors of an answer's first and last tokens."""
        fields, written, scores = self._fields, self._written, row.start
        forces_first = (fields[Field.FORCED_FIRST] > 0) & fields[Field.PREFIX_LENGTH].equals(0)
        forced = select(forces_first & written.equals(0), fields[Field.FORCED_FIRST], 0)
        is_last = (fields[Field.FORCED_LAST] > 0) & written.equals(fields[Field.MAX_TOKENS] - 1)
        with when((forced := select(is_last, fields[Field.FORCED_LAST], forced)) > 0):
            row.ban_all()
            for token in _listed(self._tables + forced):
                scores[token] = 0.0
        with when((late := written - fields[Field.DECAY_START]) > 0):
            growth = exp(minimum(self._floats[Field.LOG_DECAY] * late, MOST_LOG_GROWTH)) - 1
            for token in _listed(self.end_tokens):
                scores[token] += select(scores[token] > -math.inf, abs(scores[token]) * growth, 0.0)
        with when(written.equals(forces_first)):
            for token in _listed(self._table(Field.BANNED_FIRST)):
                scores[token] = -math.inf

    def _stop_state_after(self, token: Value) -> Value:
        spellings, state = self._table(Field.SPELLINGS), Variable(self._fields[Field.STOP_STATE])
        for place in loop(spellings[token], spellings[token + 1]):
            with when(state.value >= 0):
                state.value = self._table(Field.STOP_STRINGS)[state.value + spellings[place]]
        return state.value


def _listed(table: Pointer) -> Iterator[Value]:
    for index in loop(1, table[0] + 1):
        yield table[index]


def _child(node: Pointer, token: Value) -> Value:
    """Or 0, which is the root, if there is none."""
    low, high, child = Variable(1), Variable(node[0] + 1), Variable(0)
    with repeat_while(lambda: low.value < high.value):
        middle = (low.value + high.value) // 2
        child.value = select(node[middle].equals(token), node[middle + node[0]], child.value)
        low.value = select(node[middle] < token, middle + 1, low.value)
        high.value = select(node[middle] < token, high.value, middle)
    return child.value


def _end_alike(first: Pointer, second: Pointer, count: Value) -> Value:
    """Whether so many tokens before each are the same."""
    back = Variable(1)
    with repeat_while(lambda: back.value <= count):
        back.value = select(first[-back.value].equals(second[-back.value]), back.value, count + 1) + 1
    return back.value.equals(count + 1)


def _penalized(score: Value, penalty: Value) -> Value:
    return select(score < 0.0, score * penalty, score / penalty)
