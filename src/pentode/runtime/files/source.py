"""A checkpoint's files, by name, and reading the small ones."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from pentode.core.errors import ModelError, ModelNotFoundError, first_line


class Source(ABC):
    name: str

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """A local path to the file, or None if the checkpoint has no such file."""

    @abstractmethod
    def filenames(self, folder: str = "") -> list[str]:
        """Of the files in a folder, and not in the folders below it."""

    def is_here(self, filename: str) -> bool:
        """Whether the file is on this machine already."""
        return self.find(filename) is not None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def settings(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file that the checkpoint need not have."""
        return read_json(path) if (path := self.find(filename)) else {}

    def lacks(self, what: str) -> ModelNotFoundError:
        return ModelNotFoundError(f"{self.name} has no {what}")

    def subfolder(self, folder: str) -> "Source":
        if folder and {"..", ""} & set(folder.split("/")):
            raise ModelError(f"{folder!r} is not a folder inside {self.name}")
        return Subfolder(self, folder) if folder else self


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def find(self, filename: str) -> Path | None:
        if os.path.isfile(path := self._path / filename):
            return path
        if os.path.islink(path):  # as in a copy of a hub snapshot, made without its blobs
            raise ModelNotFoundError(f"{path} is a link to a file that is missing")
        return None

    def filenames(self, folder: str = "") -> list[str]:
        return sorted(path.name for path in (self._path / folder).glob("*") if path.is_file())


class Subfolder(Source):
    def __init__(self, whole: Source, folder: str) -> None:
        self.name, self._whole, self._folder = f"{whole.name}/{folder}", whole, folder

    def find(self, filename: str) -> Path | None:
        return self._whole.find(f"{self._folder}/{filename}")

    def filenames(self, folder: str = "") -> list[str]:
        return self._whole.filenames(f"{self._folder}/{folder}".rstrip("/"))

    def is_here(self, filename: str) -> bool:
        return self._whole.is_here(f"{self._folder}/{filename}")

    def lacks(self, what: str) -> ModelNotFoundError:
        return self._whole.lacks(f"{what} in {self._folder}")


def local_file(name: object) -> Path | None:
    is_file = isinstance(name, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(name))
    return Path(path) if is_file else None


def damaged(where: object, error: BaseException) -> ModelError:
    return ModelError(f"{where} is truncated or damaged: download it again ({first_line(error)})")


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """The text of a JSON file, in any of the Unicode encodings that editors save."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not Unicode text: save it as UTF-8") from None


def read_json(path: Path, kind: type = dict) -> Any:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(content, kind):
        raise ModelError(f"{path} should hold a JSON {'object' if kind is dict else 'list'}")
    return content
