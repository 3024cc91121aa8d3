"""pentode generate"""

import inspect
import io
import logging
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import pentode
from pentode.cli import job
from pentode.cli.options import (
    Adapter,
    Device,
    Dtype,
    GenerationConfig,
    ModelName,
    Quant,
    Revision,
    Texts,
    TokenizerName,
    load_arguments,
)
from pentode.runtime.engine.options import DECLARATIONS, Options, checked_options

log = logging.getLogger("pentode")


def _with_generation_options(command: Callable[..., None]) -> Callable[..., None]:
    """A flag for each, in place of the command's `**options`. None stands for one that is not given."""
    *own, _ = inspect.signature(command).parameters.values()
    for name, (kind, help, *_) in DECLARATIONS.items():
        default = getattr(Options, name)
        flag = Option(help=help, show_default=default is not None and f"the model's, or {default}")
        annotation: Any = Annotated[kind | None, flag]
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    vars(command)["__signature__"] = inspect.Signature(own)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return command


@_with_generation_options
def generate(
    model: ModelName,
    texts: Texts = None,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: TokenizerName = None,
    revision: Revision = None,
    adapter: Adapter = None,
    generation_config: GenerationConfig = None,
    skip_special_tokens: Annotated[bool, Option(help="Leave tokens such as <extra_id_0> out of the text.")] = True,
    input: job.Input = None,
    output: job.Output = None,
    column: job.Column = None,
    template: job.Prompt = None,
    output_column: job.OutputColumn = None,
    input_format: job.ReadAs = None,
    output_format: job.WriteAs = None,
    encoding: job.Encoding = None,
    header: job.Header = None,
    resume: job.Resume = False,
    overwrite: job.Overwrite = False,
    details: Annotated[bool, job.flag("--details", help="Also write each answer's score and finish reason.")] = False,
    **options: Any,
) -> None:
    """Print a model's answer to each text, one to a line, or answer each row of a file."""
    given = dict(locals())
    arguments = checked_options({name: x for name, x in options.items() if x is not None})  # before any download
    if not texts or job.first_given(given, [*job.JOB_FLAGS, "details"]):
        from pentode.jobs.tasks import Generate  # PyTorch loads here, and not for --help

        job.run_job(given, Generate(arguments, details, skip_special_tokens))
        return
    loaded = pentode.load(model, **load_arguments(given))
    answers = loaded.generate(texts, skip_special_tokens=skip_special_tokens, **arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not cost the answer
    for answer in answers:
        print(answer.text)
    if cut := [answer for answer in answers if answer.finish_reason == "length"]:
        log.warning("%d of %d answers stopped at --max-new-tokens %d", len(cut), len(answers), len(cut[0].ids))
