"""Where a job's bytes go. A file's gather beside it, with a record of how many of them are safe.

Bytes reach the disk before the record that counts them, and the record is replaced whole. So after any crash the
record describes a start of the partial file, and what follows that start is dropped.
"""

import fcntl
import json
import os
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from pentode.core.errors import ArgumentError
from pentode.files.output import require_writable, whole_file
from pentode.jobs.writers.writer import Writer

VERSION = 1
_ANEW = "give --overwrite alone to start again"


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]
    """All that decides the output, by the names that a message gives it."""
    seed: int = field(default_factory=lambda: secrets.randbits(62))
    """For a job that samples and was given none."""
    rows: int = 0
    bad_rows: int = 0
    size: int = 0
    crc32: int = 0
    may_replace: bool = False
    is_complete: bool = False


class Journal:
    """Of a stream, which takes bytes as they come and cannot be resumed."""

    def __init__(self, stream: BinaryIO) -> None:
        self._file, self.record = stream, Record({})

    def begin(self, identity: dict[str, Any], writer: Writer) -> None:
        self._writer, self._stream = writer, self._file
        if not writer.is_final:
            self._spool = tempfile.NamedTemporaryFile(prefix="pentode-")  # noqa: SIM115
            self._file = self._spool  # type: ignore[assignment]
        self._write(writer.start())

    def append(self, data: bytes, rows: int, bad_rows: int) -> None:
        self._write(data)
        self.record = replace(self.record, rows=self.record.rows + rows, bad_rows=self.record.bad_rows + bad_rows)

    def publish(self) -> None:
        if not self._writer.is_final:
            with self._spool:
                self._writer.convert(Path(self._spool.name), self._stream)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()


class FileJournal(Journal):
    def __init__(self, path: Path, resumes: bool, overwrites: bool) -> None:
        require_writable(path)
        self._name, self._target = path, Path(os.path.realpath(path))
        self._partial, self._record_path = (Path(f"{self._target}.pentode-{end}") for end in ("partial", "resume"))
        self._resumes, self._overwrites = resumes, overwrites
        self._is_published = False
        super().__init__(self._lock())

    def check(self) -> None:
        """What can be refused before the input is read and the model is loaded."""
        self._earlier = self._read_record() if self._resumes and self._record_path.exists() else None
        if self._record_path.exists() and not (self._resumes or self._overwrites):
            raise ArgumentError(f"{self._name} has an unfinished job: give --resume to go on, or {_ANEW}")
        if self._earlier and self._earlier.is_complete and self._target.exists():
            with self._target.open("rb") as output:  # stopped between the last rename and the record's removal?
                self._is_published = _starts_with(output, self._earlier) and not output.read(1)
        may_replace = self._overwrites or (self._earlier and self._earlier.may_replace)
        if self._target.exists() and not (may_replace or self._is_published):
            if self._earlier:
                raise self._appeared()
            why = ", and has no unfinished job to resume" * self._resumes
            raise ArgumentError(f"{self._name} exists{why}: give --overwrite to replace it")

    def begin(self, identity: dict[str, Any], writer: Writer) -> None:
        self._writer, identity = writer, json.loads(json.dumps(identity))
        if self._earlier is None:
            self._record_path.unlink(missing_ok=True)
            self.record = Record(identity, may_replace=self._overwrites)
        else:
            before = self._earlier.identity
            if changed := [name for name in before | identity if before.get(name) != identity.get(name)]:
                cause = f"{' and '.join(changed)} changed since its job began"
                raise ArgumentError(f"cannot resume {self._name}: {cause}. Restore that, or {_ANEW}")
            self.record = replace(self._earlier, may_replace=self._earlier.may_replace or self._overwrites)
            if self._is_published:
                return
            if not _starts_with(self._file, self.record):
                raise ArgumentError(f"cannot resume {self._name}: {self._partial.name} is damaged or lost, so {_ANEW}")
        if self._target.exists():
            shutil.copymode(self._target, self._partial)
            self._partial.chmod(self._partial.stat().st_mode | 0o600)  # or it could not be resumed
        self._file.truncate(self.record.size)
        self._file.seek(self.record.size)
        if self._earlier is None:
            self._write(writer.start())

    def append(self, data: bytes, rows: int, bad_rows: int) -> None:
        with self._saving():
            super().append(data, rows, bad_rows)

    def publish(self) -> None:
        if not self._is_published:
            if self._target.exists() and not self.record.may_replace:
                raise self._appeared()
            with self._saving():
                self.record = replace(self.record, is_complete=True)
            if self._writer.is_final:
                self._partial.replace(self._target)
            else:
                with self._blaming_disk(), whole_file(self._target) as output:
                    self._writer.convert(self._partial, output)
        self._record_path.unlink()

    def close(self) -> None:
        with self._file:
            if not self._record_path.exists() and self._holds(self._file):
                self._partial.unlink()

    def _lock(self) -> BinaryIO:
        """The system frees it however the process ends."""
        while True:
            file = open(os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)  # noqa: SIM115
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                file.close()
                if isinstance(error, BlockingIOError):
                    raise ArgumentError(
                        f"another job is writing {self._name}: wait, or choose another --output"
                    ) from None
                raise ArgumentError(f"cannot lock {self._partial} ({error.strerror}): write to another disk") from None
            if self._holds(file):
                return file
            file.close()  # its last owner renamed or removed it meanwhile

    def _holds(self, file: BinaryIO) -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), self._partial.stat())
        except FileNotFoundError:
            return False

    def _read_record(self) -> Record:
        try:
            fields = json.loads(self._record_path.read_bytes())
            if (version := fields.pop("version")) <= VERSION:
                model = asdict(Record({}))
                if {name: type(x) for name, x in fields.items()} != {name: type(x) for name, x in model.items()}:
                    raise TypeError
                return Record(**fields)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ArgumentError(
                f"cannot resume {self._name}: {self._record_path.name} is damaged, so {_ANEW}"
            ) from None
        cause = f"its resume record has version {version}, and this release reads {VERSION}"
        raise ArgumentError(f"cannot resume {self._name}: {cause}. Upgrade Pentode, or {_ANEW}")

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        with self._blaming_disk():
            while left:
                left = left[self._file.write(left) :]
        self.record = replace(self.record, size=self.record.size + len(data), crc32=zlib.crc32(data, self.record.crc32))

    @contextmanager
    def _saving(self) -> Iterator[None]:
        yield
        with self._blaming_disk():
            os.fsync(self._file.fileno())
            with whole_file(self._record_path) as file:
                file.write(json.dumps({"version": VERSION, **asdict(self.record)}, indent=1).encode())

    @contextmanager
    def _blaming_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise ArgumentError(f"cannot write {self._name} ({cause}): mend that, and go on with --resume") from None

    def _appeared(self) -> ArgumentError:
        return ArgumentError(f"{self._name} appeared after its job began: give --resume --overwrite to replace it")


def _starts_with(file: BinaryIO, record: Record) -> bool:
    left, checksum = record.size, 0
    while left > 0 and (chunk := file.read(min(left, 2**20))):
        left, checksum = left - len(chunk), zlib.crc32(chunk, checksum)
    return (left, checksum) == (0, record.crc32)


@contextmanager
def open_journal(path: Path | None, resumes: bool, overwrites: bool) -> Iterator[Journal]:
    """None is standard output."""
    if path is None:
        yield Journal(sys.stdout.buffer)
        return
    journal = FileJournal(path, resumes, overwrites)
    try:
        journal.check()
        yield journal
    finally:
        journal.close()
