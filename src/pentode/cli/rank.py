"""pentode rank"""

from typing import Annotated, Any

from typer import Argument, Option

import pentode
from pentode.cli import job
from pentode.cli.flags import with_flags
from pentode.cli.options import LANGUAGE_FLAGS, MODEL_FLAGS, MaxInputTokens, ModelName, languages, load_arguments
from pentode.cli.tables import print_lines
from pentode.core.errors import ArgumentError
from pentode.jobs.columns import rank_template
from pentode.runtime.options import RANK_LABELS, RANK_TEMPLATE


@with_flags(MODEL_FLAGS, LANGUAGE_FLAGS, job.FLAGS)
def rank(
    model: ModelName,
    documents: Annotated[
        list[str] | None, Argument(help="With none, they come from --input or standard input.")
    ] = None,
    query: Annotated[str | None, Option(help="What the documents should be relevant to.")] = None,
    template: Annotated[str, Option(help="The prompt. In a job, {NAME} is any other column.")] = RANK_TEMPLATE,
    labels: Annotated[
        list[str] | None, Option("--label", help="Relevant, then not relevant.", show_default=", ".join(RANK_LABELS))
    ] = None,
    top_k: Annotated[int | None, Option(help="Print only so many.")] = None,
    max_input_tokens: MaxInputTokens = None,
    query_column: Annotated[str | None, job.flag(help="The column of each row's query, if not 'query'.")] = None,
    **flags: Any,
) -> None:
    """Print documents with their scores, the most relevant first, or score each row of a file, as monoT5 does."""
    given = flags | {"model": model, "texts": documents, "template": None, "query_column": query_column}
    if not documents or job.first_given(given, [*job.FLAGS, "query_column"]):
        from pentode.jobs.tasks.scoring import Rank  # PyTorch loads here, and not for --help

        if top_k is not None:
            raise ArgumentError("a job writes every row in its order, so it takes no --top-k: sort its output by score")
        prompt = rank_template(flags["column"], template, query, query_column)
        job.run_job(given, Rank(labels or None, max_input_tokens=max_input_tokens, **languages(flags)), [prompt])
        return
    if query is None:
        raise ArgumentError("rank needs a --query")
    ranking = pentode.load(model, **load_arguments(given)).rank(
        query,
        documents,
        template=template,
        labels=labels or RANK_LABELS,
        top_k=top_k,
        max_input_tokens=max_input_tokens,
        **languages(flags),
    )
    print_lines(f"{score:.6g}\t{' '.join(documents[index].split())}" for index, score in ranking)
