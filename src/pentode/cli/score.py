"""pentode score"""

from typing import Annotated

from typer import Option

import pentode
from pentode.cli import job
from pentode.cli.options import Adapter, Device, Dtype, ModelName, Quant, Revision, Texts, TokenizerName, load_arguments
from pentode.core.errors import ArgumentError
from pentode.jobs.columns import target_templates


def score(
    model: ModelName,
    texts: Texts = None,
    targets: Annotated[
        list[str] | None,
        Option(
            "--target", help="The answer to score: one for all texts, or one for each. Every row of a file gets each."
        ),
    ] = None,
    quant: Quant = None,
    device: Device = None,
    dtype: Dtype = None,
    tokenizer: TokenizerName = None,
    revision: Revision = None,
    adapter: Adapter = None,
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
    target_column: Annotated[list[str] | None, job.flag(help="A column that holds each row's target.")] = None,
    target_template: Annotated[list[str] | None, job.flag(help="Each row's target, written as --template is.")] = None,
) -> None:
    """Print the log-probability of each text's target, with its end token, one to a line."""
    given, targets = dict(locals()), targets or []
    if not texts or job.first_given(given, [*job.JOB_FLAGS, "target_column", "target_template"]):
        from pentode.jobs.tasks import Score  # PyTorch loads here, and not for --help

        if texts and len(targets) > 1:
            raise ArgumentError(
                "with the flags of a job, texts share one --target: for pairs, use --input and --target-column"
            )
        templates = target_templates(column, targets, target_column or (), target_template or ())
        job.run_job(given, Score(len(templates)), templates)
        return
    if len(targets) not in (1, len(texts)):
        raise ArgumentError(f"give one --target, or one for each of the {len(texts)} texts, not {len(targets)}")
    loaded = pentode.load(model, **load_arguments(given))
    for by_token in loaded.score(texts, targets * (len(texts) // len(targets))):
        print(f"{float(by_token.sum()):.6g}")
