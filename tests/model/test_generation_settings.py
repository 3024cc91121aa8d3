"""A checkpoint's generation settings are the defaults, as in transformers."""

import json
import random
import shutil

import pytest
import torch
import transformers
from support.checkpoints import add_word_tokenizer, ending_t5

import pentode
from pentode.runtime.generation_config import _NEUTRAL, _OTHERS, resolve_options, settings_in
from pentode.runtime.options import checked_options

SOURCES = [[5, 9, 33, 1], [40, 41, 7, 7, 7, 20, 63, 12, 1], [66, 1]]
SPECIAL = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    ending_t5(folder := tmp_path_factory.mktemp("t5"))
    return folder


@pytest.fixture
def saved(plain, tmp_path):
    def saved(settings, filename="generation_config.json"):
        folder = shutil.copytree(plain, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").unlink()
        own = json.loads((folder / filename).read_text()) if filename == "config.json" else SPECIAL
        (folder / filename).write_text(json.dumps(own | settings))
        return folder

    return saved


def ids_of(model, **options):
    return [result.ids for result in model.generate(SOURCES, **options)]


def theirs(folder, **options):
    model = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    rows = [ids for source in SOURCES for ids in model.generate(torch.tensor([source]), **options)[:, 1:].tolist()]
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), None)] for ids in rows]


def written_tokens(folder):
    """Those that the answers have, with one beam and then with several."""
    model = pentode.load(folder, device="cpu")
    written = [
        token for beams in (1, 3) for ids in ids_of(model, num_beams=beams, max_new_tokens=9) for token in ids[1:]
    ]
    return [token for token in dict.fromkeys(written) if token > 1]


@pytest.mark.parametrize("filename", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "no_repeat_ngram_size": 2, "min_length": 9, "max_length": 14},
        {"max_length": 30, "max_new_tokens": 5, "min_length": 20, "min_new_tokens": 2, "repetition_penalty": 1.5},
        {"num_beams": 4, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": True, "max_length": 21},
        {"do_sample": True, "top_k": 1, "min_length": 12, "max_length": 7},
    ],
    ids=["beams", "lengths", "several answers", "sampling"],
)
def test_the_answer_is_transformers_and_a_gguf_keeps_it(saved, plain, tmp_path, device, filename, settings):
    folder = saved(settings, filename)
    model = pentode.load(folder, device=device, dtype="float32")
    model.save(tmp_path / "saved.gguf")
    again = pentode.load(tmp_path / "saved.gguf", device=device, dtype="float32")
    assert ids_of(model) == ids_of(again) == theirs(folder) != ids_of(pentode.load(plain, device="cpu"))


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 4}, {"num_beams": 3, "num_return_sequences": 3}], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_any_end_token_ends_an_answer(saved, plain, tmp_path, run, device, options, count):
    ends = [1, *written_tokens(plain)[:count]]
    folder = saved({"eos_token_id": ends, "max_length": 15})
    results = pentode.load(folder, device=device, dtype="float32").generate(SOURCES, **options)
    assert [result.ids for result in results] == theirs(folder, **options)
    assert [x.finish_reason == "stop" for x in results] == [x.ids[-1] in ends for x in results]
    assert options or any(result.ids[-1] in ends[1:] for result in results)
    run("quantize", folder, tmp_path / "q8.gguf", "--quant", "q8_0")
    quantized = (pentode.load(x, device="cpu", quant="q8_0") for x in (folder, tmp_path / "q8.gguf"))
    assert len({str(ids_of(model, **options)) for model in quantized}) == 1


def test_what_is_not_a_setting(saved, plain):
    wanted = ids_of(pentode.load(plain, device="cpu"), min_new_tokens=25)
    written_out = {"max_length": 20, "min_length": 0, "num_beams": 1, "bad_words_ids": None, "typical_p": 1.0}
    folder = saved(written_out | {"task_specific_params": {"summarization": {"num_beams": 4}}}, "config.json")
    assert ids_of(pentode.load(folder, device="cpu"), min_new_tokens=25) == wanted
    folder = saved({"num_beams": 4, "max_length": 3}, "config.json")
    (folder / "generation_config.json").write_text("{}")
    assert ids_of(pentode.load(folder, device="cpu"), min_new_tokens=25) == wanted


