"""What every tokenizer does around its backend: start and end tokens, truncation, clean-up and streaming."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from pentode.core.errors import ArgumentError, PentodeError
from pentode.runtime.files.gguf_writer import Metadata
from pentode.runtime.files.source import damaged
from pentode.runtime.files.tokenizer.backend import Backend, Parts
from pentode.runtime.files.tokenizer.languages import Languages, Scheme
from pentode.runtime.files.tokenizer.pipeline import Pipeline
from pentode.runtime.files.tokenizer.to_gguf import ggml_keys, own_keys

# transformers' clean_up_tokenization_spaces removes the spaces from each of these, in this order.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
_UNFINISHED = "".join({character for spaced in _SPACED for character in spaced[:-1]})


class Tokenizer:
    def __init__(self, parts: Parts | Callable[[], Parts], where: object) -> None:
        """A function is called when the tokenizer is first needed."""
        self._source, self._where = parts, where

    @cached_property
    def _parts(self) -> Parts:
        source = self._source
        with blaming(self._where):
            self._source = parts = source() if callable(source) else source  # so that what it read is freed
        return parts

    @cached_property
    def _writer(self) -> Backend:
        return self._parts.target or self._parts.backend

    def encode(self, text: str) -> list[int]:
        """With the end token, and any start token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the text is not valid Unicode at character {error.start}: give it as UTF-8") from None
        return self.encode_many([text])[0]

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        """Of valid Unicode, in one call that lets other threads run."""
        backend, settings, _ = self._parts
        with blaming(self._where):  # damage to its normalization rules shows only here
            sequences = backend.encode(texts)
        if (languages := settings.languages) and languages.scheme == Scheme.IN_SOURCE:  # a text may have its own code
            return [settings.start_ids * languages.tokens.isdisjoint(x[:1]) + x + settings.end_ids for x in sequences]
        return [settings.start_ids + ids + settings.end_ids for ids in sequences]

    @property
    def languages(self) -> Languages | None:
        return self._parts.settings.languages

    def in_language(self, token: int | None) -> "Tokenizer":
        """One that also puts this language's token with each text."""
        settings = self._parts.settings
        if token is None or settings.languages is None:
            return self
        start, end = ([], [*settings.end_ids, token]) if settings.languages.follows_end else ([token], settings.end_ids)
        return Tokenizer(self._parts._replace(settings=replace(settings, start_ids=start, end_ids=end)), self._where)

    def for_targets(self) -> "Tokenizer":
        """One that encodes answers. Any tokenizer decodes them."""
        _, settings, target = self._parts
        return Tokenizer(Parts(target, settings), self._where) if target else self

    @property
    def cuts_start(self) -> bool:
        """Whether truncation drops the first tokens of a text, rather than the last."""
        return self._parts.settings.truncation_side == "left"

    @cached_property
    def drops_first_space(self) -> bool:
        """When it decodes. A byte-level BPE does not."""
        return not self.decode(self.for_targets().encode(" a")).startswith(" ")

    def framing(self, ids: Sequence[int]) -> tuple[int, int]:
        """How many of these ids are the start tokens that `encode` adds, and how many the end tokens.

        Any language's token counts among them.
        """
        start, end, languages = (settings := self._parts.settings).start_ids, settings.end_ids, settings.languages
        if languages and ids and languages.follows_end and ids[-1] in languages.tokens:
            end = [end[0], ids[-1]]
        elif languages and ids and not languages.follows_end and ids[0] in languages.tokens:
            start = [ids[0]]
        return len(start) * ([*ids[: len(start)]] == start), len(end) * ([*ids[len(ids) - len(end) :]] == end)

    def unframed(self, ids: list[int]) -> list[int]:
        start, end = self.framing(ids)
        return ids[start : len(ids) - end]

    def separator(self) -> list[int]:
        """What stands between the two texts of a pair."""
        backend, settings, _ = self._parts
        start, end = settings.start_ids, settings.end_ids
        if settings.languages:
            return []
        if not start:
            return end
        # RoBERTa's convention, which BART's has too, unless the tokenizer's own pipeline says otherwise.
        return backend.empty_pair()[len(start) : -len(end) or None] if isinstance(backend, Pipeline) else 2 * end

    def spellings(self, rows: int, skip_special_tokens: bool) -> list[bytes]:
        """What each of so many ids adds in the middle of a text, in UTF-8 and before any clean-up."""
        with blaming(self._where):
            known = self._writer.spellings(skip_special_tokens)
        return known[:rows] + [b""] * (rows - len(known))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The ids of spare embedding rows give no text."""
        return self.decode_many([ids], skip_special_tokens)[0]

    def decode_many(self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool = True) -> list[str]:
        settings = self._parts.settings
        with blaming(self._where):
            texts = self._writer.decode(sequences, skip_special_tokens)
        texts = [*map(str.strip, texts)] if settings.strips else texts
        return list(map(_cleaned_up, texts)) if settings.clean_up_tokenization_spaces else texts

    def decode_partial(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """The start of `decode`'s text that no later token can change."""
        settings = self._parts.settings
        with blaming(self._where):
            text = self._writer.decode_partial(ids, skip_special_tokens)
        text = text.strip() if settings.strips else text
        if not settings.clean_up_tokenization_spaces:
            return text
        # A space waits until what follows it shows whether it stays.
        undecided = text.find(" ", len(text.rstrip(_UNFINISHED)))
        return _cleaned_up(text if undecided < 0 else text[:undecided])

    def unknown_share(self, text: str, ids: Sequence[int]) -> float:
        """How much of a text, which gave these ids, became the unknown token: from 0 to 1.

        It counts UTF-8 bytes apart from whitespace, so a Chinese character weighs as much as three Latin letters.
        """
        backend = self._parts.backend
        if backend.unknown_id is None or backend.unknown_id not in ids:
            return 0.0
        unknown, whole = (len("".join(part.split()).encode()) for part in (backend.unknown_text(text), text))
        return min(unknown / max(whole, 1), 1.0)

    def covers(self, rows: int) -> bool:
        """Whether it has a token for the last row of an embedding. One that was resized for added tokens needs that."""
        return bool(self.decode([rows - 1], skip_special_tokens=False))

    def digest(self) -> str:
        """It changes with anything that changes ids or text."""
        return hashlib.sha256(json.dumps(own_keys(self._parts)).encode()).hexdigest()

    def gguf_keys(self, rows: int) -> Metadata:
        """For a model whose embedding has so many rows."""
        with blaming(self._where):
            return own_keys(self._parts) | ggml_keys(self._parts, rows)


def _cleaned_up(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Report any failure as damage to a file."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, PentodeError):
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        raise damaged(where, error) from None
