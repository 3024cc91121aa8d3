"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

import json
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from pentode.core.errors import ArgumentTypeError, ModelError, ModelNotFoundError, first_line

_FILE_ENDINGS = ".gguf", ".safetensors", ".pth"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source(ABC):
    name: str

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """A local path to the file, or None if the checkpoint has no such file."""

    def is_here(self, filename: str) -> bool:
        """Whether the file is on this machine already."""
        return self.find(filename) is not None

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.lacks(filename)
        return path

    def lacks(self, what: str) -> ModelNotFoundError:
        return ModelNotFoundError(f"{self.name} has no {what}")


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def find(self, filename: str) -> Path | None:
        return self._path / filename if (self._path / filename).is_file() else None


class Subfolder(Source):
    def __init__(self, whole: Source, folder: str) -> None:
        self.name, self._whole, self._folder = f"{whole.name}/{folder}", whole, folder

    def find(self, filename: str) -> Path | None:
        return self._whole.find(f"{self._folder}/{filename}")

    def lacks(self, what: str) -> ModelNotFoundError:
        return self._whole.lacks(f"{what} in {self._folder}")


class Hub(Source):
    """Uses what is already downloaded without asking the hub, and takes every file from the same commit."""

    def __init__(self, repository: str) -> None:
        self.name = repository
        self._commit: str | None = None
        self._is_offline = False  # once the hub has failed to answer, the checkpoint is what was downloaded

    def find(self, filename: str) -> Path | None:
        known = self._cached(filename)
        found = self._download(filename) if known is None and not self._is_offline else known
        if not isinstance(found, str):  # the cache also remembers which files are absent
            return None
        self._commit = Path(found).parents[filename.count("/")].name
        return Path(found)

    def is_here(self, filename: str) -> bool:
        return isinstance(self._cached(filename), str)

    def lacks(self, what: str) -> ModelNotFoundError:
        if self._is_offline:
            return ModelNotFoundError(f"the hub cannot be reached, and the copy of {self.name} here has no {what}")
        return super().lacks(what)

    def _cached(self, filename: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        try:
            return try_to_load_from_cache(self.name, filename, revision=self._commit)
        except (OSError, ValueError) as error:
            raise self._unreachable(filename, error) from None

    def _download(self, filename: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.name, filename, revision=self._commit)
        except errors.LocalEntryNotFoundError as error:
            if self._commit is None:
                raise self._unreachable(filename, error) from None
            self._is_offline = True
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub client lets its HTTP library's own errors through
            raise self._unreachable(filename, error) from None

    def _unreachable(self, filename: str, error: Exception) -> ModelNotFoundError:
        return ModelNotFoundError(
            f"{self.name} is not a folder, and the Hugging Face hub did not give its {filename}: "
            f"check the name, your login and your connection ({first_line(error)})"
        )


def local_file(name: object) -> Path | None:
    is_file = isinstance(name, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(name))
    return Path(path) if is_file else None


def open_source(source: str | os.PathLike[str]) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"a checkpoint is named by a hub id or a path, not by {source!r}")
    if source == "":
        raise ModelNotFoundError("the checkpoint's name is empty: give a hub id or a folder")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return Folder(path)
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.endswith(_FILE_ENDINGS):
        return Hub(source)
    raise ModelNotFoundError(f"there is no folder or plain file {path}")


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


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content
