"""Where a job's bytes go. A file's gather beside it, with a record of how many of them are safe.

Bytes reach the disk before the record that counts them, and the record is replaced whole. So after any crash the
record describes a start of the partial file, and what follows that start is dropped.
"""

import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from pentode.core.errors import ArgumentError
from pentode.jobs.readers.table import Table
from pentode.jobs.record import VERSION, Record
from pentode.jobs.upgrade import obstacle, upgraded
from pentode.jobs.writers.writer import Writer
from pentode.runtime.files.output import locked, require_writable, whole_file

_ANEW = "give --overwrite alone to start again"


class Journal:
    """Of a stream, which takes bytes as they come and cannot be resumed."""

    earlier: Record | None = None  # of the job that this one resumes

    def __init__(self, stream: BinaryIO) -> None:
        self._file, self.record = stream, Record({})

    def begin(self, identity: dict[str, Any], writer: Writer) -> None:
        self._writer, self._stream = writer, self._file
        if not writer.is_final:
            self._file = tempfile.TemporaryFile(prefix="pentode-")  # noqa: SIM115
        self._write(writer.start())

    def append(self, data: bytes, **counts: int) -> None:
        """The counts are added to the record's, by name."""
        self._write(data)
        self.record = replace(self.record, **{name: getattr(self.record, name) + x for name, x in counts.items()})
        self._save()

    def publish(self) -> None:
        if not self._writer.is_final:
            with self._file:
                self._file.seek(0)
                self._writer.convert(self._file, self._stream)

    def _write(self, data: bytes) -> None:
        self._file.write(data)

    def _save(self) -> None:
        self._file.flush()


class FileJournal(Journal):
    """Its maker holds the output's lock."""

    def __init__(self, name: Path, target: Path, resumes: bool, overwrites: bool) -> None:
        self._name, self._target = name, target
        self._partial, self._record_path = (Path(f"{target}.pentode-{end}") for end in ("partial", "resume"))
        self._resumes, self._overwrites = resumes, overwrites
        self._is_published = False
        self._partial.touch()
        super().__init__(self._partial.open("r+b", buffering=0))

    def check(self) -> None:
        """What can be refused before the input is read and the model is loaded."""
        self.earlier = self._read_record() if self._resumes and self._record_path.exists() else None
        if self._record_path.exists() and not (self._resumes or self._overwrites):
            raise ArgumentError(f"{self._name} has an unfinished job: give --resume to go on, or {_ANEW}")
        if self.earlier and self.earlier.is_complete and self._target.exists():
            with self._target.open("rb") as output:  # stopped between the last rename and the record's removal?
                self._is_published = _starts_with(output, self.earlier) and not output.read(1)
        may_replace = self._overwrites or (self.earlier and self.earlier.may_replace)
        if self._target.exists() and not (may_replace or self._is_published):
            if self.earlier:
                raise self._appeared()
            why = ", and has no unfinished job to resume" * self._resumes
            raise ArgumentError(f"{self._name} exists{why}: give --overwrite to replace it")

    def begin(self, identity: dict[str, Any], writer: Writer) -> None:
        self._writer, identity = writer, json.loads(json.dumps(identity))
        if self.earlier is None:
            self._record_path.unlink(missing_ok=True)
            self.record = Record(identity, may_replace=self._overwrites)
        else:
            self.record = self._resumed(self.earlier, identity, writer.layout.table)
            if self._is_published:
                return
            if not _starts_with(self._file, self.record):
                raise ArgumentError(f"cannot resume {self._name}: {self._partial.name} is damaged or lost, so {_ANEW}")
        if self._target.exists():
            shutil.copymode(self._target, self._partial)
            self._partial.chmod(self._partial.stat().st_mode | 0o600)  # or it could not be resumed
        self._file.truncate(self.record.size)
        self._file.seek(self.record.size)
        if self.earlier is None:
            self._write(writer.start())

    def publish(self) -> None:
        if not self._is_published:
            if self._target.exists() and not self.record.may_replace:
                raise self._appeared()
            self.record = replace(self.record, is_complete=True)
            self._save()
            self._file.close()  # Windows renames no open file
            if self._writer.is_final:
                self._partial.replace(self._target)
            else:
                with self._blaming_disk(), self._partial.open("rb") as written, whole_file(self._target) as output:
                    self._writer.convert(written, output)
        self._record_path.unlink()

    def close(self) -> None:
        self._file.close()
        if not self._record_path.exists():
            self._partial.unlink(missing_ok=True)

    def _read_record(self) -> Record:
        if not (record := Record.from_json(self._record_path.read_bytes())):
            raise ArgumentError(f"cannot resume {self._name}: {self._record_path.name} is damaged, so {_ANEW}")
        if record.version > VERSION:
            cause = f"its resume record has version {record.version}, and this release reads {VERSION}"
            raise ArgumentError(f"cannot resume {self._name}: {cause}. Upgrade Pentode, or {_ANEW}")
        return record

    def _resumed(self, earlier: Record, identity: dict[str, Any], table: Table) -> Record:
        record = earlier if earlier.version == VERSION else upgraded(earlier, table, identity["the tokenizer"])
        if changed := [name for name in record.identity | identity if record.identity.get(name) != identity.get(name)]:
            cause = f"{' and '.join(changed)} changed since its job began"
            raise ArgumentError(f"cannot resume {self._name}: {cause}. Restore that, or {_ANEW}")
        if earlier.version < VERSION and not self._is_published and (reason := obstacle(record, table)):
            raise ArgumentError(f"cannot resume {self._name}: {reason}, so {_ANEW}")
        return replace(record, may_replace=record.may_replace or self._overwrites)

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        with self._blaming_disk():
            while left:
                left = left[self._file.write(left) :]
        self.record = replace(self.record, size=self.record.size + len(data), crc32=zlib.crc32(data, self.record.crc32))

    def _save(self) -> None:
        with self._blaming_disk():
            os.fsync(self._file.fileno())
            with whole_file(self._record_path) as file:
                file.write(self.record.to_json())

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
    require_writable(path)
    target = Path(os.path.realpath(path))  # a link stays a link
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(Path(f"{target}.pentode-lock"), waits=False))
        except TimeoutError:
            raise ArgumentError(f"another job is writing {path}: wait, or choose another --output") from None
        except OSError as error:
            raise ArgumentError(f"cannot lock {path} ({error.strerror}): write to another disk") from None
        journal = stack.enter_context(closing(FileJournal(path, target, resumes, overwrites)))
        journal.check()
        yield journal
