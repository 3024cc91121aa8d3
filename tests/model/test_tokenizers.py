"""Ids against SentencePiece itself, and added tokens and text against transformers."""

import json
import multiprocessing
import random
import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from support.checkpoints import add_word_tokenizer, copy_of_tiny, random_t5
from support.family_tokenizers import through_gguf, write_json
from support.spiece import AWKWARD, SPACE, WORDS, converted, llama_cpp_metadata, oracle, sentinels, texts_of, trained
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

import pentode
from pentode.runtime.files.locate import locate
from pentode.runtime.files.tokenizer import embedded_tokenizer, gguf_tokenizer, open_tokenizer
from pentode.runtime.inputs import InputReader, rows_of

TEXTS = texts_of(AWKWARD)
USER_DEFINED = {"user_defined_symbols": ["<2de>", "<n>", "①"]}
# Any converter's tokenizer.json keeps these facts,
KEPT = [{}, {"byte_fallback": True}, {"split_by_whitespace": False}, {"normalization_rule_name": "identity"}]
KEPT += [USER_DEFINED]
# only a GGUF keeps these,
KEPT_BY_GGUF = [{"add_dummy_prefix": False}, {"remove_extra_whitespaces": False}]
# and these need the spiece.model.
OTHERS = [{"treat_whitespace_as_suffix": True}, *({"model_type": kind} for kind in ("bpe", "char", "word"))]
OTHERS += [{"model_type": "bpe", "byte_fallback": True, **USER_DEFINED}]


def assert_oracle(ours, theirs, added=None, texts=TEXTS):
    assert ours.encode_many(texts) == [oracle(theirs, text, added) for text in texts]


def assert_same_text(ours, theirs, sequences):
    for skip in (True, False):
        assert ours.decode_many(sequences, skip) == [theirs.decode(ids, skip_special_tokens=skip) for ids in sequences]


def random_ids(ids, count=200):
    draw = random.Random(0)
    return [draw.choices(ids, k=draw.randint(1, 12)) for _ in range(count)]


# SentencePiece's ids, from every source


@pytest.mark.parametrize("settings", KEPT + KEPT_BY_GGUF + OTHERS, ids=str)
def test_a_spiece_model_alone_embedded_beside_its_conversion_and_in_our_gguf(tmp_path, settings):
    theirs, ours = trained(tmp_path, **settings), open_tokenizer(tmp_path)
    tensor = torch.frombuffer(bytearray(theirs.serialized_model_proto()), dtype=torch.uint8)
    converted(theirs).save(str(tmp_path / "tokenizer.json"))
    for tokenizer in (ours, embedded_tokenizer(tensor, tmp_path), open_tokenizer(tmp_path)):
        assert_oracle(tokenizer, theirs)
    assert_oracle(through_gguf(ours, tmp_path), theirs)
    for text in texts_of(WORDS, " ", 50):
        assert ours.encode(text) == [*(ids := theirs.encode(text)), 1]
        assert 2 in ids or ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("settings", KEPT, ids=str)
def test_a_conversion_alone(tmp_path, settings):
    theirs = trained(tmp_path / "original", **settings)
    for style in ("t5", "flan", "late"):
        assert_oracle(open_tokenizer(converted(theirs, style)), theirs)
    transformers.T5Tokenizer.from_pretrained(tmp_path / "original").save_pretrained(tmp_path)
    assert_oracle(open_tokenizer(tmp_path), theirs)


@pytest.mark.parametrize("settings", [{}, {"byte_fallback": True, **USER_DEFINED}], ids=str)
def test_a_bpe_converted_or_in_llama_cpps_gguf(tmp_path, settings):
    theirs = trained(tmp_path, model_type="bpe", **settings)
    assert_oracle(open_tokenizer(converted(theirs, "late")), theirs)
    plain = [text for text in TEXTS if "<" not in text and "①" not in text]
    assert_oracle(gguf_tokenizer(llama_cpp_metadata(theirs), tmp_path), theirs, texts=plain)


