"""A whole job: its checks, cheapest first, and then its run."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pentode.core.errors import ArgumentError
from pentode.jobs.columns import Template
from pentode.jobs.coordinator import Coordinator
from pentode.jobs.formats import OutputFormat, output_format, require_pyarrow
from pentode.jobs.journal import Journal, open_journal
from pentode.jobs.loading import Loading
from pentode.jobs.progress import showing_progress
from pentode.jobs.readers.table import Table
from pentode.jobs.readers.text import codec_name
from pentode.jobs.record import Record
from pentode.jobs.source import Source, digest
from pentode.jobs.tasks.encode import Encode
from pentode.jobs.tasks.task import Task
from pentode.jobs.team import RemoteCoordinator, Team
from pentode.jobs.upgrade import with_recorded_options
from pentode.jobs.worker import work
from pentode.jobs.writers.npy import NpyWriter
from pentode.jobs.writers.text import DelimitedWriter, JsonLinesWriter, LinesWriter
from pentode.jobs.writers.writer import Layout, Writer
from pentode.runtime.frontend import Frontend
from pentode.runtime.opening import Opened

log = logging.getLogger("pentode")


@dataclass(frozen=True)
class Destination:
    path: Path | None
    """None for standard output."""
    named_format: OutputFormat | None = None
    column: str | None = None
    resumes: bool = False
    overwrites: bool = False


@dataclass(frozen=True)
class Job:
    loading: Loading
    task: Task
    templates: Sequence[Template]
    """The input's, and then each target's or the prefix's."""
    source: Source
    destination: Destination

    def run(self) -> None:
        team = Team()
        self._check(team)
        job = replace(self, loading=replace(self.loading, device=team.device(self.loading.device)))
        with team.joined():
            if team.verdict:
                raise ArgumentError(team.verdict)
            if team.verdict is not None:
                return
            if team.rank:
                job._follow()
            else:
                job._lead(team)

    @property
    def _format(self) -> OutputFormat:
        named, path = self.destination.named_format, self.destination.path
        return named or output_format(path, self.source.format, holds_vectors=isinstance(self.task, Encode))

    @property
    def _column(self) -> str:
        return self.destination.column or self.task.usual_column

    def _check(self, team: Team) -> None:
        reads, writes = self.source.path, self.destination.path
        if team.is_launched and not (writes and (self.source.texts or (reads and not reads.is_fifo()))):
            raise ArgumentError(
                "under torchrun, a restart could not take up a stream: give files as --input and --output"
            )
        if self.destination.resumes and not writes:
            raise ArgumentError("standard output cannot be resumed: give a file as --output")
        if reads and writes and reads.exists() and writes.exists() and os.path.samefile(reads, writes):
            raise ArgumentError(f"{writes} is the input itself: choose another --output")
        if self._format == "npy" and not isinstance(self.task, Encode):
            raise ArgumentError(f"npy holds vectors, and {self.task.name} makes none: choose another kind of --output")
        if self._format == "parquet":
            require_pyarrow()

    def _lead(self, team: Team) -> None:
        to = self.destination
        wanted = [field for template in self.templates for field in template.fields]
        resumes = to.resumes or team.is_restarted
        with open_journal(to.path, resumes, to.overwrites) as journal, self.source.opened(wanted) as table:
            opened = self.loading.open()
            job = replace(self, task=self.task.resolved(with_recorded_options(opened.assets, journal.earlier)))
            answers, error_column = job.task.columns(self._column), f"{self._column}_error"
            if self._format not in ("lines", "npy") and (taken := table.columns.keys() & [*answers, error_column]):
                raise ArgumentError(f"{table.name} already has a column {min(taken)!r}: give another --output-column")
            shared = self._shared_identity(opened) if to.path else {}
            model = self._load(opened)
            del opened  # and with it the checkpoint's mapped files
            job.task.check(model)
            writer = self._writer(Layout(table, answers, error_column, job.task.width(model)))
            journal.begin(shared | job._own_identity(table) if to.path else {}, writer)
            team.mark("begun")
            team.greet(shared, task := job.task.seeded(journal.record.seed))
            replace(job, task=task)._fill(team, model, writer, journal)
            journal.publish()
        self._conclude(team, table, journal.record, error_column, job.task.input_limit(model), job.task.answer_limit())

    def _conclude(
        self, team: Team, table: Table, record: Record, error_column: str, input_limit: str, answer_limit: str
    ) -> None:
        bad_rows, counted = record.bad_rows, table.count - record.uncounted_rows
        where = "" if self._format in ("lines", "npy") else f": see the column {error_column}"
        error = f"no row of {table.name} has an answer{where}" if 0 < bad_rows == table.count - table.blanks else ""
        team.mark("verdict", error)  # torchrun restarts a process that fails, and that one must end the same way
        if error:
            raise ArgumentError(error)
        if bad_rows:
            log.warning("%d of %d rows have no answer%s", bad_rows, table.count, where)
        among = f"the last {counted}" if record.uncounted_rows else counted
        if record.cut_rows:
            log.warning("%d of %s rows have a cut answer, which stopped at %s", record.cut_rows, among, answer_limit)
        if record.truncated_rows:
            log.warning("%d of %s rows have a text that was cut to %s", record.truncated_rows, among, input_limit)
        if record.escaped_rows:
            why = "a leading ' keeps a spreadsheet from running it"
            log.warning("%d of %s rows have an escaped cell: %s", record.escaped_rows, among, why)
        if not table.count:
            log.warning("%s has no rows", table.name)

    def _fill(self, team: Team, model: Frontend, writer: Writer, journal: Journal) -> None:
        count, path = writer.layout.table.count, self.destination.path
        if journal.record.rows:
            log.warning("Resuming after %d of %d rows", journal.record.rows, count)
        try:
            with showing_progress(journal.record.rows, count, prints_rows=path is None) as wrote:
                coordinator = Coordinator(self.templates, writer, journal, team.size, wrote)
                with team.serving(coordinator):
                    work(model, self.task, coordinator)
        except KeyboardInterrupt:
            if path and journal.record.rows:
                log.warning("Stopped after %d of %d rows: go on with --resume", journal.record.rows, count)
            raise

    def _follow(self) -> None:
        opened = self.loading.open()
        identity, model = self._shared_identity(opened), self._load(opened)
        del opened
        coordinator = RemoteCoordinator(identity)
        work(model, coordinator.task, coordinator)
        coordinator.leave()

    def _load(self, opened: Opened) -> Frontend:
        model = self.loading.load(opened)
        if model.device.type == "cuda":
            torch.cuda.set_device(model.device)  # or every process would also take memory on the first card
        return model

    def _shared_identity(self, opened: Opened) -> dict[str, Any]:
        """What every process must agree on. The options are the first process's."""
        return {"the command": self.task.name, **self.loading.identity(opened)}

    def _own_identity(self, table: Table) -> dict[str, Any]:
        source, *targets = ([template.literals, template.fields] for template in self.templates)
        return self.task.settings() | {
            "the input": digest(table.path),
            "--input-format": self.source.format,
            "--encoding": table.encoding and codec_name(table.encoding),
            "--header": self.source.header,
            "--column or --template": source,
            "the target": targets,
            "--output-format": self._format,
            "the output's columns": list(self.task.columns(self._column)),
        }

    def _writer(self, layout: Layout) -> Writer:
        match self._format:
            case "lines":
                return LinesWriter(layout)
            case "jsonl":
                return JsonLinesWriter(layout)
            case "npy":
                return NpyWriter(layout)
            case "parquet":
                from pentode.jobs.writers.parquet import ParquetWriter

                return ParquetWriter(layout)
        return DelimitedWriter(layout, "\t" if self._format == "tsv" else ",")
