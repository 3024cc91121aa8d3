"""pentode generate"""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import pentode
from pentode.cli import job
from pentode.cli.flags import with_flags
from pentode.cli.options import MODEL_FLAGS, GenerationConfig, ModelName, Texts, load_arguments, parsed_json
from pentode.cli.tables import print_lines
from pentode.core.errors import ArgumentError
from pentode.jobs.columns import prefix_template
from pentode.runtime.option_kinds import Json
from pentode.runtime.options import DECLARATIONS, Options, checked_options, flag_of

log = logging.getLogger("pentode")


def _option_flag(name: str) -> Any:
    (_, kind), help = DECLARATIONS[name]
    default = getattr(Options, name)
    shown = default not in (None, ()) and f"the model's, or {default}"
    flag = Option(help=help, show_default=shown, metavar="JSON" if kind is Json else None)
    read_as: Any = str if kind is Json else kind
    return Annotated[read_as | None, flag]


_OPTION_FLAGS = {name: _option_flag(name) for name, (kind, _) in DECLARATIONS.items() if kind.flag}


@with_flags(MODEL_FLAGS, _OPTION_FLAGS, job.FLAGS)
def generate(
    model: ModelName,
    texts: Texts = None,
    generation_config: GenerationConfig = None,
    skip_special_tokens: Annotated[bool, Option(help="Leave special tokens, such as </s>, out of the text.")] = True,
    choices_file: Annotated[Path | None, Option(metavar="FILE", help="Choices in UTF-8, one to a line.")] = None,
    prefix_column: Annotated[str | None, job.flag(help="A column that holds each row's prefix.")] = None,
    details: Annotated[bool, job.flag("--details", help="Also write each answer's score and finish reason.")] = False,
    logprobs: Annotated[bool, job.flag("--logprobs", help="Also write each token's log-probability.")] = False,
    **flags: Any,
) -> None:
    """Print a model's answer to each text, one to a line, or answer each row of a file."""
    given, arguments = flags | locals(), _arguments(flags, choices_file)  # they are checked before any download
    # A job would print a document's answer on one line.
    job_flags = [name for name in job.FLAGS if name != "template" or not flags["split"]]
    if not texts or job.first_given(given, [*job_flags, "prefix_column", "details", "logprobs"]):
        from pentode.jobs.tasks.generate import Generate  # PyTorch loads here, and not for --help

        task = Generate(arguments, details, logprobs, skip_special_tokens, prefix_column is not None)
        job.run_job(given, task, [job.prompt(flags), *prefix_template(prefix_column)])
        return
    loaded = pentode.load(model, **load_arguments(given))
    answers = loaded.generate(texts, skip_special_tokens=skip_special_tokens, template=flags["template"], **arguments)
    print_lines(answer.text or "" for answer in answers)
    if cut := [answer for answer in answers if answer.finish_reason == "length"]:
        is_plain = not arguments.keys() & {"prefix", "split"}
        limit = f"--max-new-tokens {len(cut[0].ids)}" if is_plain else "the length limit"
        log.warning("%d of %d answers stopped at %s", len(cut), len(answers), limit)


def _arguments(flags: dict[str, Any], choices_file: Path | None) -> dict[str, Any]:
    arguments = {name: flags[name] for name in _OPTION_FLAGS if flags[name] not in (None, [])}
    for name in (name for name in arguments if DECLARATIONS[name].kind.flag is Json):
        arguments[name] = parsed_json(arguments[name], f"{flag_of(name)} must be JSON, as --help shows")
    if choices_file is not None:
        try:
            lines = choices_file.expanduser().read_text("utf-8-sig").split("\n")
        except UnicodeError as error:
            raise ArgumentError(f"{choices_file} must be UTF-8: {error}") from None
        if any("\0" in line for line in lines):
            raise ArgumentError(f"{choices_file} must be UTF-8, and has zero bytes as UTF-16 does")
        arguments["choices"] = [*arguments.get("choices", ()), *filter(None, map(str.strip, lines))]
    return checked_options(arguments)
