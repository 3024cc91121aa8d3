"""A repository on the Hugging Face hub, at one commit.

One request gives the commit and its listing. The listing is cached beside the files, so that a file which is absent can
be told from one which could not be fetched, with or without the hub.
"""

import json
import logging
import posixpath
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from pentode.core.errors import ModelNotFoundError, first_line
from pentode.runtime.files.output import whole_file
from pentode.runtime.files.source import Source
from pentode.runtime.files.tensors import WEIGHT_SUFFIXES

log = logging.getLogger("pentode")

_SECONDS_IF_CACHED, _SECONDS = 2, 30  # to wait for the listing
_DENIALS = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND

Listing = dict[str, str | None]  # each file, with the name of its blob in the cache if it is a large one


class Hub(Source):
    def __init__(self, repository: str, revision: str | None = None) -> None:
        self.name, self._revision = repository, revision or constants.DEFAULT_REVISION
        self._cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
        self._is_pinned = bool(REGEX_COMMIT_HASH.fullmatch(self._revision))
        self._outage = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None
        self.commit = self._revision if self._is_pinned else self._recall(f"refs/{self._revision}")
        self._listing: Listing | None = json.loads(self._recall(self._listing_name) or "null")
        if not (self._outage or (self._is_pinned and self._listing)):
            self._resolve()
        if self._outage and not self._cached_files():
            raise self._failure("files", self._outage)
        if self._outage and not constants.HF_HUB_OFFLINE:
            log.warning("The hub cannot be reached, so using the copy of %s that is here (%s)", self.name, self._outage)

    def find(self, filename: str) -> Path | None:
        if self.commit and (path := self._snapshot / filename).is_file():
            return path
        is_absent = self._outage if self._listing is None else filename not in self._listing
        return None if is_absent else self._download(filename)

    def filenames(self, folder: str = "") -> list[str]:
        paths = map(posixpath.split, self._listing or self._cached_files())
        return sorted(name for parent, name in paths if parent == folder)

    def is_here(self, filename: str) -> bool:
        blob = (self._listing or {}).get(filename)  # which an earlier commit may have brought
        return (self._snapshot / filename).is_file() or bool(blob and (self._cache / "blobs" / blob).is_file())

    def lacks(self, what: str) -> ModelNotFoundError:
        if self._outage:
            return ModelNotFoundError(f"the hub cannot be reached, and the copy of {self.name} here has no {what}")
        if self.commit is None:
            return self._failure(what, "it has no such file")
        return super().lacks(what)

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / str(self.commit)

    @property
    def _listing_name(self) -> str:
        return f"pentode/{self.commit}.json"

    def _cached_files(self) -> list[str]:
        return [path.relative_to(self._snapshot).as_posix() for path in self._snapshot.rglob("*") if path.is_file()]

    def _resolve(self) -> None:
        from huggingface_hub import model_info  # which an offline load need not wait for

        has_weights = any(name.lower().endswith(WEIGHT_SUFFIXES) for name in self._cached_files())
        seconds = _SECONDS_IF_CACHED if has_weights else _SECONDS
        try:
            info = model_info(self.name, revision=self._revision, timeout=seconds, files_metadata=True)
        except errors.RevisionNotFoundError:
            raise ModelNotFoundError(f"{self.name} has no revision {self._revision!r}") from None
        except Exception as error:  # the hub client lets its HTTP library's own errors through
            if _is_denial(error) and not isinstance(error, errors.RepositoryNotFoundError):
                # A mirror that serves only files. The first that it gives decides the commit.
                self.commit, self._listing = self._revision if self._is_pinned else None, None
            else:
                self._outage = first_line(error)
            return
        if not REGEX_COMMIT_HASH.fullmatch(str(info.sha)):
            raise self._failure("commit", f"it answered {info.sha!r}")
        self.commit = info.sha
        self._listing = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()} or None
        self._remember(self._listing_name, json.dumps(self._listing))
        if self._cached_files():
            self._remember_commit()

    def _download(self, filename: str) -> Path | None:
        try:
            path = Path(hf_hub_download(self.name, filename, revision=self.commit or self._revision))
        except Exception as error:
            # Mirrors deny a file that they lack, where the hub says that it is absent.
            is_about_the_file = not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
            if self._listing is None and is_about_the_file and _is_denial(error.__cause__ or error):
                return None
            raise self._failure(filename, first_line(error.__cause__ or error)) from None
        self.commit = path.parents[filename.count("/")].name
        self._remember_commit()
        return path

    def _remember_commit(self) -> None:
        """Where every client of the hub looks when it is offline."""
        if not self._is_pinned:
            self._remember(f"refs/{self._revision}", str(self.commit))

    def _remember(self, name: str, text: str) -> None:
        if self._recall(name) != text:
            with suppress(OSError):  # a shared cache may be read-only
                (self._cache / name).parent.mkdir(parents=True, exist_ok=True)
                with whole_file(self._cache / name) as file:
                    file.write(text.encode())

    def _recall(self, name: str) -> str | None:
        with suppress(OSError):
            return (self._cache / name).read_text().strip()
        return None

    def _failure(self, what: str, reason: str) -> ModelNotFoundError:
        return ModelNotFoundError(
            f"{self.name} is not a folder, and the Hugging Face hub did not give its {what}: "
            f"check the name, your login and your connection ({reason})"
        )


def _is_denial(error: BaseException) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) in _DENIALS