@pytest.mark.parametrize(
    ("settings", "arguments", "wanted"),
    [
        ({"num_beams": 4, "max_length": 9}, {"num_beams": 1}, {"num_beams": 1, "max_new_tokens": 8}),
        ({"num_beams": 4, "top_k": 3}, {"num_beams": None, "top_k": None}, {"num_beams": 4, "top_k": 0}),
        ({"min_length": 57}, {"max_new_tokens": 10}, {"min_new_tokens": 10, "max_new_tokens": 10}),
        ({"max_length": 9}, {"min_new_tokens": 30}, {"min_new_tokens": 30, "max_new_tokens": 30}),
        ({"min_length": 301}, {}, {"min_new_tokens": 300, "max_new_tokens": 300}),
        ({"max_length": 10**6}, {}, {"max_new_tokens": 16384}),
        ({"num_beams": 4, "num_return_sequences": 4}, {"num_beams": 2}, {"num_return_sequences": 2}),
        ({"do_sample": True, "num_return_sequences": 4}, {"do_sample": False}, {"num_return_sequences": 1}),
        ({"num_beams": 2}, {"num_return_sequences": 5}, {"num_beams": 5}),
        ({"do_sample": True}, {"temperature": 0}, {"do_sample": False}),
        ({"temperature": 0.0}, {"do_sample": True}, {"temperature": 1}),
        ({"num_beams": "many", "max_length": "long"}, {"num_beams": 2, "max_new_tokens": 3}, {"num_beams": 2}),
        ({"max_new_tokens": 5, "min_length": 30}, {"max_length": 9}, {"max_new_tokens": 8, "min_new_tokens": 8}),
        (
            {"min_length": 56, "no_repeat_ngram_size": 1},
            {"choices": ["a"]},
            {"min_new_tokens": 0, "no_repeat_ngram_size": 0},
        ),
        (
            {"bad_words_ids": [[5]], "prefix": "summarize: "},
            {"bad_words_ids": []},
            {"bad_words_ids": (), "prefix": None},
        ),
        ({"typical_p": 0.1, "num_beam_groups": 2}, {}, {"do_sample": False}),
    ],
    ids=str,
)
def test_a_setting_yields_to_an_argument(settings, arguments, wanted):
    options = resolve_options(settings, checked_options(arguments))
    assert {name: getattr(options, name) for name in wanted} == wanted


def test_sound_settings_never_refuse_sound_arguments():
    draw = random.Random(0)
    choices = {
        "max_new_tokens": [3, 300],
        "min_new_tokens": [2, 40],
        "num_beams": [1, 2, 5],
        "do_sample": [True, False],
    }
    choices |= {"num_return_sequences": [1, 2, 4], "temperature": [0, 0.5]}

    def sound():
        while True:
            values = {name: draw.choice(x) for name, x in choices.items() if draw.random() < 0.4}
            try:
                return resolve_options({}, values) and values
            except pentode.PentodeError:
                continue

    for _ in range(3000):
        settings, arguments = settings_in(sound()), sound()
        options = resolve_options(settings, arguments)
        assert {name: getattr(options, name) for name in arguments} == arguments


def test_a_stream_inherits_all_but_the_beams(saved):
    model = pentode.load(
        add_word_tokenizer(saved({"num_beams": 4, "num_return_sequences": 2, "min_length": 9, "max_length": 9}), 70)
    )
    (wanted,) = model.generate([SOURCES[0]], num_beams=1)
    assert ("".join(model.stream(SOURCES[0])), len(wanted.ids)) == (wanted.text, 8)


@pytest.mark.parametrize(
    "settings",
    [
        {"guidance_scale": 1.5},
        {"bad_words_ids": [5]},
        {"typical_p": 0.5, "do_sample": True},
        {"num_beam_groups": 2, "num_beams": 2},
        {"num_beams": 1000},
        {"max_length": "long"},
        {"num_return_sequences": 2},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_named_with_its_cure(saved, plain, tmp_path, settings):
    model = pentode.load(folder := saved(settings), device="cpu")
    model.save(tmp_path / "saved.gguf")
    for source in (folder, tmp_path / "saved.gguf"):
        with pytest.raises(pentode.PentodeError, match=f"{next(iter(settings))}.*generation_config="):
            pentode.load(source, device="cpu").generate(SOURCES)
        cured = pentode.load(source, device="cpu", generation_config={"max_length": 4})
        assert ids_of(cured) == theirs(plain, max_length=4)
    assert len(model.score(SOURCES, SOURCES)) == 3


def test_replaced_settings_keep_the_special_ids_that_they_omit(saved, plain):
    first = ids_of(pentode.load(plain, device="cpu"))[0][0]
    folder = saved({"eos_token_id": [first, 1], "num_beams": 4})
    assert ids_of(pentode.load(folder, device="cpu", generation_config={}))[0] == [first]
    replaced = pentode.load(folder, device="cpu", generation_config={"eos_token_id": 1, "max_new_tokens": 9})
    assert ids_of(replaced) == theirs(plain, max_new_tokens=9)
    with pytest.raises(ValueError, match="no setting 'num_beam'"):
        pentode.load(folder, generation_config={"num_beam": 2})


def test_every_setting_of_the_installed_transformers_is_known():
    names = transformers.GenerationConfig().to_dict().keys() - _NEUTRAL
    assert not [name for name in names if not name.startswith(_OTHERS)]
