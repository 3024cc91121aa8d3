"""The task of `pentode encode`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pentode.jobs.tasks.task import Kind, Request, Task, Values
from pentode.runtime.embedding import Embedder, require_options
from pentode.runtime.engine.request import Source
from pentode.runtime.files.assets import Assets
from pentode.runtime.frontend import Frontend
from pentode.runtime.inputs import Row, Truncated


@dataclass(frozen=True)
class Encode(Task):
    pooling: str | None = None
    normalize: bool | None = None
    modules: str | None = None
    """Once it is resolved, a digest of any sentence-transformers modules."""

    name, usual_column = "encode", "embedding"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_options(self.pooling, self.normalize)

    def columns(self, name: str) -> dict[str, Kind]:
        return {name: "vector"}

    def settings(self) -> dict[str, Any]:
        own = {"--pooling": self.pooling, "--normalize": self.normalize, "the use of modules.json": self.modules}
        return super().settings() | own

    def resolved(self, assets: Assets) -> Self:
        if modules := assets.sentence_modules:
            return replace(self, modules=modules.digest)
        return replace(self, pooling=self.pooling or "mean", normalize=bool(self.normalize))

    def check(self, model: Frontend) -> None:
        super().check(model)
        self._embedder(model)

    def width(self, model: Frontend) -> int:
        return self._embedder(model).width

    def input_limit(self, model: Frontend) -> str:
        return super().input_limit(model) if self.max_input_tokens else self._embedder(model).describe_limit()

    def _prepare(self, model: Frontend, inputs: list[Row], requests: Sequence[Request]) -> Sequence[Any]:
        """sentence-transformers would be given the whole prompt, and cut that."""
        rows = (row._replace(value=request.texts[0].whole) for row, request in zip(inputs, requests, strict=True))
        return model.reader.sources([*map(self._embedder(model).row, rows)])

    def _run(self, model: Frontend, rows: list[Source]) -> Iterator[Any]:
        vectors, errors = model.embed([row.ids for row in rows], self._embedder(model), keeps_going=True)
        for index, (row, vector) in enumerate(zip(rows, vectors.cpu().numpy(), strict=True)):
            yield errors.get(index, Values([vector], isinstance(row.ids, Truncated)))

    def _embedder(self, model: Frontend) -> Embedder:
        return model.embedder.with_options(self.pooling, self.normalize)
