"""pentode score"""

from typing import Annotated, Any

from typer import Option

import pentode
from pentode.cli import job
from pentode.cli.flags import with_flags
from pentode.cli.options import LANGUAGE_FLAGS, MODEL_FLAGS, MaxInputTokens, ModelName, Texts, languages, load_arguments
from pentode.core.errors import ArgumentError
from pentode.jobs.columns import target_templates


@with_flags(MODEL_FLAGS, LANGUAGE_FLAGS, job.FLAGS)
def score(
    model: ModelName,
    texts: Texts = None,
    targets: Annotated[
        list[str] | None,
        Option(
            "--target",
            help="The answer to score: one for all texts or one each. A lone text, or a file's row, gets all.",
        ),
    ] = None,
    max_input_tokens: MaxInputTokens = None,
    target_column: Annotated[list[str] | None, job.flag(help="A column that holds each row's target.")] = None,
    target_template: Annotated[list[str] | None, job.flag(help="Each row's target, written as --template is.")] = None,
    **flags: Any,
) -> None:
    """Print the log-probability of each text's target, with its end token, one to a line."""
    given, targets = flags | locals(), targets or []
    if not texts or job.first_given(given, [*job.FLAGS, "target_column", "target_template"]):
        from pentode.jobs.tasks.scoring import Score  # PyTorch loads here, and not for --help

        if texts and len(targets) > 1:
            raise ArgumentError(
                "with the flags of a job, texts share one --target: for pairs, use --input and --target-column"
            )
        templates = target_templates(flags["column"], targets, target_column or (), target_template or ())
        job.run_job(
            given,
            Score(len(templates), max_input_tokens=max_input_tokens, **languages(flags)),
            [job.prompt(flags), *templates],
        )
        return
    if len(targets) not in (1, len(texts)) and not (targets and len(texts) == 1):
        raise ArgumentError(f"give one --target, or one for each of the {len(texts)} texts, not {len(targets)}")
    loaded = pentode.load(model, **load_arguments(given))
    for by_token in loaded.score(texts, targets, max_input_tokens=max_input_tokens, **languages(flags)):
        print(f"{float(by_token.sum()):.6g}")
