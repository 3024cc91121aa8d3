"""The flags that make a command a batch job, and the step from them to the job."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pentode.cli.options import load_arguments
from pentode.core.errors import ArgumentError
from pentode.jobs.columns import Template, input_template, require_used
from pentode.jobs.formats import InputFormat, OutputFormat
from pentode.runtime.options import flag_of

if TYPE_CHECKING:
    from pentode.jobs.tasks.task import Task


def flag(*names: str, help: str, **settings: Any) -> Any:
    return Option(*names, help=f"For a job. {help}", **settings)


FLAGS = {
    "input": Annotated[
        Path | None, flag(metavar="FILE", help="Lines, JSON, CSV, TSV or Parquet; - is standard input.")
    ],
    "output": Annotated[Path | None, flag(metavar="FILE", help="The rows with their answers; - is standard output.")],
    "column": Annotated[str | None, flag(help="The column that holds the text, if not 'text'.")],
    "template": Annotated[str | None, flag(help="A prompt, in which {} is the text and {NAME} is any column.")],
    "output_column": Annotated[str | None, flag(help="A name for the answers' column.")],
    "input_format": Annotated[InputFormat | None, flag(case_sensitive=False, help="If the name does not say.")],
    "output_format": Annotated[OutputFormat | None, flag(case_sensitive=False, help="If the name does not say.")],
    "encoding": Annotated[str | None, flag(help="The input's, if it is not UTF-8 and has no byte order mark.")],
    "header": Annotated[str | None, flag(metavar="A,B,...", help="The columns of a CSV or TSV that has no header.")],
    "resume": Annotated[bool, flag("--resume", help="Go on with the unfinished job of --output, if it has one.")],
    "overwrite": Annotated[
        bool, flag("--overwrite", help="Replace --output, and without --resume its unfinished job.")
    ],
}
_OF_FILES = "input", "column", "input_format", "encoding", "header"


def first_given(given: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((flag_of(name) for name in names if given[name] not in (None, False)), None)


def prompt(given: Mapping[str, Any]) -> Template:
    return input_template(given["column"], given["template"])


def run_job(given: Mapping[str, Any], task: "Task", templates: Sequence[Template]) -> None:
    """`given` has the command's arguments, by name. The first template is the input's."""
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
    require_used(given["column"], templates)
    Job(
        Loading(given["model"], **load_arguments(given)),
        task,
        templates,
        Source(reads, given["texts"] or (), given["input_format"], given["encoding"], given["header"]),
        Destination(writes, given["output_format"], given["output_column"], given["resume"], given["overwrite"]),
    ).run()
