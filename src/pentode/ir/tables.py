"""The int32 tables that logits processors read. An offset counts from the start of its own table, so tables can move.

- A list is a count, and then so many values.
- A trie is its nodes, the root first. A node is a list of tokens in increasing order, the offset of each one's child, a
  list of other tokens, and each one's float32 bias.
- An automaton has 256 words for each state: for each byte the offset of the next state, or STOPPED.
- Spellings are the offset of each token's bytes, one more offset for the end, and then a word for each byte.

Zeros are an empty list and an empty trie.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np

STOPPED = -1
TEXT_START, MID_TEXT = 0, 256  # an automaton's first states. Decoding may drop a space at the start of a text.


def token_list(tokens: Collection[int]) -> np.ndarray:
    return np.fromiter(chain([len(tokens)], tokens), np.int32, len(tokens) + 1)


def choice_trie(choices: Sequence[Sequence[int]]) -> np.ndarray:
    """Each node's first list has the tokens that may come next."""
    return _trie(choices, np.zeros(0, np.int64), np.zeros(0, np.float32))


def bias_trie(biases: Mapping[tuple[int, ...], float]) -> np.ndarray:
    """A sequence's last token has its bias in the node that the others lead to, read backwards."""
    last_tokens = np.array([sequence[-1] for sequence in biases])
    return _trie([sequence[-2::-1] for sequence in biases], last_tokens, np.array([*biases.values()], np.float32))


def stop_automaton(strings: Collection[bytes], drops_first_space: bool = True) -> np.ndarray:
    """Aho and Corasick's, with its failure links resolved."""
    prefixes = dict.fromkeys(string[:length] for string in strings for length in range(len(string)))
    states = {prefix: 256 * number for number, prefix in enumerate(prefixes, 1)} | dict.fromkeys(strings, STOPPED)
    table = np.full((1 + len(prefixes), 256), MID_TEXT, np.int32)
    waiting = deque([(b"", MID_TEXT)])  # each with the state of its longest proper suffix
    while waiting:
        prefix, fallback = waiting.popleft()
        row = table[states[prefix] // 256]
        row[:] = table[fallback // 256]
        for byte in {x[len(prefix)] for x in strings if x.startswith(prefix)}:
            if row[byte] != STOPPED:  # or a shorter string ends here
                longer, own_fallback = prefix + bytes([byte]), row[byte]
                row[byte] = states[longer]
                waiting += [(longer, own_fallback)] * (states[longer] != STOPPED)
    table[0] = table[1]
    if drops_first_space:
        table[0, ord(" ")] = MID_TEXT
    return table.ravel()


def spelling_table(spellings: Sequence[bytes]) -> np.ndarray:
    offsets = np.cumsum([len(spellings) + 1, *map(len, spellings)])
    return np.concatenate([offsets, np.frombuffer(b"".join(spellings), np.uint8)], dtype=np.int32)


def _trie(paths: Sequence[Sequence[int]], tokens: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """The node at the end of each path gets that path's token and bias, if there are any. Built a level at a time."""
    lengths = np.fromiter(map(len, paths), np.int64, len(paths))
    steps, firsts = np.fromiter(chain.from_iterable(paths), np.int64), lengths.cumsum() - lengths
    nodes, going = np.zeros(len(paths), np.int64), np.arange(len(paths))
    levels, count = [np.zeros(0, np.int64)], 1
    for depth in range(lengths.max()):
        going = going[lengths[going] > depth]
        level, numbers = np.unique(nodes[going] << 32 | steps[firsts[going] + depth], return_inverse=True)
        nodes[going], count = count + numbers, count + len(level)
        levels.append(level)
    edges, order = np.concatenate(levels), np.argsort(nodes[: len(tokens)], kind="stable")  # edge i leads to node i + 1

    # List 2n is node n's edges, and list 2n + 1 is its biases.
    owners = 2 * (edges >> 32), 2 * nodes[order] + 1
    sizes = np.bincount(np.concatenate(owners), minlength=2 * count)
    starts = np.cumsum([0, *(1 + 2 * sizes)])
    table = np.zeros(starts[-1], np.int32)
    table[starts[:-1]] = sizes
    pairs = (edges & 0xFFFFFFFF, starts[2:-1:2]), (tokens[order], biases[order].view(np.int32))
    for owner, (keys, values) in zip(owners, pairs, strict=True):
        places = starts[owner] + 1 + np.arange(len(owner)) - np.searchsorted(owner, owner)
        table[places], table[places + sizes[owner]] = keys, values
    return table
