"""The tokenizers of BART, Marian, M2M100, NLLB, mBART and Pegasus, against transformers' classes."""

import json
import random
import re
from itertools import pairwise
from types import SimpleNamespace

import pytest
import sentencepiece
import transformers
from support.family_tokenizers import (
    LANGUAGES,
    NLLB_CODES,
    their_tokenizer,
    through_gguf,
    with_code,
    write_json,
    write_tokenizer,
)
from support.spiece import AWKWARD, WORDS, texts_of

from pentode.core.errors import ArgumentError, ModelError, PentodeError
from pentode.runtime.files.tokenizer import open_tokenizer
from pentode.runtime.inputs import InputReader, in_template, rows_of, sound

SIZES = "vocabulary", "source_vocabulary", "max_tokens"
PLAIN = texts_of(WORDS, " ", 60)
SPECIAL = ["<s>", "<unk>", "<mask>", "<mask_1>", "<unk_7>", "fra_Latn", "fr_XX", "__fr__", "<<"]
HOSTILE = texts_of([*AWKWARD, *SPECIAL])
# transformers runs SentencePiece itself for these. For the others it has a conversion, which differs around spaces.
EXACT = "bart", "marian", "marian-many", "marian-separate", "m2m100"


def reader_of(tokenizer, source_lang=None, target_lang=None):
    config = SimpleNamespace(**dict.fromkeys(SIZES, 10**6), pad_token=-1, start_token=-1, end_tokens=())
    return InputReader(tokenizer, config).in_languages(source_lang, target_lang)


def sources(reader, texts, most=None):
    return [source.ids for source in sound(reader.sources(rows_of(texts, "text", max_tokens=most)))]


def targets(reader, texts):
    return sound(reader.targets(rows_of(texts, "text")))


@pytest.mark.parametrize("kind", LANGUAGES)
def test_from_the_hub_saved_in_memory_and_in_our_gguf(tmp_path, kind):
    theirs = their_tokenizer(hub := write_tokenizer(tmp_path / "hub", kind), kind)
    theirs.save_pretrained(saved := tmp_path / "saved")
    texts, draw = PLAIN + HOSTILE * (kind in EXACT), random.Random(0)
    inputs, labels = theirs(with_code(kind, texts)).input_ids, theirs(text_target=texts).input_ids
    cut = theirs(with_code(kind, texts), truncation=True, max_length=5).input_ids
    written = labels + [draw.choices(range(len(theirs)), k=9) for _ in range(200)]
    decoded = theirs.batch_decode(written, skip_special_tokens=True)
    for ours in (*map(open_tokenizer, (hub, saved, theirs)), through_gguf(open_tokenizer(hub), tmp_path)):
        reader = reader_of(ours, *LANGUAGES[kind])
        assert sources(reader, texts) == inputs
        assert targets(reader, texts) == labels
        assert sources(reader, texts, 5) == sources(reader_of(ours), inputs, 5) == cut
        assert ours.decode_many(written) == decoded


@pytest.mark.parametrize(("kind", "offset"), [("pegasus", 103), ("nllb", 1), ("mbart25", 1), ("mbart50", 1)])
def test_hostile_text_gets_sentencepieces_own_ids_with_the_offset(tmp_path, kind, offset):
    theirs = their_tokenizer(write_tokenizer(tmp_path, kind), kind)
    processor = sentencepiece.SentencePieceProcessor(str(next(tmp_path.glob("*.model"))))
    special = dict(zip(theirs.all_special_tokens, theirs.all_special_ids, strict=True))
    pattern = re.compile(f"({'|'.join(map(re.escape, special))})")

    def ids_of(part):
        if part in special:
            return [special[part]]
        return [theirs.unk_token_id if x == processor.unk_id() else x + offset for x in processor.encode(part)]

    expected = [[x for part in pattern.split(text) for x in ids_of(part)] + [theirs.eos_token_id] for text in HOSTILE]
    assert open_tokenizer(tmp_path).encode_many(HOSTILE) == expected
    (tmp_path / "tokenizer.json").unlink(missing_ok=True)
    assert open_tokenizer(next(tmp_path.glob("*.model"))).encode_many(HOSTILE) == expected


@pytest.mark.parametrize("kind", ["bart", "marian", "m2m100", "mbart25"])
def test_streamed_pieces_join_to_the_whole_text(tmp_path, kind):
    ours, draw = open_tokenizer(write_tokenizer(tmp_path, kind)), random.Random(0)
    ids = ours.for_targets().encode(" a  猫 🙂 naïve </s> ") + [ours.spellings(400, True).index(b" ")] * 5
    for written in (draw.choices(ids, k=8) for _ in range(200)):
        texts = [*(ours.decode_partial(written[:end]) for end in range(9)), ours.decode(written)]
        assert all(later.startswith(text) for text, later in pairwise(texts))


