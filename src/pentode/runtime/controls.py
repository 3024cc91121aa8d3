"""From a call's options to the parameters and tables that its slots carry."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pentode.core.errors import ArgumentError
from pentode.ir import tables
from pentode.ir.slots import Field, SamplingParams, candidate_count
from pentode.runtime.engine.callback import Callback
from pentode.runtime.files.tokenizer import Tokenizer
from pentode.runtime.inputs import MAX_CHARACTERS, InputReader
from pentode.runtime.network import NetworkConfig
from pentode.runtime.option_kinds import Biases, Tokens, tokens
from pentode.runtime.options import Options

_KEPT, _KEPT_CHOICES = 64, 4  # calls often repeat another's options
_MOST_CHOICE_CHARACTERS = 2**25
_MOST_UNKNOWN = 0.5  # of a choice or a label
_COPIED = SamplingParams.__dataclass_fields__.keys() & Options.__dataclass_fields__.keys()


class Choices(NamedTuple):
    trie: np.ndarray
    texts: dict[Tokens, str]  # by their ids, with the end token
    longest: int


class Controls:
    """For one model."""

    def __init__(self, reader: InputReader, config: NetworkConfig) -> None:
        self._reader, self._config = reader, config
        self._kept_params, self._biases = lru_cache(_KEPT)(self._params), lru_cache(_KEPT)(self._bias_trie)
        self._choices, self._spellings = lru_cache(_KEPT_CHOICES)(self._choice_trie), lru_cache(self._spelling_table)

    def sampling_params(self, options: Options, skip_special_tokens: bool) -> SamplingParams:
        return (self._kept_params if options.may_be_kept else self._params)(options, skip_special_tokens)

    def choices(self, options: Options) -> Choices:
        return self._choices(options.choices, options.eos_token_id or self._config.end_tokens)

    def callback(self, function: Callable[[int, Tensor], Any]) -> Callback:
        reader, check, what = self._reader, tokens().check, "the result of prefix_allowed_tokens_fn"
        return Callback(lambda index, ids: reader.in_vocabulary([*check(what, function(index, ids))], what))

    def _params(self, options: Options, skip_special_tokens: bool) -> SamplingParams:
        values, vocabulary = {name: getattr(options, name) for name in _COPIED}, self._config.vocabulary
        ends = options.eos_token_id or self._config.end_tokens
        if candidate_count(options.num_beams, len(ends)) > vocabulary:
            most = vocabulary // (1 + len(ends))
            raise ArgumentError(f"num_beams can be at most {most}, for a vocabulary of {vocabulary} tokens")
        reads_source = options.encoder_no_repeat_ngram_size or options.encoder_repetition_penalty != 1
        if reads_source and self._config.source_vocabulary != vocabulary:
            raise ArgumentError("this model reads and writes different vocabularies, so it takes no encoder_ options")
        values["top_k"] = options.top_k if options.top_k < vocabulary else 0
        # A limit that is the checkpoint's, or the default, may lie past its table of positions.
        for name in ("min_new_tokens", "max_new_tokens"):
            values[name] = min(values[name], self._config.max_tokens)
        own = self._tables(options, ends)
        if options.stop:
            drops_space = self._reader.require_tokenizer().drops_first_space
            own[Field.STOP_STRINGS] = tables.stop_automaton([string.encode() for string in options.stop], drops_space)
            own[Field.SPELLINGS] = self._spellings(skip_special_tokens)
        if options.choices:
            own[Field.CHOICES], texts, values["max_new_tokens"] = self.choices(options)
            own.pop(Field.FORCED_LAST, None)
            if options.num_beams > 1 and options.num_return_sequences > len(texts):
                raise ArgumentError(f"num_return_sequences exceeds the number of choices, which is {len(texts)}")
            if values["max_new_tokens"] > options.max_new_tokens:
                limit = options.describe_limit("max")
                raise ArgumentError(
                    f"a choice has {values['max_new_tokens']} tokens with its end, which is past {limit}"
                )
        return SamplingParams(**values, pauses=options.prefix_allowed_tokens_fn is not None, tables=own)

    def _tables(self, options: Options, ends: Tokens) -> dict[Field, np.ndarray]:
        lists = {
            Field.END_TOKENS: (ends, "eos_token_id"),
            Field.FORCED_FIRST: (options.forced_bos_token_id, "forced_bos_token_id"),
            Field.FORCED_LAST: (options.forced_eos_token_id, "forced_eos_token_id"),
            Field.BANNED_FIRST: (options.begin_suppress_tokens, "begin_suppress_tokens"),
        }
        own = {field: tables.token_list(set(self._known(ids, name))) for field, (ids, name) in lists.items() if ids}
        for ids, name in (lists[Field.FORCED_FIRST], lists[Field.FORCED_LAST]):
            if ids and (both := set(ids).intersection(options.suppress_tokens)):
                raise ArgumentError(f"{name} forces the token {min(both)}, and suppress_tokens bans it")
        if options.sequence_bias or options.bad_words_ids or options.suppress_tokens:
            own[Field.BIASES] = self._biases(
                options.sequence_bias, options.bad_words_ids, options.suppress_tokens, ends
            )
        return own

    def _bias_trie(self, biases: Biases, bad_words: Sequence[Tokens], suppressed: Tokens, ends: Tokens) -> np.ndarray:
        """As in transformers, an end token alone is never a bad word."""
        self._known(chain.from_iterable(ids for ids, _ in biases), "sequence_bias")
        self._known(chain.from_iterable(bad_words), "bad_words_ids")
        banned = [ids for ids in bad_words if len(ids) > 1 or ids[0] not in ends]
        banned += [(token,) for token in self._known(suppressed, "suppress_tokens")]
        return tables.bias_trie({(0,): 0.0} | dict(biases) | dict.fromkeys(banned, -math.inf))

    def _choice_trie(self, choices: tuple[str, ...], ends: Tokens) -> Choices:
        if sum(map(len, choices)) > _MOST_CHOICE_CHARACTERS:
            raise ArgumentError(f"choices may have {_MOST_CHOICE_CHARACTERS:,} characters in all")
        if max(map(len, choices)) > MAX_CHARACTERS:
            raise ArgumentError(f"a choice may have {MAX_CHARACTERS:,} characters")
        tokenizer, stops = self._reader.require_tokenizer().for_targets(), set(ends)
        bare = [*map(tokenizer.unframed, tokenizer.encode_many(choices))]
        if not stops.isdisjoint(self._known(chain.from_iterable(bare), "a choice")):
            raise ArgumentError("a choice holds an end token, which would end it early")
        if (longest := max(map(len, bare)) + 1) > (most := self._config.max_tokens):
            raise ArgumentError(f"a choice has {longest} tokens with its end, and the limit is {most}")
        texts = by_ids(tokenizer, choices, [(*ids, ends[0]) for ids in bare], "choices")
        return Choices(tables.choice_trie([*texts]), texts, longest)

    def _spelling_table(self, skip_special_tokens: bool) -> np.ndarray:
        return tables.spelling_table(
            self._reader.require_tokenizer().spellings(self._config.vocabulary, skip_special_tokens)
        )

    def _known(self, ids: Iterable[int], what: str) -> list[int]:
        return self._reader.in_vocabulary([*ids], what)


def by_ids(tokenizer: Tokenizer, texts: Sequence[str], sequences: Sequence[Tokens], what: str) -> dict[Tokens, str]:
    """Of two texts with the same ids one could never win, and one that is mostly unknown could win only by chance."""
    for text, ids in zip(texts, sequences, strict=True):
        if tokenizer.unknown_share(text, ids) > _MOST_UNKNOWN:
            raise ArgumentError(
                f"this model cannot write {text[:60]!r}, one of the {what}: its vocabulary lacks most of it"
            )
    found = dict(zip(sequences, texts, strict=True))
    if alike := [(text, found[ids]) for text, ids in zip(texts, sequences, strict=True) if found[ids] != text]:
        more = f", nor {len(alike) - 1:,} more pairs" * (len(alike) > 1)
        first, second = (text[:60] for text in alike[0])
        raise ArgumentError(
            f"this model cannot tell the {what} {first!r} and {second!r} apart{more}: they have the same tokens"
        )
    return found
