"""Text to ids and back, by a checkpoint's own tokenizer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from pentode.core.errors import ArgumentError, ModelError, PentodeError
from pentode.files.gguf import is_gguf, read_gguf
from pentode.files.source import Folder, Source, damaged, local_file, open_source, read_bytes, read_json, read_text
from pentode.files.spiece import parse_spiece
from pentode.files.vocabulary import Kind, Piece, Vocabulary, byte_tokenizer, missing_sentinels, unigram_tokenizer

FILENAMES = "tokenizer.json or spiece.model"
_USUAL_SENTINELS, _MOST_SENTINELS = 100, 2**16


class Tokenizer:
    def __init__(self, tokenizer: tokenizers.Tokenizer, where: object) -> None:
        self._tokenizer, self._where = tokenizer, where
        # A file saved after training often carries these, and would cut input short without a word.
        tokenizer.no_truncation()
        tokenizer.no_padding()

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
        return Tokenizer(unigram_tokenizer(parse_spiece(spiece.numpy().tobytes()), _USUAL_SENTINELS), path)


def gguf_tokenizer(metadata: Mapping[str, Any], path: Path) -> Tokenizer | None:
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if str(values.get("model")) != "t5":
        return None
    with _blaming(path):
        columns = values["tokens"], values["scores"].tolist(), map(Kind, values["token_type"].tolist())
        pieces = [Piece(*row) for row in zip(*columns, strict=True)]
        rules = bytes(values["precompiled_charsmap"].data) if "precompiled_charsmap" in values else b""
        flags = bool(values.get("add_space_prefix", True)), bool(values.get("remove_extra_whitespaces", True))
        return Tokenizer(unigram_tokenizer(Vocabulary(_restored(pieces), rules, *flags), 0), path)


def _restored(pieces: list[Piece]) -> list[Piece]:
    """llama.cpp marks the sentinels' rows as unused, like the spare ones at the end. Added tokens may lie between."""
    first = bytes(piece.kind for piece in pieces).find(bytes([Kind.UNUSED] * _USUAL_SENTINELS))
    if first >= 0 and (sentinels := missing_sentinels(pieces, _USUAL_SENTINELS)):
        pieces[first : first + len(sentinels)] = sentinels
    return pieces[: 1 + max(index for index, piece in enumerate(pieces) if piece.kind != Kind.UNUSED)]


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
    sentinels = _setting(beside, "extra_ids", _USUAL_SENTINELS)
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
