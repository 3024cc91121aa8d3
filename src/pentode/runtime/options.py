"""The options of generation, declared once for Python, the command line and jobs. It loads without PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from pentode.core.errors import ArgumentError, ArgumentTypeError, require_known
from pentode.runtime import option_kinds as kinds
from pentode.runtime.option_kinds import Biases, Kind, Tokens, integer, number, switch, tokens

MAX_TOKENS = 16384  # of one input, and of one output
MAX_BEAMS = 64
MAX_END_TOKENS = 32
MAX_CHOICES = 100_000
RANK_TEMPLATE, RANK_LABELS = "Query: {query} Document: {document} Relevant:", ("true", "false")  # monoT5's

INPUT_OPTIONS = "max_input_tokens", "source_lang", "target_lang"  # which every task takes
NEVER_KEPT = {"prefix", "choices", "prefix_allowed_tokens_fn"}  # in a cache: they may be large, or have no hash

# What other libraries call them.
LANGUAGE_SYNONYMS = {"src_lang": "source_lang", "tgt_lang": "target_lang"}
_SYNONYMS = {
    **dict.fromkeys(("decoder_input_ids", "target_prefix"), "prefix"),
    **dict.fromkeys(("max_decoding_length", "max_tokens"), "max_new_tokens"),
    **dict.fromkeys(("max_input_length", "truncation"), "max_input_tokens"),
    **dict.fromkeys(("num_hypotheses", "n"), "num_return_sequences"),
    **LANGUAGE_SYNONYMS,
    "beam_size": "num_beams",
    "sampling_topk": "top_k",
    "sampling_topp": "top_p",
    "stop_strings": "stop",
    "end_token": "eos_token_id",
    "suppress_sequences": "bad_words_ids",
    "logit_bias": "sequence_bias",
}
_NEEDLESS = {
    "use_cache",
    "pad_token_id",
    "token_type_ids",
    "return_dict_in_generate",
    "output_scores",
    "max_batch_size",
}


class Declaration(NamedTuple):
    kind: Kind
    help: str


def _option(default: object, kind: Kind, help: str) -> Any:
    return field(default=default, metadata={"declaration": Declaration(kind, help)})


_LENGTH, _POSITIVE_LENGTH, _PENALTY = integer(0, MAX_TOKENS), integer(1, MAX_TOKENS), number(1e-6, 1e6)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The bounds keep length ** penalty, and a logit over a temperature or a penalty, inside float32."""

    max_new_tokens: int = _option(256, _POSITIVE_LENGTH, "Stop after this many tokens.")
    min_new_tokens: int = _option(0, _LENGTH, "Forbid the end token until this many are written.")
    num_beams: int = _option(1, integer(1, MAX_BEAMS), "More than 1 for beam search.")
    length_penalty: float = _option(1.0, number(-8, 8), "A beam's score is divided by its length to this power.")
    early_stopping: bool | Literal["never"] = _option(False, switch("never"), "Stop once enough beams end.")
    do_sample: bool = _option(False, switch(), "Sample, rather than take the likeliest token.")
    temperature: float = _option(1.0, number(0, 1e6), "For sampling: divides the logits.")
    top_k: int = _option(50, integer(0), "For sampling: keep this many tokens, or all if 0.")
    top_p: float = _option(1.0, number(0, 1), "For sampling: keep the likeliest tokens up to this probability.")
    repetition_penalty: float = _option(1.0, _PENALTY, "Above 1, discourages tokens already written.")
    no_repeat_ngram_size: int = _option(0, _LENGTH, "Never repeat a run of this many tokens.")
    num_return_sequences: int = _option(1, integer(1, 2**20), "Answers for each input.")
    seed: int | None = _option(None, integer(), "For sampling: repeats a run.")

    # Once resolved, these two are set only if the two of new tokens come from them. A prefix then counts.
    max_length: int | None = _option(
        None, integer(2, MAX_TOKENS + 1), "The most tokens, with the start and the prefix."
    )
    min_length: int | None = _option(None, integer(0, MAX_TOKENS + 1), "The fewest tokens, counted likewise.")
    min_p: float = _option(0.0, number(0, 1), "For sampling: keep tokens this likely, relative to the likeliest.")
    eos_token_id: Tokens = _option((), tokens(1, MAX_END_TOKENS), "The end token, or a list of them.")
    decoder_start_token_id: Tokens = _option((), tokens(1, 1), "Start the decoder with this token.")
    forced_bos_token_id: Tokens = _option((), tokens(0, 1), "Force this token first.")
    forced_eos_token_id: Tokens = _option((), tokens(0, MAX_END_TOKENS), "Force this token at the length limit.")
    suppress_tokens: Tokens = _option((), tokens(), "Ban these tokens, as in '[5, 6]'.")
    begin_suppress_tokens: Tokens = _option((), tokens(), "Ban these tokens at the start.")
    bad_words_ids: tuple[Tokens, ...] = _option((), kinds.SEQUENCES, "Ban these runs of tokens, as in '[[5], [6, 7]]'.")
    sequence_bias: Biases = _option((), kinds.BIASES, "Add to the scores of runs, as in '[[[6, 7], -2.5]]'.")
    encoder_repetition_penalty: float = _option(1.0, _PENALTY, "Above 1, favours the input's tokens.")
    encoder_no_repeat_ngram_size: int = _option(0, _LENGTH, "Never copy a run of this many of the input's tokens.")
    exponential_decay_length_penalty: tuple[int, float] | None = _option(
        None, kinds.DECAY, "Favour the end token more at each step, from a start by a factor, as in '[20, 1.1]'."
    )
    renormalize_logits: bool = _option(False, switch(), "For beams: normalize the scores after all processors.")
    prefix_allowed_tokens_fn: Callable[..., Any] | None = _option(None, kinds.FUNCTION, "")

    prefix: Any = _option(None, kinds.PREFIX, "Text that each answer starts with.")
    stop: tuple[str, ...] = _option((), kinds.STOP_STRINGS, "Text that ends an answer. Repeat it for several.")
    choices: tuple[str, ...] = _option((), kinds.texts(MAX_CHOICES), "A text that the answer may be. Repeat it.")
    max_input_tokens: int | None = _option(None, _POSITIVE_LENGTH, "Cut an input that has more tokens.")
    split: str | None = _option(None, kinds.word("sentences", "lines"), "Answer each of the sentences, or lines.")
    source_lang: str | None = _option(None, kinds.LANGUAGE, "The inputs' language, in a translation model's own code.")
    target_lang: str | None = _option(None, kinds.LANGUAGE, "The answers' language, in a translation model's own code.")

    def __post_init__(self) -> None:
        """The values have each been through `checked_options`. These are the rules between them."""
        if self.do_sample and self.temperature < 1e-12:
            raise ArgumentError("sampling needs a temperature above 0: for greedy decoding, leave do_sample off")
        if self.min_new_tokens > self.max_new_tokens:
            least, most = self.describe_limit("min"), self.describe_limit("max")
            raise ArgumentError(f"{least} exceeds {most}")
        if self.num_return_sequences > self.num_beams and not self.samples_independently:
            raise ArgumentError(
                f"num_return_sequences ({self.num_return_sequences}) exceeds num_beams ({self.num_beams}): "
                "use more beams, or sample with one"
            )
        if self.choices and (self.stop or self.prefix_allowed_tokens_fn):
            raise ArgumentError("choices decide the whole answer, so they take no stop or prefix_allowed_tokens_fn")

    @property
    def samples_independently(self) -> bool:
        """Whether each returned sequence is a search of its own, rather than one beam of a shared search."""
        return self.do_sample and self.num_beams == 1

    @property
    def may_be_kept(self) -> bool:
        return self.prefix is None and not self.choices and self.prefix_allowed_tokens_fn is None

    def describe_limit(self, end: Literal["min", "max"]) -> str:
        name = f"{end}_length" if getattr(self, f"{end}_length") else f"{end}_new_tokens"
        return f"{name} ({getattr(self, name)})"


DECLARATIONS: dict[str, Declaration] = {option.name: option.metadata["declaration"] for option in fields(Options)}


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def checked_options(arguments: Mapping[str, Any], others: tuple[str, ...] = ()) -> dict[str, Any]:
    """Those that are given, each checked by itself. None means not given, but top_k=None keeps every token.

    `others` are the caller's own keywords, which a mistaken name may be meant for.
    """
    if not arguments.keys() <= DECLARATIONS.keys():
        if needless := _NEEDLESS.intersection(arguments):
            raise ArgumentTypeError(f"generation has no option {min(needless)}, and needs none: leave it out")
        require_known("generation", arguments, DECLARATIONS, others, _SYNONYMS)
    given = {name: 0 if x is None else x for name, x in arguments.items() if x is not None or name == "top_k"}
    return {name: checked(name, value) for name, value in given.items()}


def checked(name: str, value: Any) -> Any:
    return None if value is None else DECLARATIONS[name].kind.check(name, value)
