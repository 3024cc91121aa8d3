"""A text file's numbered lines, whatever its encoding and its line ends."""

import codecs
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import TextIO, cast

from charset_normalizer import from_bytes

from pentode.core.errors import ArgumentError
from pentode.jobs.readers.table import Table

log = logging.getLogger("pentode")

UNDECODABLE = "it has bytes that are not text in the file's encoding"
PIECE = 2**16  # characters read at a time, where a line may be as long as the file

# In order of preference, each with the most "chaos" that charset-normalizer may find in it. Its own `best` will not do:
# at any threshold, that takes UTF-8 such as "→ next" for Windows-1252.
_ENCODINGS = {"utf_32": math.inf, "utf_16": math.inf, "utf_8": math.inf, "cp1252": 0.3}
_MARKS = codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF8
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKING = "pentode-mark"  # surrogateescape gives up on bytes below 128, and so on UTF-16
codecs.register_error(_MARKING, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class TextTable(Table):
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        super().__init__(path, name)
        with path.open("rb") as raw:
            mark = next(filter(raw.read(4).startswith, _MARKS), b"")
        self.encoding, self.has_byte_order_mark = encoding or _encoding_of(path, name, mark), bool(mark)
        with self._opened(newline="") as file:
            first, following = file.readline(PIECE), file.read(1)
        if "\0" in first.rstrip("\0\r\n") + following:  # some exports pad lines with NULs
            raise self._not_text()
        self._line_end = first[len(first.rstrip("\r\n")) :] or "\n"

    def lines(self) -> Iterator[tuple[int, str]]:
        """With their ends. Bytes that do not decode become surrogates, for `mended` to find."""
        # In a file of LF or CRLF, a stray CR is text. As a line's end, it would shift every later answer.
        with self._opened(newline="" if self._line_end == "\r" else "\n") as file:
            for number, line in enumerate(file, 1):
                yield number, line.lstrip("\ufeff")  # joined files each bring a byte order mark

    @contextmanager
    def _opened(self, newline: str) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding=self.encoding, errors=_MARKING, newline=newline) as file:
                yield file
        except UnicodeError:
            raise self._not_text() from None
        except LookupError:
            raise ArgumentError(f"there is no text encoding called {self.encoding!r}: try utf-8 or cp1252") from None

    def _not_text(self) -> ArgumentError:
        return ArgumentError(f"{self.name} is not {self.encoding} text: give its --encoding or its --input-format")


def mended(text: str) -> str:
    """With U+FFFD for what did not decode."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def codec_name(encoding: str) -> str:
    """One for all the names that read a file alike."""
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _encoding_of(path: Path, name: str, mark: bytes) -> str:
    """From the first line that is not ASCII. Plain ones would hide its chaos, and later ones may be damaged."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:  # so that a piece ends between characters
        lines = filterfalse(str.isascii, iter(partial(file.readline, PIECE), ""))
        sample = mark or next(lines, "").encode(errors="surrogateescape")
        matches = from_bytes(sample, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False)
        if not (plausible := [match.encoding for match in matches if match.chaos <= _ENCODINGS[match.encoding]]):
            raise ArgumentError(f"cannot tell how {name} is encoded: give its --encoding, such as cp1252 or utf-16-le")
        if (encoding := min(plausible, key=list(_ENCODINGS).index)) == "cp1252":
            if not all(map(_SURROGATE.search, lines)):
                raise ArgumentError(f"only some of {name} is UTF-8: give --encoding utf-8 to have the rest reported")
            log.warning("%s is not UTF-8, so it is read as Windows-1252: give --encoding if that is wrong", name)
    return codec_name(encoding)
