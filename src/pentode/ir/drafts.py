"""Speculative decoding, with drafts that are copied from the source.

A fork is a slot as it would be after some tokens of its draft. The network and `Sample` step the forks as they would
any slots, so every logits processor applies, and the answer is the one that plain steps give.
"""

from dataclasses import dataclass

from torch import Tensor

from pentode.ir.slots import Candidates, Slots

MATCHED_TOKENS = 8  # the last of a slot's, which are looked for in its source


@dataclass(frozen=True)
class Draft:
    """Fork each slot that is not done: once as it is, and then once for each token of its draft.

    A draft continues the place in SOURCE_IDS that agrees best with the slot's last tokens. One token outweighs all
    before it, and ties go to the first place. If the last n agree, and m slots are running, it has 2n - m tokens: a
    longer match is more often right, and beside other slots a token saves less of a step. It stops at the end of the
    source, at the slot's length limit, and when the spare forks are used up.

    A slot that samples, pauses or bans its source's n-grams has no draft.
    """

    slots: Slots
    tables: Tensor  # as in `Sample`
    forks: Slots  # at least as many as are running. Their scores and log-probabilities are not written.
    owners: Tensor  # int32 [forks]: the slot of each
    counts: Tensor  # int32 [2]: the forks that were made, and how many of them hold drafted tokens


@dataclass(frozen=True)
class Accept:
    """In order, append each fork's first candidate to its slot, if that has reached the fork's token and position."""

    candidates: Candidates
    forks: Slots
    owners: Tensor
    slots: Slots


DraftStep = Draft | Accept