@pytest.mark.parametrize("settings", KEPT + KEPT_BY_GGUF, ids=str)
def test_a_gguf_of_llama_cpp_or_of_an_earlier_pentode(tmp_path, settings):
    theirs = trained(tmp_path, **settings)
    added = {"<hl>": len(theirs) + 100}
    (earlier := converted(theirs, "pentode")).add_tokens(list(added))
    for metadata in (llama_cpp_metadata(theirs, added), {"tokenizer.huggingface.json": earlier.to_str()}):
        assert_oracle(gguf_tokenizer(metadata, tmp_path), theirs, added, [*TEXTS, "the <hl> is<hl>the"])


def test_sentinels_that_llama_cpp_took_for_added_tokens_are_special(tmp_path):
    theirs = trained(tmp_path)
    ours = gguf_tokenizer(llama_cpp_metadata(theirs, sentinels(theirs)), tmp_path)
    assert_oracle(ours, theirs)
    assert ours.decode(ours.encode("the <extra_id_0> house")) == "the house"


def test_sentinels_among_the_pieces_are_not_added_again(tmp_path):
    theirs = trained(tmp_path, user_defined_symbols=["<extra_id_0>"])
    expected = [*theirs.encode("the"), theirs.piece_to_id("<extra_id_0>"), *theirs.encode("is"), 1]
    for ours in (open_tokenizer(tmp_path), gguf_tokenizer(llama_cpp_metadata(theirs), tmp_path)):
        assert ours.encode("the <extra_id_0>is") == expected
        assert max(ours.encode("<extra_id_1>")) < len(theirs)


def lowercase(described):
    described["normalizer"]["normalizers"].append({"type": "Lowercase"})


def split_digits(described):
    steps = [{"type": "Digits", "individual_digits": True}, described["pre_tokenizer"]]
    described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def drop_the_prefix(described):
    described["pre_tokenizer"]["prepend_scheme"] = "never"


def rename_a_piece(described):
    described["model"]["vocab"][10][0] = "猫"


def append_a_piece(described):
    described["model"]["vocab"].append(["猫", -2.5])


def train_again(described):
    described["model"]["vocab"] = [[text, score * 1.1] for text, score in described["model"]["vocab"]]


@pytest.mark.parametrize(
    ("change", "has_original"),
    [(change, True) for change in (lowercase, split_digits, drop_the_prefix, rename_a_piece, append_a_piece)]
    + [(lowercase, False), (train_again, True), (train_again, False)],
)
def test_more_than_a_conversion_is_followed_as_written(tmp_path, change, has_original):
    change(described := json.loads(converted(trained(tmp_path)).to_str()))
    write_json(tmp_path, tokenizer=described)
    if not has_original:
        (tmp_path / "spiece.model").unlink()
    theirs, ours = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), open_tokenizer(tmp_path)
    expected = [theirs.encode(text).ids for text in TEXTS]
    assert ours.encode_many(TEXTS) == through_gguf(ours, tmp_path).encode_many(TEXTS) == expected
    assert_same_text(ours, theirs, expected)


def test_a_bpe_that_tokenizers_trained_is_followed_as_written():
    theirs = tokenizers.SentencePieceBPETokenizer(fuse_unk=True)._tokenizer
    theirs.normalizer = None
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False)
    theirs.train_from_iterator(texts_of(WORDS), trainer)
    assert open_tokenizer(theirs).encode_many(TEXTS) == [theirs.encode(text).ids for text in TEXTS]


# Added tokens


def test_added_tokens_of_each_file(tmp_path):
    theirs = trained(tmp_path)
    count = len(theirs)
    described = {str(count + 3): {"content": "<sep>", "special": True}}
    config = {"extra_ids": 2, "added_tokens_decoder": described, "extra_special_tokens": {"image_token": "<img>"}}
    write_json(tmp_path, tokenizer_config=config, added_tokens={"{": count + 2, "<extra_id_1>": count})
    ours = open_tokenizer(tmp_path / "spiece.model")
    assert ours.encode("<extra_id_1><extra_id_0> { <sep><img>") == [*range(count, count + 5), 1]
    assert ours.decode(range(count, count + 9)) == "{"

    special = {"sep_token": {"content": "<sep>"}, "additional_special_tokens": [{"content": "<q>"}]}
    config = {"extra_ids": 0, "additional_special_tokens": ["<hl>"]}
    write_json(tmp_path, tokenizer_config=config, special_tokens_map=special, added_tokens={"<hl>": count})
    ours = open_tokenizer(tmp_path)
    assert ours.encode("<hl><sep><q>") == [count, count + 1, count + 2, 1]
    assert ours.decode(range(count, count + 3)) == ""


