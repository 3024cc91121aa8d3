"""The limits on one request, each checked before the work that it bounds."""

from collections.abc import Sequence

from pentode.runtime.engine.request import Generate, Ids
from pentode.runtime.inputs import Row
from pentode.runtime.splitting import split
from pentode.server.errors import HttpError
from pentode.server.settings import Limits, flag_of

_CHARACTERS = 32  # for each token that a request may have. More are refused without the wait for their tokens.


def check_rows(limits: Limits, rows: Sequence[Row], answers: int = 1, unit: str | None = None) -> int:
    """Returns how many inputs there are, once the texts are split into that unit."""
    _require(limits, "max_inputs", len(rows) * answers, "inputs and answers")
    if not rows:
        raise HttpError(400, "the request has no inputs")
    count = sum(len(split(row.value, unit).parts) if unit and isinstance(row.value, str) else 1 for row in rows)
    _require(limits, "max_inputs", count * answers, "parts and answers")
    return count


def check_template(limits: Limits, template: str, rows: Sequence[Row], count: int, query: str = "") -> None:
    """A template repeats itself and the query for each input, and may repeat the input."""
    texts, fields = sum(len(row.value) for row in rows if isinstance(row.value, str)), template.count("{")
    queries = template.count("{query}")
    size = (fields - queries) * texts + count * (len(template) + queries * len(query))
    if size > max(_CHARACTERS * limits.max_request_tokens, limits.max_body_bytes):
        raise HttpError(400, f"with the template, the inputs have {size:,} characters: send fewer, or shorter ones")


def check_sources(limits: Limits, sources: Sequence[Ids]) -> int:
    """Returns their tokens."""
    if (longest := max(map(len, sources), default=0)) > limits.max_prompt_tokens:
        raise HttpError(
            400,
            f"an input has {longest:,} tokens and the limit is {limits.max_prompt_tokens:,} (--max-prompt-tokens): "
            "split it, or cut it with max_input_tokens",
            code="context_length_exceeded",
        )
    _require(limits, "max_request_tokens", total := sum(map(len, sources)), "tokens of input")
    return total


def check_work(limits: Limits, items: Sequence[Generate]) -> None:
    work = sum(item.groups * item.beams * (len(item.prefix) + item.params.max_new_tokens) for item in items)
    _require(limits, "max_work", work, "tokens to generate, as inputs x n x beams x length,")


def _require(limits: Limits, name: str, count: int, what: str) -> None:
    if count > (most := getattr(limits, name)):
        raise HttpError(400, f"the request has {count:,} {what} and the limit is {most:,} ({flag_of(name)})")
