"""The tasks of Hugging Face's InferenceClient. It posts each to the very URL that it is given."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import ClassVar, Literal

from fastapi import FastAPI
from pydantic_core import to_json
from starlette.responses import Response

from pentode.runtime.generation import Generation
from pentode.runtime.options import LANGUAGE_SYNONYMS, MAX_TOKENS
from pentode.server import tasks
from pentode.server.answers import Answers, Piece
from pentode.server.bodies import ANY, Body, GenerationBody, LanguageBody, Many
from pentode.server.errors import HttpError, HuggingFaceError
from pentode.server.responses import EventStream, documented, json_response
from pentode.server.service import Service


class Task(Body):
    neutral: ClassVar = {"options": ANY}  # they are about the hub's cache and its loading of models


class GenerateParameters(GenerationBody):
    neutral: ClassVar = {
        **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
        **dict.fromkeys(("typical_p", "num_beam_groups"), (1,)),
        "use_cache": ANY,
    }


class PipelineParameters(GenerateParameters):
    """The options of generation may also come beside `generate_parameters`, as they do in a pipeline."""

    truncation: Literal["do_not_truncate", "longest_first", "only_first"] | bool = False
    generate_parameters: GenerateParameters = GenerateParameters()
    src_lang: str | None = None
    tgt_lang: str | None = None

    synonyms: ClassVar = LANGUAGE_SYNONYMS
    neutral: ClassVar = {**GenerateParameters.neutral, "clean_up_tokenization_spaces": (False,)}


class PipelineRequest(Task):
    inputs: str | Many[str]
    parameters: PipelineParameters = PipelineParameters()


class TextParameters(GenerationBody):
    truncate: int | None = None
    details: bool = False
    return_full_text: bool = False

    synonyms: ClassVar = {"truncate": "max_input_tokens"}
    neutral: ClassVar = {
        **dict.fromkeys(("best_of", "typical_p"), (1,)),
        **dict.fromkeys(("frequency_penalty", "top_n_tokens"), (0,)),
        **dict.fromkeys(("watermark", "decoder_input_details"), (False,)),
    }


class TextRequest(Task):
    inputs: str
    parameters: TextParameters = TextParameters()
    stream: bool = False


class FeatureRequest(Task, LanguageBody):
    inputs: str | Many[str]
    normalize: bool | None = None
    truncate: bool = False
    dimensions: int | None = None
    pooling: str | None = None
    max_input_tokens: int | None = None
    neutral: ClassVar = {**Task.neutral, "truncation_direction": ("right", "Right"), "encoding_format": ("float",)}


@dataclass
class TextToken:
    id: int
    text: str
    logprob: float
    special: bool


@dataclass
class Details:
    finish_reason: str
    generated_tokens: int
    input_length: int
    seed: int | None
    prefill: list[TextToken]
    tokens: list[TextToken]


@dataclass
class Text:
    generated_text: str | None
    details: Details | None


@dataclass
class TextEvent(Text):
    index: int
    token: TextToken


def add_routes(app: FastAPI, service: Service) -> None:
    async def pipeline(body: PipelineRequest, key: str) -> Response:
        outer, inner = body.parameters, body.parameters.generate_parameters
        options, fields = outer.model_copy(
            update={name: getattr(inner, name) for name in inner.model_fields_set}
        ).options()
        if outer.truncation not in (False, "do_not_truncate"):
            options.setdefault("max_input_tokens", service.max_input_tokens)
        answers = await tasks.generate(service, body.inputs, options, fields)
        return json_response([{key: piece.text} for piece in await answers.whole()])

    @app.post("/hf/translation", **documented(list[dict[Literal["translation_text"], str]], HuggingFaceError))
    async def translation(body: PipelineRequest) -> Response:
        """Answer each input. A multilingual model needs src_lang and tgt_lang, and a T5 the task in its input."""
        return await pipeline(body, "translation_text")

    @app.post("/hf/summarization", **documented(list[dict[Literal["summary_text"], str]], HuggingFaceError))
    async def summarization(body: PipelineRequest) -> Response:
        """Answer each input. A T5 needs the task in its input, or in a template."""
        return await pipeline(body, "summary_text")

    @app.post("/hf/text-generation", **documented(list[Text], HuggingFaceError, streams=True))
    async def text_generation(body: TextRequest) -> Response:
        """Answer one input."""
        options, fields = body.parameters.options()
        if body.stream and options.setdefault("num_return_sequences", 1) > 1:
            raise HttpError(400, "a stream has one answer: leave out num_return_sequences")
        rivals = 0 if body.stream or body.parameters.details else None
        echoed = len(body.inputs) * body.parameters.return_full_text
        answers = await tasks.generate(service, body.inputs, options, fields, rivals, echoed)
        if body.stream:
            return EventStream(_events(service, body, answers))
        return json_response([_text(service, body, answers, x.ended, _tokens(x)) for x in await answers.whole()])

    @app.post("/hf/feature-extraction", **documented(list[list[float]], HuggingFaceError))
    async def feature_extraction(body: FeatureRequest) -> Response:
        """Make one vector of each input."""

        def embed() -> bytes:
            most = body.max_input_tokens
            if most is None and body.truncate:
                most = min(service.max_input_tokens, service.frontend.embedder.max_tokens or MAX_TOKENS)
            vectors, _ = tasks.embed(service, body.inputs, body.dimensions, body.pooling, body.normalize, most, body)
            return to_json(vectors.tolist())

        return json_response(await service.compute(False, embed))


def _tokens(piece: Piece) -> list[TextToken]:
    return [TextToken(token.id, token.text, token.logprob, token.is_special) for token in piece.tokens]


def _text(
    service: Service, body: TextRequest, answers: Answers, ended: Generation | None, tokens: list[TextToken]
) -> Text:
    assert ended is not None
    ends = answers.options.eos_token_id or service.frontend.network.config.end_tokens
    reason = (
        "length"
        if ended.finish_reason == "length"
        else "eos_token"
        if {*ended.ids[-1:]} <= {*ends}
        else "stop_sequence"
    )
    details = Details(reason, len(ended.ids), answers.prompt_tokens, answers.options.seed, [], tokens)
    text = body.inputs * body.parameters.return_full_text + (ended.text or "")
    return Text(text, details if body.parameters.details else None)


async def _events(service: Service, body: TextRequest, answers: Answers) -> AsyncGenerator[list[TextEvent], None]:
    """One for each token. The last also has the whole text."""
    count = 0
    async for (piece,) in answers.pieces():
        tokens = _tokens(piece)
        if piece.ended and not tokens:  # a blank text that was split
            tokens = [TextToken(service.frontend.network.config.end_tokens[0], piece.text, 0.0, True)]
        events = [TextEvent(None, None, count := count + 1, token) for token in tokens]
        if piece.ended:
            vars(events[-1]).update(vars(_text(service, body, answers, piece.ended, [])))
        yield events
