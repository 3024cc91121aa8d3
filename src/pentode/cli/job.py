"""The flags that make a command a batch job, and the step from them to the job."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pentode.cli.options import load_arguments
from pentode.core.errors import ArgumentError
from pentode.jobs.columns import Template, input_template, require_used
from pentode.jobs.formats import InputFormat, OutputFormat

if TYPE_CHECKING:
    from pentode.jobs.tasks import Task

flag = partial(Option, rich_help_panel="Batch jobs")

Input = Annotated[Path | None, flag(metavar="FILE", help="Lines, JSON, CSV, TSV or Parquet; - is standard input.")]
Output = Annotated[Path | None, flag(metavar="FILE", help="The input's rows with their answers; - is standard output.")]
Column = Annotated[str | None, flag(help="The column that holds the text, if not 'text'.")]
Prompt = Annotated[str | None, flag(help="A prompt, in which {} is the text and {NAME} is any column.")]
OutputColumn = Annotated[str | None, flag(help="A name for the answers' column.")]
ReadAs = Annotated[InputFormat | None, flag(case_sensitive=False, help="If the name does not say.")]
WriteAs = Annotated[OutputFormat | None, flag(case_sensitive=False, help="If the name does not say.")]
Encoding = Annotated[str | None, flag(help="The input's, if it is not UTF-8 and has no byte order mark.")]
Header = Annotated[str | None, flag(metavar="A,B,...", help="The columns of a CSV or TSV that has no header.")]
Resume = Annotated[bool, flag("--resume", help="Go on with the unfinished job of --output, if it has one.")]
Overwrite = Annotated[bool, flag("--overwrite", help="Replace --output, and without --resume its unfinished job.")]

_OF_FILES = "input", "column", "input_format", "encoding", "header"
JOB_FLAGS = *_OF_FILES, "output", "template", "output_column", "output_format", "resume", "overwrite"


def first_given(given: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((f"--{name.replace('_', '-')}" for name in names if given[name] not in (None, False)), None)


def run_job(given: Mapping[str, Any], task: "Task", targets: Sequence[Template] = ()) -> None:
    """`given` has the command's arguments, by name."""
    from pentode.jobs.job import Destination, Job  # these load here, and not for --help
    from pentode.jobs.loading import Loading
    from pentode.jobs.source import Source

    if given["texts"] and (misplaced := first_given(given, _OF_FILES)):
        raise ArgumentError(
            f"{misplaced} is for a file of texts, and there are texts as arguments: give one or the other"
        )
    if not (given["texts"] or given["input"]) and (sys.stdin is None or sys.stdin.isatty()):
        raise ArgumentError("there is no input: give texts as arguments, or a file as --input, or pipe them in")
    reads, writes = (None if x in (None, Path("-")) else x.expanduser() for x in (given["input"], given["output"]))
    templates = [input_template(given["column"], given["template"]), *targets]
    require_used(given["column"], templates)
    Job(
        Loading(given["model"], **load_arguments(given)),
        task,
        templates,
        Source(reads, given["texts"] or (), given["input_format"], given["encoding"], given["header"]),
        Destination(writes, given["output_format"], given["output_column"], given["resume"], given["overwrite"]),
    ).run()
