"""The limits on one request, each checked before the work that it bounds."""

import re
from collections.abc import Sequence

from pentode.runtime.engine.request import Generate, Ids
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.generation import Prompt
from pentode.runtime.inputs import Row, require_unicode
from pentode.runtime.options import Options, flag_of
from pentode.runtime.splitting import split
from pentode.server.errors import HttpError
from pentode.server.settings import Limits

_CHARACTERS = 32  # for each token that a request may have. More are refused without the wait for their tokens.


def check_rows(limits: Limits, rows: Sequence[Row], answers: int = 1, unit: str | None = None) -> int:
    """Returns how many inputs there are, once the texts are split into that unit."""
    _require(limits, "max_inputs", len(rows) * answers, "inputs and answers")
    if not rows:
        raise HttpError(400, "the request has no inputs")
    count = sum(len(split(row.value, unit).parts) if unit and isinstance(row.value, str) else 1 for row in rows)
    _require(limits, "max_inputs", count * answers, "parts and answers")
    return count


def check_template(
    limits: Limits, tokenizer: Tokenizer, template: str, rows: Sequence[Row], count: int, query: str = ""
) -> None:
    """A template repeats itself and the query for each input, and may repeat the input."""
    texts = sum(_bytes(row.value) for row in rows if isinstance(row.value, str))
    fields, queries = template.count("{"), template.count("{query}")
    size = (fields - queries) * texts + count * (_bytes(template) + queries * _bytes(query))
    if size > max(_CHARACTERS * limits.max_request_tokens, limits.max_body_bytes):
        raise HttpError(400, f"with the template, the inputs have {size:,} bytes: send fewer, or shorter ones")
    repeated = count * queries * len(tokenizer.unframed(tokenizer.encode(require_unicode(query, "the query"))))
    words = require_unicode(re.sub(r"\{\w*\}", " ", template), "the template")
    repeated += count * len(tokenizer.unframed(tokenizer.encode(words)))
    _require(limits, "max_request_tokens", repeated, "tokens in the copies of its template,")


def check_own_ids(tokenizer: Tokenizer, rows: Sequence[Row], sources: Sequence[Ids]) -> None:
    """Some clients turn text into the ids of OpenAI's tokenizer, which would give a vector of other words."""
    ending = tokenizer.encode("")[-1:]
    for row, ids in zip(rows, sources, strict=True):
        if ending and not isinstance(row.value, str) and not tokenizer.framing(ids)[1]:
            raise HttpError(
                400,
                f"{row.name} does not end with id {ending[0]}, so it is not from this model's tokenizer: "
                "send text (in LangChain, set check_embedding_ctx_length=False)",
            )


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


def check_copies(limits: Limits, options: Options, prompts: Sequence[Prompt], echoed: int) -> int:
    """Returns the tokens that the text is worth which answers copy from the request, such as a long run of spaces."""
    choice = max(map(len, options.choices or ()), default=0)
    characters = options.num_return_sequences * sum(
        echoed + len(items) * (len(prefix.text) + choice) + sum(map(len, how.breaks if how else ()))
        for items, prefix, how in prompts
    )
    if characters > _CHARACTERS * limits.max_work:
        raise HttpError(400, f"the answers would copy {characters:,} characters from the request: ask for fewer")
    return characters // _CHARACTERS


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _require(limits: Limits, name: str, count: int, what: str) -> None:
    if count > (most := getattr(limits, name)):
        raise HttpError(400, f"the request has {count:,} {what} and the limit is {most:,} ({flag_of(name)})")
