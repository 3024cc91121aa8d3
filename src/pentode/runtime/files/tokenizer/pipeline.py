"""The backend of a tokenizer that is not SentencePiece's: the tokenizers library runs its pipeline as written."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from pentode.runtime.files.source import read_json, read_text
from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.backend import REPLACEMENT, Parts
from pentode.runtime.files.tokenizer.config import TokenizerConfig
from pentode.runtime.files.tokenizer.spiece_model import BYTE_PIECES

_BYT5_SENTINELS = 125
_NO_ID = 2**31


class Pipeline:
    def __init__(self, core: tokenizers.Tokenizer, unknown_id: int | None, split_special_tokens: bool) -> None:
        # A file saved after training often carries these, and would cut input short without a word.
        core.no_truncation()
        core.no_padding()
        core.encode_special_tokens = self.split_special_tokens = split_special_tokens
        self._core, self.unknown_id = core, unknown_id

    @classmethod
    def parsed(cls, text: str, unknown_id: int | None, split_special_tokens: bool) -> Self:
        return cls(tokenizers.Tokenizer.from_str(text), unknown_id, split_special_tokens)

    def serialized(self) -> str:
        text: str = self._core.to_str()
        return text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._core.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool) -> list[str]:
        texts: list[str] = self._core.decode_batch(sequences, skip_special_tokens=skip_special_tokens)
        return texts

    def decode_partial(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        # One bad byte spoils a whole run of byte tokens, which a token with no text does not end.
        end = len(ids)
        while end and (
            self._core.id_to_token(ids[end - 1]) in BYTE_PIECES
            or not self._core.decode(ids[end - 1 : end], skip_special_tokens)
        ):
            end -= 1
        text: str = self._core.decode(ids[:end], skip_special_tokens)
        return text.rstrip(REPLACEMENT)

    def spellings(self, skip_special_tokens: bool) -> list[bytes]:
        ids = range(max(self._core.get_vocab().values()) + 1)
        once, twice = (self.decode([[index] * count for index in ids], skip_special_tokens) for count in (1, 2))
        bytes_of = {letter: byte for byte, letter in enumerate(_byte_letters())}

        def spelling(index: int) -> bytes:
            token, text = self._core.id_to_token(index) or "", twice[index][len(once[index]) :]
            if REPLACEMENT in once[index] and token in BYTE_PIECES:
                return bytes.fromhex(token[3:5])
            is_partial = REPLACEMENT in once[index] and bytes_of.keys() >= set(token)
            return bytes(bytes_of[letter] for letter in token) if is_partial else text.encode()

        return [*map(spelling, ids)]

    def empty_pair(self) -> list[int]:
        """The special tokens around two texts."""
        ids: list[int] = self._core.encode("", "").ids
        return ids

    def unknown_text(self, text: str) -> str:
        encoding = self._core.encode(text, add_special_tokens=False)
        places = zip(encoding.ids, encoding.offsets, strict=True)
        return "".join(text[start:end] for index, (start, end) in places if index == self.unknown_id)


def written_parts(described: Mapping[str, Any], config: TokenizerConfig) -> Parts:
    """Of a tokenizer.json."""
    core, model = tokenizers.Tokenizer.from_str(json.dumps(described)), described["model"]
    if isinstance(core.pre_tokenizer, pre_tokenizers.ByteLevel):
        core.pre_tokenizer.add_prefix_space = config.get("add_prefix_space", core.pre_tokenizer.add_prefix_space)
    written = {
        index: AddedToken(*(getattr(token, field.name) for field in fields(AddedToken)))
        for index, token in core.get_added_tokens_decoder().items()
    }
    _add_tokens(core, config, implied={}, written=written)
    unknown_id = core.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    settings = config.settings(*start_and_end(described), is_bpe="merges" in model)
    return Parts(Pipeline(core, unknown_id, config.get("split_special_tokens", False)), settings)


def start_and_end(described: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer.json's post-processor puts around a text, found by running it on one word."""
    model = {"type": "WordLevel", "vocab": {"word": _NO_ID}, "unk_token": "word"}
    probe = tokenizers.Tokenizer.from_str(
        json.dumps({"model": model, "post_processor": described.get("post_processor")})
    )
    ids = probe.encode("word").ids
    return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]


def roberta_parts(vocabulary: Path, merges: Path, config: TokenizerConfig) -> Parts:
    """Byte-level BPE from vocab.json and merges.txt, as CodeT5 and BART have it."""
    ends = {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
    config = config.with_defaults(**ends, unk_token="<unk>", pad_token="<pad>", mask_token="<mask>")
    lines = [
        line.split() for line in read_text(merges).splitlines() if line.strip() and not line.startswith("#version")
    ]
    if not lines:  # every text would be read a byte at a time
        raise ValueError("there are no merges")
    core = tokenizers.Tokenizer(models.BPE(read_json(vocabulary), [(left, right) for left, right in lines]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.get("add_prefix_space", False))
    core.decoder = decoders.ByteLevel()
    added = _add_tokens(core, config, implied={}, written={})
    start, end = config.id_of("cls_token", added), config.id_of("sep_token", added)
    core.post_processor = processors.RobertaProcessing((added[end].content, end), (added[start].content, start))
    settings = config.settings([start], [end], is_bpe=True)
    return Parts(Pipeline(core, None, config.get("split_special_tokens", False)), settings)


def byt5_parts(config: TokenizerConfig) -> Parts:
    """Three special tokens, the 256 bytes, the sentinels, then any more."""
    sentinels = [f"<extra_id_{i}>" for i in range(config.extra_ids(_BYT5_SENTINELS))]
    config = config.with_defaults(eos_token="</s>")
    special, spelt = ["<pad>", "</s>", "<unk>"], _byte_letters()
    core = tokenizers.Tokenizer(models.BPE({text: index for index, text in enumerate(special + spelt)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    implied = {i: AddedToken(text, special=True, lstrip=True, rstrip=True) for i, text in enumerate(special)}
    implied |= {len(special + spelt) + i: AddedToken(text, special=True) for i, text in enumerate(sentinels)}
    added = _add_tokens(core, config, implied=implied, written={})
    # The decoder would take an added token's accented letters for bytes.
    respell = [
        decoders.Replace(tokenizers.Regex(rf"\A{re.escape(text)}\z"), "".join(spelt[byte] for byte in text.encode()))
        for text in (token.content for token in added.values() if not token.content.isascii())
    ]
    core.decoder = decoders.Sequence([*respell, decoders.ByteLevel()])
    end = config.id_of("eos_token", added)
    core.post_processor = processors.TemplateProcessing(single="$A end", special_tokens=[("end", end)])
    return Parts(Pipeline(core, None, config.get("split_special_tokens", False)), config.settings([], [end]))


def _byte_letters() -> list[str]:
    """ByteLevel spells a printable byte as itself, and the others in turn from U+0100."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in letters if ord(letter) >= 256)
    return [chr(byte) if chr(byte) in letters else next(stand_ins) for byte in range(256)]


def _add_tokens(
    core: tokenizers.Tokenizer,
    config: TokenizerConfig,
    *,
    implied: Mapping[int, AddedToken],
    written: Mapping[int, AddedToken],
) -> dict[int, AddedToken]:
    size = core.get_vocab_size(with_added_tokens=False)
    added = config.added_tokens(size, core.token_to_id, implied=implied, written=written)
    core.add_tokens([tokenizers.AddedToken(**asdict(token)) for i, token in added.items() if token != written.get(i)])
    return added
