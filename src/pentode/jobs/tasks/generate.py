"""The task of `pentode generate`."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pentode.core.errors import ArgumentError, PentodeError
from pentode.jobs.tasks.task import Kind, Request, Task, Values, numbered
from pentode.runtime.files.assets import Assets
from pentode.runtime.frontend import Frontend
from pentode.runtime.generation import Generation, Generator, Prefix, Prompt
from pentode.runtime.generation_config import resolve_options
from pentode.runtime.inputs import Row
from pentode.runtime.options import INPUT_OPTIONS, Options, flag_of

_NAMES = [*Options.__dataclass_fields__]
_ALWAYS_RECORDED = _NAMES[: _NAMES.index("seed") + 1]  # as in every release
_KINDS: dict[str, Kind] = {
    "text": "text",
    "score": "number",
    "finish_reason": "text",
    "truncated": "flag",
    "logprobs": "numbers",
}


@dataclass(frozen=True)
class Generate(Task):
    arguments: Mapping[str, Any]
    """The options that the user gave, checked."""
    details: bool = False
    logprobs: bool = False
    skip_special_tokens: bool = True
    has_prefix_column: bool = False
    options: Options = field(default_factory=Options)
    """All of them, once it is resolved."""

    name, usual_column = "generate", "output"

    def __post_init__(self) -> None:
        if self.has_prefix_column and "prefix" in self.arguments:
            raise ArgumentError("give a prefix or a prefix column, not both")

    def columns(self, name: str) -> dict[str, Kind]:
        answers = numbered(name, self.options.num_return_sequences)
        return {answer + f"_{part}" * (part != "text"): _KINDS[part] for answer in answers for part in self._parts}

    def settings(self) -> dict[str, Any]:
        usual, own = vars(Options()), vars(self.options).copy()
        if not (self.has_prefix_column or self.options.prefix):  # the counts of new tokens then say it all
            own |= {"max_length": None, "min_length": None}
        own["choices"] = own["choices"] and hashlib.sha256(json.dumps(own["choices"]).encode()).hexdigest()
        flags = {flag_of(name): x for name, x in own.items() if name in _ALWAYS_RECORDED or x != usual[name]}
        return flags | ({} if self.skip_special_tokens else {"--no-skip-special-tokens": True})

    def resolved(self, assets: Assets) -> Self:
        options = resolve_options(assets.generation, self.arguments)
        return replace(self, options=options, **{name: getattr(options, name) for name in INPUT_OPTIONS})

    def seeded(self, seed: int) -> Self:
        return replace(self, options=replace(self.options, seed=seed)) if self.options.seed is None else self

    def check(self, model: Frontend) -> None:
        super().check(model)
        model.options(self.arguments)
        generator = self.seeded(0)._generator(model)
        generator.require_target([generator.prefix(self.options.prefix)])

    def answer_limit(self) -> str:
        name = "max_length" if self.has_prefix_column and self.options.max_length else "max_new_tokens"
        return f"{flag_of(name)} {getattr(self.options, name)}"

    @property
    def _parts(self) -> list[str]:
        details = ["score", "finish_reason", *["truncated"] * ("max_input_tokens" in self.arguments)]
        return ["text", *details * self.details, *["logprobs"] * self.logprobs]

    def _generator(self, model: Frontend) -> Generator:
        return Generator(model, self.options, self.skip_special_tokens)

    def _prepare(self, model: Frontend, inputs: list[Row], requests: Sequence[Request]) -> Iterator[Any]:
        generator, errors = self._generator(model), dict[int, PentodeError]()
        prefixes = [generator.prefix(self.options.prefix)] * len(inputs)
        for place, request in enumerate(requests if self.has_prefix_column else ()):
            try:
                prefixes[place] = generator.prefix(request.texts[1].whole)
            except PentodeError as error:
                prefixes[place], errors[place] = Prefix(), error
        for place, prompt in enumerate(generator.prompts(inputs, [request.number for request in requests], prefixes)):
            yield errors.get(place, (generator, prompt) if isinstance(prompt, Prompt) else prompt)

    def _run(self, model: Frontend, rows: list[tuple[Generator, Prompt]]) -> Iterator[Any]:
        results = rows[0][0].run([prompt for _, prompt in rows], keeps_going=True)
        return (x if isinstance(x, Exception) else (*row, x) for row, x in zip(rows, results, strict=True))

    def _finish(self, model: Frontend, rows: list[Any]) -> list[Values]:
        (generator, *_), prompts, results = zip(*rows, strict=True)
        parts = self._parts

        def values(answers: list[Generation]) -> Values:
            cells = [getattr(answer, part) for answer in answers for part in parts]
            return Values(cells, answers[0].truncated, any(answer.finish_reason == "length" for answer in answers))

        return [*map(values, generator.generations(prompts, results))]