def test_sentinels_may_be_numbered_upwards(tmp_path):
    count = len(trained(tmp_path))
    write_json(tmp_path, added_tokens={f"<extra_id_{i}>": count + i for i in range(100)})
    ours = open_tokenizer(tmp_path)
    assert ours.encode("<extra_id_0><extra_id_99>") == [count, count + 99, 1]
    assert ours.decode([count]) == ""


def test_flags_of_added_tokens_against_tokenizers(tmp_path):
    """Spaces are kept in this model, so that stripping shows. The library cuts, and SentencePiece reads the spans."""
    theirs = trained(tmp_path, remove_extra_whitespaces=False)
    flags = {"<l>": "lstrip", "<r>": "rstrip", "ab": "single_word", "ﬁ!": "normalized", "abc": "special"}
    added = [AddedToken(text, **{"normalized": False, flag: True}) for text, flag in flags.items()]
    described = {len(theirs) + i: token.__getstate__() for i, token in enumerate(added)}
    write_json(tmp_path, tokenizer_config={"extra_ids": 0, "added_tokens_decoder": described})
    cutter = tokenizers.Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    cutter.normalizer = normalizers.NFKC()
    cutter.add_tokens(added)
    ours = through_gguf(open_tokenizer(tmp_path), tmp_path)
    for text in texts_of([*flags, "fi!", "fi\uff01", "ａb", "the", "é", "_", "1", "-", " ", "  ", "\t"], count=500):  # noqa: RUF001
        cut = cutter.encode(text)
        spans = zip(cut.ids, cut.offsets, strict=True)
        parts = ([len(theirs) + index - 1] if index else theirs.encode(text[slice(*at)]) for index, at in spans)
        assert ours.encode(text) == [index for part in parts for index in part] + [1]


def test_an_added_newline_is_not_every_space(tmp_path):
    theirs = trained(tmp_path)
    write_json(tmp_path, added_tokens=(added := {"\n": len(theirs) + 100}))
    assert_oracle(open_tokenizer(tmp_path), theirs, added)


def test_a_fine_tunes_tokenizer_saved_or_in_memory(tmp_path):
    trained(tmp_path / "base")
    theirs = transformers.T5Tokenizer.from_pretrained(tmp_path / "base", clean_up_tokenization_spaces=True)
    theirs.add_tokens(["{", "house"])
    theirs.add_special_tokens({"sep_token": "<sep>", "extra_special_tokens": ["<hl>"]})
    theirs.save_pretrained(tmp_path)
    texts = texts_of([*WORDS[:8], "{", "\uff5b", "<sep>", "<hl>", "<extra_id_3>", " ", " ", "\n", ".", "'", "n't"])
    for ours in (open_tokenizer(tmp_path), open_tokenizer(theirs), through_gguf(open_tokenizer(theirs), tmp_path)):
        assert ours.encode_many(texts) == theirs(texts).input_ids
        assert_same_text(ours, theirs, random_ids([*range(len(theirs) - 104), *range(len(theirs) - 6, len(theirs))]))


def test_the_config_names_the_end_token(tmp_path):
    theirs = trained(tmp_path)
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "T5TokenizerFast", "eos_token": "<extra_id_0>"})
    converted(theirs).save(str(tmp_path / "tokenizer.json"))
    for name in ("spiece.model", "tokenizer.json"):
        assert open_tokenizer(tmp_path / name).encode("the") == [*theirs.encode("the"), len(theirs) + 99]