def test_a_template_is_kept_whole_beside_the_language(tmp_path):
    for kind in ("bart", "marian-many", "nllb", "mbart25"):
        reader = reader_of(open_tokenizer(write_tokenizer(tmp_path / kind, kind)), *LANGUAGES[kind])
        (wanted,) = sources(reader, "is the the house")
        rows = in_template(rows_of("the " * 9, "text", max_tokens=len(wanted)), ("is ", " house"))
        assert sound(reader.sources(rows))[0].ids == wanted


@pytest.mark.parametrize(
    ("kind", "languages", "message"),
    [
        ("nllb", ("en", None), "source_lang 'en' is not one of this model's codes: did you mean eng_Latn?"),
        ("nllb", ("eng_Latn", "French"), "target_lang 'French' .* did you mean fra_Latn?"),
        ("nllb", (None, "fra_Latn"), "source_lang is missing, .* give one of eng_Latn, ace_Arab"),
        ("m2m100", ("de_DE", None), "did you mean de?"),
        ("mbart25", ("sl_SI", None), "not one of this model's codes"),
        ("mbart50", ("pt-BR", None), "did you mean pt_XX?"),
        ("marian-many", (None, None), "target_lang is missing, .* give one of "),
        ("marian-many", (None, "pt"), "did you mean .*por_BR"),
        ("marian", ("en", "fr"), "did you mean de?"),
        ("pegasus", ("en", None), "this one has none for it: leave it out"),
        ("nllb", (7, None), "source_lang must be a language's code"),
    ],
)
def test_a_wrong_or_missing_language(tmp_path, kind, languages, message):
    ours = open_tokenizer(write_tokenizer(tmp_path, kind))
    with pytest.raises(PentodeError, match=message):
        sources(reader_of(ours, *languages), "the house")


def test_marians_code_may_be_in_the_text(tmp_path):
    ours = open_tokenizer(write_tokenizer(tmp_path, "marian-many"))
    spanish = sources(reader_of(ours, "en", ">>spa<<"), "the house")
    assert sources(reader_of(ours), ">>spa<< the house") == sources(reader_of(ours), spanish) == spanish
    assert sources(reader_of(ours, None, "fra"), ">>spa<< the house") == spanish
    with pytest.raises(ArgumentError, match="did you mean spa"):
        sources(reader_of(ours), ">>sp<< the house")
    with pytest.raises(ArgumentError, match="target_lang goes into a text"):
        sources(reader_of(ours, None, "fra"), spanish)


def test_a_fine_tune_keeps_its_source_and_its_new_language(tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(write_tokenizer(tmp_path / "hub", "nllb"))
    theirs.save_pretrained(tmp_path)  # which writes English, that nobody chose
    with pytest.raises(ArgumentError, match="source_lang is missing"):
        sources(reader_of(open_tokenizer(tmp_path)), "the")
    theirs.add_special_tokens({"extra_special_tokens": [*NLLB_CODES, "tyv_Cyrl"]})
    theirs.src_lang = "tyv_Cyrl"
    theirs.save_pretrained(tmp_path)
    for ours in (open_tokenizer(tmp_path), open_tokenizer(theirs)):
        assert sources(reader_of(ours), PLAIN) == theirs(PLAIN).input_ids


@pytest.mark.parametrize("kind", ["mbart50", "m2m100", "marian"])
def test_a_token_that_was_added_follows_the_languages(tmp_path, kind):
    theirs = their_tokenizer(write_tokenizer(tmp_path, kind), kind)
    write_json(tmp_path, added_tokens={"<hl>": len(theirs)})
    assert open_tokenizer(tmp_path).encode("<hl>") == [len(theirs), theirs.eos_token_id]


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        ("marian", {"target.spm": None}, "has no target.spm"),
        ("marian", {"source.spm": "version https://git-lfs"}, "source.spm is truncated or damaged"),
        ("marian-separate", {"target_vocab.json": None}, "has no target_vocab.json"),
        ("marian", {"vocab.json": json.dumps({"</s>": 0})}, "vocab.json lacks <unk>"),
        ("m2m100", {"vocab.json": json.dumps({"<unk>": "0"})}, "must give each piece an id"),
        ("nllb", {"tokenizer.json": None, "special_tokens_map.json": None}, "lists no language codes"),
    ],
)
def test_files_that_are_missing_or_damaged(tmp_path, kind, files, message):
    write_tokenizer(tmp_path, kind)
    for name, text in files.items():
        (tmp_path / name).unlink() if text is None else (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=message):
        open_tokenizer(tmp_path)
