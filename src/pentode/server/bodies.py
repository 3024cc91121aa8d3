"""What the routes' request bodies share."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from pentode.runtime.option_kinds import Json
from pentode.runtime.options import DECLARATIONS
from pentode.server.errors import HttpError

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or a long list of mistakes would take long to describe
Inputs = str | Many[str] | Many[int] | Many[Many[int]]

ANY = object()
_TYPE_NAMES = "str", "int", "float", "bool", "constrained-int"  # by which pydantic names the members of a union


class Body(BaseModel):
    """A null field is an absent one. One that is not declared is refused, unless it has a value that asks nothing."""

    model_config = ConfigDict(strict=True, frozen=True)  # so that a default need not be copied
    neutral: ClassVar[Mapping[str, Any]] = {}  # for each such field a tuple of those values, or ANY

    @model_validator(mode="before")
    @classmethod
    def _without_the_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if name in cls.__pydantic_fields__ or value is None:
                continue
            if (values := cls.neutral.get(name, ())) is not ANY and value not in values:
                cure = "leave it out" + "".join(f", or give {json.dumps(x)}" for x in values[:1])
                raise HttpError(
                    400, f"this server cannot honour {name[:100]}: {cure}", name[:100], "unsupported_parameter"
                )
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def parsed(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(data))
        except ValidationError as error:
            raise _complaint(error) from None
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"the body is not valid JSON: {error}") from None


def _complaint(error: ValidationError) -> HttpError:
    """Of a field with several types, the complaint that reaches furthest into its value is the one that helps."""
    first, *_ = complaints = error.errors(include_input=False)
    chosen = max((x for x in complaints if x["loc"][:1] == first["loc"][:1]), key=lambda x: len(x["loc"]))
    names = [str(x)[:100] for x in chosen["loc"] if x not in _TYPE_NAMES and "[" not in str(x)]
    return HttpError(400, f"{'.'.join(names) or 'the body'}: {chosen['msg']}", names[0] if names else None)


class LanguageBody(Body):
    source_lang: str | None = Field(default=None, description=DECLARATIONS["source_lang"].help)
    target_lang: str | None = Field(default=None, description=DECLARATIONS["target_lang"].help)


_TYPES: dict[str, Any] = {
    "early_stopping": bool | Literal["never"],
    "prefix": str | Many[Any],
    "stop": str | Many[str],
    "choices": Many[str],
}

if TYPE_CHECKING:
    _Declared = Body
else:
    _Declared = create_model(
        "Declared",
        __base__=Body,
        **{
            name: (
                _TYPES.get(name, Any if kind.flag is Json else kind.flag | None) | None,
                Field(default=None, description=help),
            )
            for name, (kind, help) in DECLARATIONS.items()
            if kind.flag
        },
    )


class GenerationBody(_Declared):
    """Every option of `Model.generate` that JSON can hold."""

    template: str | None = Field(default=None, description="A prompt with {} where each input goes.")
    skip_special_tokens: bool | None = Field(
        default=None, description="Leave special tokens, such as </s>, out of the text."
    )
    ignore_eos: bool | None = Field(default=None, description="Forbid the end token until the length limit.")

    # The protocol's own fields for some of those, each with the option that it stands for.
    synonyms: ClassVar[Mapping[str, str]] = {}

    def options(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Those that were given, and the field that gave each. A temperature says whether to sample."""
        options, fields = dict[str, Any](), {option: field for field, option in reversed([*self.synonyms.items()])}
        for field in sorted(self.model_fields_set):
            if (option := self.synonyms.get(field, field)) in GenerationBody.__pydantic_fields__:
                if options.setdefault(option, value := getattr(self, field)) is not value and options[option] != value:
                    raise HttpError(400, f"{field} and {fields[option]} mean the same, and disagree", field)
                fields[option] = field
        if "temperature" in options:
            options.setdefault("do_sample", options["temperature"] > 0)
        return options, fields
