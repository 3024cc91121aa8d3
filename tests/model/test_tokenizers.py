import io
import json
import random

import pytest
import sentencepiece
import torch
from safetensors.torch import save_file
from support.checkpoints import copy_of_tiny, random_t5

import pentode
from pentode.files.source import open_source
from pentode.files.tokenizer import open_tokenizer

WORDS = ["the", "house", "is", "Wonderful", "naïve", "ﬁne", "①", "12.5%", "猫", "🙂", "e\u0301", "Straße", "a-b"]
AWKWARD = [*WORDS, " ", " ", "  ", "\n", "\t", "\u00a0", "\u200b", "\x00", "<extra_id_0>", "<extra_id_99>", "</s>", "<"]


def texts_of(parts, joint="", count=300):
    draw = random.Random(0)
    return [joint.join(draw.choices(parts, k=draw.randint(0, 12))) for _ in range(count)]


def trained(folder, **settings):
    """Write a spiece.model with T5's special ids, and return SentencePiece's own reader of it."""
    data, ids = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts_of(WORDS[:8], " ")),
        model_writer=data,
        **{"vocab_size": 320, "hard_vocab_limit": False, "minloglevel": 2} | ids | settings,
    )
    (folder / "spiece.model").write_bytes(data.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())


@pytest.mark.hub
def test_flan_t5s_spiece_model_gives_the_ids_of_its_tokenizer_json():
    source = open_source("google/flan-t5-base")
    built, own = (open_tokenizer(source.require(name)) for name in ("spiece.model", "tokenizer.json"))
    for text in texts_of(AWKWARD, count=3000):
        assert built.encode(text) == own.encode(text)
        assert built.decode(own.encode(text)) == own.decode(own.encode(text))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"byte_fallback": True},
        {"split_by_whitespace": False},
        {"add_dummy_prefix": False},
        {"normalization_rule_name": "identity"},
    ],
    ids=str,
)
def test_against_sentencepiece(tmp_path, settings):
    theirs, ours = trained(tmp_path, **settings), open_tokenizer(tmp_path)
    for text in texts_of(WORDS, " "):
        assert ours.encode(text) == [*(ids := theirs.encode(text)), 1]
        assert 2 in ids or ours.decode(ids) == theirs.decode(ids)


def test_sentinels_and_added_tokens(tmp_path):
    count = len(trained(tmp_path))
    assert open_tokenizer(tmp_path).encode("<extra_id_0><extra_id_99>") == [count + 99, count, 1]
    described = {str(count + 3): {"content": "<sep>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 2, "added_tokens_decoder": described}))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<sep>": count + 3, "{": count + 2, "<extra_id_1>": count}))
    tokenizer = open_tokenizer(tmp_path / "spiece.model")
    assert tokenizer.encode("<extra_id_0><sep>") == [count + 1, count + 3, 1]
    assert tokenizer.decode(range(count, count + 4)) == "{"
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<sep>": count + 9}))
    with pytest.raises(ValueError, match="gives '<sep>' the id"):
        open_tokenizer(tmp_path)


def test_sentinels_among_the_pieces_are_not_added_again(tmp_path):
    theirs = trained(tmp_path, user_defined_symbols=["<extra_id_0>"])
    assert open_tokenizer(tmp_path).encode("<extra_id_0>") == [theirs.piece_to_id("<extra_id_0>"), 1]


def test_bytes_against_transformers(tmp_path):
    import transformers

    theirs = transformers.ByT5Tokenizer()
    theirs.add_tokens(["Straße"])
    theirs.save_pretrained(tmp_path)
    ours = open_tokenizer(tmp_path)
    for text in [*texts_of(AWKWARD), "".join(map(chr, range(0x800)))]:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text) == [*ids, 1]
        assert 384 in ids or ours.decode(ids) == theirs.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    assert ours.decode(ours.encode("aStraße é")) == "aStraße é"


def test_a_model_finds_either(tmp_path):
    folder = copy_of_tiny(tmp_path, config={"tokenizer_class": "ByT5Tokenizer"})
    assert pentode.load(folder, device="cpu").tokenize("AB") == [68, 69, 1]
    theirs = trained(folder)
    assert pentode.load(folder, device="cpu").tokenize("the house") == [*theirs.encode("the house"), 1]


def test_an_encoders_file_may_hold_its_own(tmp_path):
    theirs, held = trained(tmp_path), random_t5(tmp_path).state_dict()
    tensors = {name: x for name, x in held.items() if name.startswith("encoder")}
    spiece = torch.tensor(list(theirs.serialized_model_proto()), dtype=torch.uint8)
    save_file(tensors | {"spiece_model": spiece}, path := tmp_path / "encoder.safetensors")
    assert pentode.load(path, device="cpu").tokenize("the house") == [*theirs.encode("the house"), 1]


@pytest.mark.parametrize(("settings", "words"), [({"eos_id": -1, "unk_id": 1}, "lacks")])
def test_other_kinds_are_refused(tmp_path, settings, words):
    trained(tmp_path, **settings)
    with pytest.raises(ValueError, match=words):
        open_tokenizer(tmp_path)


def test_damage_ends_in_a_clear_error_or_a_clean_load(tmp_path):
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
            assert len(open_tokenizer(path).encode(" ".join(WORDS))) > 1
        except pentode.PentodeError:
            refusals += 1
    assert refusals > 20
