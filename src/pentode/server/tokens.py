"""An answer's tokens, each with its share of the text."""

import codecs
import re
from collections.abc import Sequence
from typing import NamedTuple

from pentode.runtime.engine.request import Generate, Ids, Score, Started, start_of
from pentode.runtime.files.tokenizer.backend import REPLACEMENT
from pentode.runtime.frontend import Frontend

LEAST_LOGPROB = -9999.0  # JSON has no infinity
_SPACE = re.compile(rb"\s*")

Rivals = list[tuple[int, float]]  # the likeliest ids at one position, with their log-probabilities


class Spellings(NamedTuple):
    """By id."""

    full: list[bytes]
    plain: list[bytes]  # with nothing for a special token

    @classmethod
    def of(cls, frontend: Frontend) -> "Spellings":
        tokenizer, size = frontend.reader.require_tokenizer(), frontend.network.config.vocabulary
        return cls(tokenizer.spellings(size, False), tokenizer.spellings(size, True))

    def name(self, id: int) -> str:
        return self.full[id].decode(errors="backslashreplace")


class Token(NamedTuple):
    id: int
    logprob: float
    text: str  # those of an answer join to its text
    offset: int  # of that, in characters
    data: bytes  # its share in UTF-8, or if that is empty its spelling
    is_special: bool
    rivals: Rivals

    @property
    def name(self) -> str:
        return self.data.decode(errors="backslashreplace")


class Aligner:
    """Spellings do not simply join to the text: spaces are dropped or kept, and a stop string is cut off."""

    def __init__(self, spellings: Spellings, skips_special: bool) -> None:
        self._spellings, self._shown = spellings, spellings.plain if skips_special else spellings.full
        self._count = self._byte = self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def take(
        self, ids: Ids, logprobs: Sequence[float], text: str, is_final: bool, rivals: Sequence[Rivals] = ()
    ) -> list[Token]:
        """Of an answer so far, the tokens that are new and that its text has reached."""
        data, tokens, (full, plain) = text.encode(), [], self._spellings
        while (place := self._count) < len(ids):
            id, end = ids[place], self._end_of(self._shown[ids[place]], data)
            if is_final and place == len(ids) - 1:
                end = len(data)
            elif is_final and not self._shown[id]:
                end = self._end_of_unknown(self._shown[ids[place + 1]], data, place + 2 == len(ids))
            elif end is None and not is_final:
                break
            share = data[self._byte : self._byte if end is None else end]
            own, logprob = self._decoder.decode(share), max(logprobs[place], LEAST_LOGPROB)
            others = [(x, logprob if x == id else value) for x, value in (rivals[place] if rivals else ())]
            is_special = full[id] != plain[id] and share.strip() in (b"", full[id].strip())
            tokens.append(Token(id, logprob, own, self._offset, share or full[id], is_special, others))
            self._count, self._byte, self._offset = place + 1, self._byte + len(share), self._offset + len(own)
        return tokens

    def _end_of(self, spelling: bytes, data: bytes) -> int | None:
        if data.startswith(spelling, self._byte):
            return self._byte + len(spelling)
        if not (bare := spelling.strip()):  # a space was dropped, unless the text has yet to reach it
            return None if spelling.startswith(data[self._byte : self._byte + len(spelling)]) else self._byte
        start = _SPACE.match(data, self._byte).end()  # type: ignore[union-attr]
        return start + len(bare) if data.startswith(bare, start) else self._end_of_invalid(spelling, data)

    def _end_of_invalid(self, spelling: bytes, data: bytes) -> int | None:
        """Bytes that are no character are U+FFFD in the text. The first token of a run of them has all of it."""
        parts = spelling.decode(errors="replace").split(REPLACEMENT)
        if len(parts) == 1 or spelling.startswith(data[self._byte : self._byte + len(spelling)]):
            return None
        pattern = f"(?:{REPLACEMENT})*".join(map(re.escape, parts)).encode()
        return match.end() if (match := re.compile(pattern).match(data, self._byte)) else None

    def _end_of_unknown(self, following: bytes, data: bytes, ends_next: bool) -> int:
        """A prefix may have text that the vocabulary lacks. It reaches to the following spelling."""
        bare = following.strip()
        start = data.find(bare, self._byte) if bare else len(data) if ends_next else -1
        return self._byte + len(data[self._byte : max(start, 0)].rstrip())


def rivals_of(frontend: Frontend, item: Generate, ids: Ids, count: int) -> list[Rivals]:
    """Decoding keeps only the chosen token's score, so this takes a pass of teacher forcing."""
    target = Started(ids, start_of(item.prefix, frontend.network.config.start_token))
    (logits,) = frontend.run([Score(item.source, [target], "logits")])
    values, best = logits.topk(min(count, logits.shape[1]))
    logprobs = (values - logits.logsumexp(1, keepdim=True)).clamp(min=LEAST_LOGPROB)
    return [[*zip(*row, strict=True)] for row in zip(best.tolist(), logprobs.tolist(), strict=True)]
