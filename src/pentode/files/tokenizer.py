"""Text to ids and back, by a checkpoint's own tokenizer."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from pentode.core.errors import ArgumentError, ModelError, PentodeError
from pentode.files.gguf import is_gguf, read_gguf
from pentode.files.gguf_vocabulary import WHOLE_TOKENIZER, has_vocabulary, read_vocabulary
from pentode.files.source import Folder, Source, damaged, local_file, open_source, read_bytes, read_json, read_text
from pentode.files.spiece import parse_spiece
from pentode.files.vocabulary import USUAL_SENTINELS, byte_tokenizer, unigram_tokenizer

FILENAMES = "tokenizer.json or spiece.model"
_MOST_SENTINELS = 2**16


class Tokenizer:
    def __init__(self, tokenizer: tokenizers.Tokenizer | Callable[[], tokenizers.Tokenizer], where: object) -> None:
        """A function is called when the tokenizer is first needed."""
        self._source, self._where = tokenizer, where

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        with _blaming(self._where):
            tokenizer = self._source() if callable(self._source) else self._source
        # A file saved after training often carries these, and would cut input short without a word.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the text is not valid Unicode at character {error.start}: give it as UTF-8") from None
        with _blaming(self._where):  # damage to its normalisation rules shows only here
            ids: list[int] = self._tokenizer.encode(text).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids of spare embedding rows, give no text."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        """Of valid Unicode, in one call that lets other threads run."""
        with _blaming(self._where):
            return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]

    def decode_many(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        texts: list[str] = self._tokenizer.decode_batch(sequences, skip_special_tokens=True)
        return texts

    def to_json(self) -> str:
        text: str = self._tokenizer.to_str()
        return text


def open_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """From a hub id, a folder, or the file itself."""
    if path := local_file(name):
        return _from_file(path)
    source = open_source(name)
    if (tokenizer := find_tokenizer(source)) is None:
        raise source.lacks(FILENAMES)
    return tokenizer


def find_tokenizer(source: Source) -> Tokenizer | None:
    if path := source.find("tokenizer.json"):
        return _from_json(path)
    if path := source.find("spiece.model"):
        return _from_spiece(path, source)
    if _setting(source, "tokenizer_class") == "ByT5Tokenizer":
        return Tokenizer(byte_tokenizer(lambda tokenizer: _with_later_tokens(tokenizer, source)), source.name)
    return None


def embedded_tokenizer(spiece: Tensor, path: Path) -> Tokenizer:
    with _blaming(path):
        return Tokenizer(unigram_tokenizer(parse_spiece(spiece.numpy().tobytes()), USUAL_SENTINELS), path)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path) -> Tokenizer | None:
    """It is built only if text is used: UMT5's takes hundreds of megabytes, and a diffusion pipeline brings its own."""
    if WHOLE_TOKENIZER in metadata:
        return Tokenizer(partial(tokenizers.Tokenizer.from_str, metadata[WHOLE_TOKENIZER]), path)
    return (
        Tokenizer(lambda: unigram_tokenizer(read_vocabulary(metadata), 0), path) if has_vocabulary(metadata) else None
    )


def _from_file(path: Path) -> Tokenizer:
    if not is_gguf(path):
        return _from_spiece(path, Folder(path.parent)) if path.suffix.lower() == ".model" else _from_json(path)
    if (tokenizer := gguf_tokenizer(read_gguf(path).metadata, path)) is None:
        raise ModelError(f"{path} holds no T5 tokenizer")
    return tokenizer


def _from_json(path: Path) -> Tokenizer:
    with _blaming(path):
        return Tokenizer(tokenizers.Tokenizer.from_str(read_text(path)), path)


def _from_spiece(path: Path, beside: Source) -> Tokenizer:
    sentinels = _setting(beside, "extra_ids", USUAL_SENTINELS)
    if type(sentinels) is not int or not 0 <= sentinels <= _MOST_SENTINELS:
        raise ModelError(f"{beside.name}: extra_ids must be an integer from 0 to {_MOST_SENTINELS}, not {sentinels!r}")
    with _blaming(path):
        tokenizer = unigram_tokenizer(parse_spiece(read_bytes(path)), sentinels)
    return Tokenizer(_with_later_tokens(tokenizer, beside), path)


def _with_later_tokens(tokenizer: tokenizers.Tokenizer, source: Source) -> tokenizers.Tokenizer:
    """Those of a fine-tuned model, which transformers lists in a file of their own."""
    if not (path := source.find("added_tokens.json")):
        return tokenizer
    ids, described = read_json(path), _setting(source, "added_tokens_decoder", {})
    with _blaming(path):
        for text in sorted(ids, key=ids.__getitem__):
            if tokenizer.token_to_id(text) is None:
                tokenizer.add_tokens([tokenizers.AddedToken(**described.get(str(ids[text]), {"content": text}))])
            if (found := tokenizer.token_to_id(text)) != ids[text]:
                raise ModelError(f"{path} gives {text!r} the id {ids[text]!r}, but it must be {found}")
    return tokenizer


def _setting(source: Source, name: str, default: object = None) -> Any:
    for filename in ("tokenizer_config.json", "config.json"):
        if (path := source.find(filename)) and (value := read_json(path).get(name)) is not None:
            return value
    return default


@contextmanager
def _blaming(where: object) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, PentodeError):
        raise
    except NotImplementedError as wanted:
        raise ModelError(f"{where} is not {wanted}: give its tokenizer.json") from None
    except BaseException as error:  # a Rust panic is not an Exception
        raise damaged(where, error) from None
