"""A text file's numbered lines, whatever its encoding and its line ends."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from pentode.core.errors import ArgumentError

log = logging.getLogger("pentode")

UNDECODABLE = "it has bytes that are not text in the file's encoding"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKING = "pentode-mark"  # surrogateescape gives up on bytes below 128, and so on UTF-16
codecs.register_error(_MARKING, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class Text:
    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self._path, self._name = path, name
        self.encoding = encoding or self._detect()

    def lines(self) -> Iterator[tuple[int, str]]:
        """With their ends, as \\n. Bytes that do not decode become surrogates, for `mended` to find."""
        try:
            with self._path.open(encoding=self.encoding, errors=_MARKING, newline="") as file:
                # In a file of LF or CRLF, a stray CR is text. As a line's end, it would shift every later answer.
                newline = None if file.readline().endswith("\r") else "\n"
            with self._path.open(encoding=self.encoding, errors=_MARKING, newline=newline) as file:
                for number, line in enumerate(file, 1):
                    if "\r" in line:
                        line = line.rstrip("\r\n") + "\n"
                    if number == 1 and "\0" in line.rstrip("\0\n"):  # some exports pad lines with NULs
                        raise UnicodeError
                    yield number, line.lstrip("\ufeff")  # joined files each bring a byte order mark
        except UnicodeError:
            raise self._not_text(self.encoding) from None
        except LookupError:
            raise ArgumentError(f"there is no text encoding called {self.encoding!r}: try utf-8 or cp1252") from None

    def _detect(self) -> str:
        with self._path.open("rb") as start:
            if (marked := json.detect_encoding(start.read(4))) != "utf-8":
                return marked
        plain = valid = invalid = 0
        with self._path.open(encoding="utf-8", errors="surrogateescape") as file:
            while chunk := file.read(2**20):
                if chunk.isascii():
                    plain += len(chunk)
                    continue
                simple, decoded = len(chunk.encode("ascii", "ignore")), len(chunk.encode(errors="ignore").decode())
                plain, valid, invalid = plain + simple, valid + decoded - simple, invalid + len(chunk) - decoded
        if invalid <= valid:
            return "utf-8"
        if 3 * invalid > plain:  # no language that Windows-1252 serves has so many accents
            raise self._not_text("UTF-8")
        log.warning("%s is not UTF-8, so it is read as Windows-1252: give --encoding if that is wrong", self._name)
        return "cp1252"

    def _not_text(self, encoding: str) -> ArgumentError:
        return ArgumentError(f"{self._name} is not {encoding} text: give its --encoding or its --input-format")


def mended(text: str) -> str:
    """With U+FFFD for what did not decode."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