def test_special_tokens_may_be_read_as_text(tmp_path):
    theirs, text = trained(tmp_path), "the </s> <extra_id_0>"
    write_json(tmp_path, tokenizer_config={"split_special_tokens": True})
    assert through_gguf(open_tokenizer(tmp_path), tmp_path).encode(text) == [*theirs.encode(text), 1]


# Bytes


def test_byt5_against_transformers(tmp_path):
    theirs = transformers.ByT5Tokenizer(clean_up_tokenization_spaces=True)
    theirs.add_tokens(["Straße"])
    theirs.save_pretrained(tmp_path)
    texts = [*TEXTS, "".join(map(chr, range(0x800)))]
    expected = theirs(texts, add_special_tokens=False).input_ids
    for ours in (open_tokenizer(tmp_path), through_gguf(open_tokenizer(theirs), tmp_path)):
        assert ours.encode_many(texts) == [[*ids, 1] for ids in expected]
        assert_same_text(ours, theirs, expected)


def write_byte_level_bpe(folder):
    core = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", "<extra_id_0>"]
    core.train_from_iterator(texts_of(WORDS, " "), 300, special_tokens=special, show_progress=False)
    core.save_model(str(folder))


@pytest.mark.parametrize("prefix", [False, True])
def test_vocab_json_with_merges_against_transformers(tmp_path, prefix):
    write_byte_level_bpe(tmp_path)
    mask = {"content": "<mask>", "lstrip": True, "normalized": True}
    config = {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": prefix, "clean_up_tokenization_spaces": True}
    config |= {"additional_special_tokens": ["<extra_id_0>", "<n>"]}
    write_json(tmp_path, tokenizer_config=config, special_tokens_map={"mask_token": mask}, added_tokens={"<2de>": 300})
    theirs, texts = transformers.AutoTokenizer.from_pretrained(tmp_path), texts_of([*AWKWARD, " <mask>"])
    for ours in (open_tokenizer(tmp_path / "vocab.json"), through_gguf(open_tokenizer(theirs), tmp_path)):
        assert ours.encode_many(texts) == theirs(texts).input_ids
        cut = truncated(ours, texts, 5)
        assert cut == theirs(texts, truncation=True, max_length=5).input_ids
        assert_same_text(ours, theirs, random_ids(range(302)))


def test_merges_may_have_blank_lines_but_not_only_those(tmp_path):
    write_byte_level_bpe(tmp_path)
    path, texts = tmp_path / "merges.txt", texts_of(AWKWARD)
    wanted = open_tokenizer(tmp_path).encode_many(texts)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert open_tokenizer(tmp_path).encode_many(texts) == wanted
    path.write_text("\n")
    with pytest.raises(ValueError, match="no merges"):
        open_tokenizer(tmp_path)


# Around any vocabulary


def truncated(tokenizer, texts, most):
    reader = InputReader(
        tokenizer,
        SimpleNamespace(vocabulary=10**6, source_vocabulary=10**6, max_tokens=10**6, pad_token=-1, end_tokens=()),
    )
    return [source.ids for source in reader.sources(rows_of(texts, "text", max_tokens=most))]


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_against_transformers(tmp_path, side):
    trained(tmp_path)
    write_json(tmp_path, tokenizer_config={"truncation_side": side})
    theirs, ours = transformers.T5Tokenizer.from_pretrained(tmp_path), through_gguf(open_tokenizer(tmp_path), tmp_path)
    texts = texts_of(WORDS[:8], " ", 30)
    for most in (1, 2, 7):
        cut = truncated(ours, texts, most)
        assert cut == theirs(texts, truncation=True, max_length=most).input_ids


def letters_and_bytes():
    pieces = ["<unk>", "</s>", SPACE, *".,'ntsmvrex", "<0xC3>", "<0xA9>", "<0x41>"]
    core = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(pieces[:2])
    return core


@pytest.mark.parametrize("kind", ["spiece", "json"])
@pytest.mark.parametrize("cleans_up", [False, True])
def test_streamed_pieces_join_to_the_whole_text(tmp_path, kind, cleans_up):
    pieces = ["</s>", *[SPACE] * 4, *".,''ntsvre", "<0xC3>", "<0xA9>", "<0x41>"]
    if kind == "spiece":
        id_of = trained(tmp_path, byte_fallback=True).piece_to_id
    else:
        (core := letters_and_bytes()).save(str(tmp_path / "tokenizer.json"))
        id_of = core.token_to_id
    write_json(tmp_path, tokenizer_config={"clean_up_tokenization_spaces": cleans_up})
    ours, chained = open_tokenizer(tmp_path), [id_of(piece) for piece in f"s{SPACE}n{SPACE}'{SPACE}t"]
    for skip in (True, False):
        for ids in [chained, *random_ids([*map(id_of, pieces), 999], 500)]:
            texts = [*(ours.decode_partial(ids[:end], skip) for end in range(len(ids) + 1)), ours.decode(ids, skip)]
            assert all(later.startswith(text) for text, later in pairwise(texts))
    ids = [id_of(piece) for piece in ("s", SPACE, "e", "t")]
    assert len({ours.decode_partial(ids[:end]) for end in (0, 1, 3)} | {ours.decode(ids)}) == 4
    assert ours.decode(ids) == "s et"


@pytest.mark.parametrize("is_converted", [True, False])
def test_the_unknown_share_counts_text_and_not_ids(tmp_path, is_converted):
    core = converted(trained(tmp_path))
    if not is_converted:
        core.normalizer = normalizers.NFKC()
    ours = open_tokenizer(core)
    for text, share in [("", 0), ("the house <extra_id_0>", 0), ("猫 猫猫", 1), ("the house is: 猫猫猫", 10 / 20)]:
        assert ours.unknown_share(text, ours.encode(text)) == pytest.approx(share)


def test_the_digest_follows_what_changes_ids_or_text(tmp_path):
    count = len(trained(tmp_path / "one"))
    first = open_tokenizer(tmp_path / "one")
    assert first.digest() == through_gguf(first, tmp_path).digest()
    assert first.digest() == open_tokenizer(shutil.copytree(tmp_path / "one", tmp_path / "two")).digest()
    digests = {first.digest()}
    for files in ({"tokenizer_config": {"clean_up_tokenization_spaces": True}}, {"added_tokens": {"{": count + 100}}):
        write_json(tmp_path / "one", **files)
        digests.add(open_tokenizer(tmp_path / "one").digest())
    trained(tmp_path / "one", add_dummy_prefix=False)
    (tmp_path / "one" / "added_tokens.json").unlink()
    assert len(digests | {open_tokenizer(tmp_path / "one").digest()}) == 4


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_encodes_a_batch(tmp_path):
    trained(tmp_path)
    ours = open_tokenizer(tmp_path)
    expected = ours.encode_many(TEXTS * 3)

    def check():
        assert ours.encode_many(TEXTS * 3) == expected

    (child := multiprocessing.get_context("fork").Process(target=check, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0


# In a model


def test_a_model_finds_each_kind(tmp_path):
    folder = copy_of_tiny(tmp_path, config={"tokenizer_class": "ByT5Tokenizer"})
    assert pentode.load(folder, device="cpu").tokenize("AB") == [68, 69, 1]
    write_byte_level_bpe(folder)
    assert pentode.load(folder, device="cpu").tokenize("") == [1, 2]
    theirs = trained(folder)
    assert pentode.load(folder, device="cpu").tokenize("the house") == [*theirs.encode("the house"), 1]
    assert pentode.load(add_word_tokenizer(folder), device="cpu").tokenize("w5") == [5, 2]
    write_json(folder, tokenizer_config={"tokenizer_class": "ByT5Tokenizer"})
    assert pentode.load(folder, device="cpu").tokenize("AB") == [68, 69, 1]


def test_an_encoders_file_may_hold_its_own(tmp_path):
    theirs, held = trained(tmp_path), random_t5(tmp_path).state_dict()
    tensors = {name: x for name, x in held.items() if name.startswith("encoder")}
    spiece = torch.tensor(list(theirs.serialized_model_proto()), dtype=torch.uint8)
    save_file(tensors | {"spiece_model": spiece}, path := tmp_path / "encoder.safetensors")
    assert pentode.load(path, device="cpu").tokenize("the house") == [*theirs.encode("the house"), 1]


# Bad input


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"added_tokens": {"<sep>": 9999}}, "gives '<sep>' the id 9999"),
        ({"added_tokens": {"<sep>": "1"}}, "must give ids to tokens"),
        ({"tokenizer_config": {"extra_ids": -1}}, "extra_ids must be"),
        ({"tokenizer_config": {"truncation_side": "middle"}}, "truncation_side must be"),
        ({"tokenizer_config": {"additional_special_tokens": "<a>"}}, "additional_special_tokens must be a list"),
        ({"tokenizer_config": {"added_tokens_decoder": {"x": {"content": "x"}}}}, "must be ids"),
        ({"special_tokens_map": {"sep_token": {"lstrip": True}}}, "must have text"),
        ({"tokenizer_config": {"tokenizer_class": "AlbertTokenizer"}}, "tokenizer_class AlbertTokenizer"),
        ({"tokenizer_config": {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}, "auto_map"),
        ({"tokenizer": {"model": 3}}, r"tokenizer\.json is truncated or damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, files, words):
    trained(tmp_path)
    write_json(tmp_path, **files)
    with pytest.raises(pentode.PentodeError, match=words) as refusal:
        open_tokenizer(tmp_path)
    assert "\n" not in str(refusal.value)


def test_a_model_without_an_end_token_is_refused(tmp_path):
    trained(tmp_path, eos_id=-1, unk_id=1)
    with pytest.raises(ValueError, match="lacks the end token"):
        open_tokenizer(tmp_path)


def test_damage_ends_in_a_clear_error_or_a_clean_load(tmp_path, capfd):
    trained(tmp_path)
    path, draw, refusals = tmp_path / "spiece.model", random.Random(0), 0
    whole = path.read_bytes()
    for size in [0, 1, 200, len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            open_tokenizer(path)
    for _ in range(200):
        data = bytearray(whole)
        data[draw.randrange(2000)] = draw.randrange(256)  # the pieces, the settings and the root of the rules
        path.write_bytes(data)
        try:
            tokenizer = open_tokenizer(path)
            tokenizer.decode(tokenizer.encode(" ".join(WORDS)))
        except pentode.PentodeError:
            refusals += 1
    assert refusals > 20
    assert not capfd.readouterr().err


# Real checkpoints


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_t5s_own_files(tmp_path, name):
    source = locate(name).folder
    theirs = sentencepiece.SentencePieceProcessor(str(source.require("spiece.model")))
    shutil.copy(source.require("tokenizer.json"), tmp_path)
    whole = open_tokenizer(name)
    for ours in (whole, open_tokenizer(tmp_path), open_tokenizer(source.require("spiece.model"))):
        assert ours.encode("Answer:\n") == [11801, 10, 1]
        assert ours.encode("The <extra_id_0> walks")[:2] == [37, 32099]
        assert_oracle(ours, theirs, texts=texts_of(AWKWARD, count=1000))
    spaced = random_ids([0, 1, 2, 3, 3, 5, 6, 7, 17, 29, 31, 37, 55, 162, 32099, 32127], 1000)
    assert_same_text(whole, transformers.AutoTokenizer.from_pretrained(name), spaced)
    assert whole.decode([416, 215, 3, 5, 3, 3565]) == (
        "next year . despite" if "flan" in name else "next year. despite"
    )
    prompt = "translate Chinese to English: 今天天气很好我们去公园散步吧"
    assert whole.unknown_share(prompt, whole.encode(prompt)) > 0.5


@pytest.mark.hub
def test_robertas_vocab_json_and_merges(tmp_path):
    source = locate("FacebookAI/roberta-base").folder
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(source.require(name), tmp_path)
    ours, theirs = open_tokenizer(tmp_path), tokenizers.Tokenizer.from_file(str(source.require("tokenizer.json")))
    assert ours.encode("def f():") == [0, 9232, 856, 49536, 2]
    assert ours.encode_many(TEXTS) == [theirs.encode(text).ids for text in TEXTS]
