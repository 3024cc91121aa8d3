"""pentode classify"""

from typing import Annotated, Any

from typer import Option

from pentode.cli import job
from pentode.cli.flags import with_flags
from pentode.cli.options import LANGUAGE_FLAGS, MODEL_FLAGS, MaxInputTokens, ModelName, Texts, languages


@with_flags(MODEL_FLAGS, LANGUAGE_FLAGS, job.FLAGS)
def classify(
    model: ModelName,
    texts: Texts = None,
    labels: Annotated[
        list[str] | None, Option("--label", help="A possible answer. Repeat it. A classification head has its own.")
    ] = None,
    hypothesis_template: Annotated[
        str | None, Option(help="For an NLI head with labels.", show_default="This example is {}.")
    ] = None,
    max_input_tokens: MaxInputTokens = None,
    details: Annotated[bool, Option("--details", help="Also write every label's probability.")] = False,
    **flags: Any,
) -> None:
    """Print the likeliest label of each text and its probability, one to a line, or add them to each row of a file."""
    from pentode.jobs.tasks.scoring import Classify  # PyTorch loads here, and not for --help

    task = Classify(labels or None, hypothesis_template, details, max_input_tokens=max_input_tokens, **languages(flags))
    job.run_job(flags | {"model": model, "texts": texts}, task, [job.prompt(flags)])
