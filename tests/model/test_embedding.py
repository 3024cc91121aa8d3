"""`Model.embed`, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as models
from support.checkpoints import add_word_tokenizer, random_t5
from support.rig import assert_close

import pentode

TEXTS = ["w5 w6 w7", "w9", " ".join(f"w{i}" for i in range(10, 40)), "w30 w31 w3 w4 w60"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    random_t5(folder := tmp_path_factory.mktemp("base"), eos_token_id=2, pad_token_id=1)
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "model_max_length": 512}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return add_word_tokenizer(folder, 70)


def saved(base, folder, pooling=None, layers=(), max_seq_length=None, **settings):
    torch.manual_seed(0)
    modules = [
        models.Transformer(str(base), max_seq_length=max_seq_length),
        models.Pooling(64, **pooling or {}),
        *layers,
    ]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def theirs(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True, **options)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


PROMPTED = {"prompts": {"query": "w50 w51 "}, "default_prompt_name": "query"}
FORMS = {
    "as sentence-t5": lambda: {
        "layers": [models.Dense(64, 48, False, torch.nn.Identity()), models.Normalize()],
        "max_seq_length": 12,
    },
    "every pooling": lambda: {"pooling": {"pooling_mode": models.Pooling.POOLING_MODES[::-1]}},
    "every layer": lambda: {
        "layers": [models.Dropout(0.5), models.Dense(64, 20), models.LayerNorm(20), models.Normalize()],
        "truncate_dim": 9,
    },
    "a prompt": lambda: PROMPTED | {"max_seq_length": 6},
    "a prompt that is not pooled": lambda: (
        PROMPTED | {"pooling": {"pooling_mode": models.Pooling.POOLING_MODES, "include_prompt": False}}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_vectors_are_the_librarys_and_a_gguf_keeps_them(base, tmp_path, device, form):
    folder = saved(base, tmp_path / "model", **FORMS[form]())
    pentode.load(folder, device="cpu").save(tmp_path / "saved.gguf")
    for source in (folder, tmp_path / "saved.gguf"):
        model = pentode.load(source, device=device, dtype="float32")
        assert_close(model.embed(TEXTS).cpu(), theirs(folder), 2e-5)
    assert_close(model.embed(TEXTS, normalize=True).cpu(), theirs(folder, normalize_embeddings=True), 2e-5)


def test_files_as_early_releases_wrote_them(base, tmp_path, caplog):
    folder = saved(base, tmp_path, layers=[models.Dense(128, 8)], pooling={"pooling_mode": ("cls", "mean")})
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags | {"word_embedding_dimension": 64}))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 5, "do_lower_case": True}))
    (folder / "0_Transformer").mkdir()
    for path in [x for x in folder.glob("*.*") if x.name not in ("modules.json", "config_sentence_transformers.json")]:
        shutil.move(path, folder / "0_Transformer")
    listed = json.loads((folder / "modules.json").read_text())
    listed = [
        x | {"type": f"sentence_transformers.models.{x['type'].split('.')[-1]}", "path": x["path"] or "0_Transformer"}
        for x in listed
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    texts = [text.upper() for text in TEXTS]
    assert_close(pentode.load(folder, device="cpu").embed(texts), theirs(folder, texts), 2e-5)
    assert "2 of 4 inputs were cut" in caplog.text


def test_the_modules_follow_a_gguf_that_lies_among_them(base, tmp_path):
    wanted = theirs(saved(base, tmp_path, layers=[models.Dense(64, 8)]))
    pentode.load(base, device="cpu").save(tmp_path / "plain.gguf")
    (tmp_path / "model.safetensors").unlink()
    assert_close(pentode.load(tmp_path, device="cpu").embed(TEXTS), wanted, 2e-5)


def test_arguments_replace_the_pooling_and_the_normalizing(base, tmp_path):
    dense = models.Dense(64, 8)
    model = pentode.load(saved(base, tmp_path / "a", layers=[dense, models.Normalize()]), device="cpu")
    wanted = theirs(saved(base, tmp_path / "b", {"pooling_mode": "cls"}, [dense]))
    assert_close(model.embed(TEXTS, pooling="first", normalize=False), wanted, 2e-5)
    assert model.embed([]).shape == (0, 8)
    with pytest.raises(ValueError, match="unknown pooling 'median'"):
        model.embed(TEXTS, pooling="median")


def test_with_no_modules_it_is_the_mean(base):
    model = pentode.load(base, device="cpu")
    wanted = torch.stack([model.encode(text)[0].mean(0) for text in TEXTS[:2]])
    assert_close(model.embed(TEXTS[:2]), wanted, 1e-6)
    assert_close(model.embed(torch.tensor([[5, 6, 7, 2], [1, 9, 2, 1]])), wanted, 1e-6)


@pytest.mark.parametrize(
    ("filename", "fields", "said"),
    [
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "do not fit together"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("modules.json", {"type": "custom.Pooling"}, "custom.Pooling"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(base, tmp_path, filename, fields, said):
    path = saved(base, tmp_path, layers=[models.Dense(64, 8)]) / filename
    if filename == "modules.json":
        first, second, third = json.loads(path.read_text())
        path.write_text(json.dumps([first, second | fields, third]))
    else:
        edit(path, **fields)
    model = pentode.load(tmp_path, device="cpu")
    assert model.encode(TEXTS).isfinite().all()
    with pytest.raises(pentode.PentodeError, match=said):
        model.embed(TEXTS)


@pytest.mark.parametrize("flags", [["--normalize"], ["--pooling", "mean"]], ids=str)
def test_the_command(base, tmp_path, run, flags):
    folder = saved(base, tmp_path / "model", **FORMS["as sentence-t5"]())
    status, _, said = run("encode", folder, *TEXTS, "--output", tmp_path / "vectors.npy", "--device", "cpu", *flags)
    assert (status, "1 " in said and "cut" in said) == (0, True)
    assert_close(torch.from_numpy(np.load(tmp_path / "vectors.npy")), theirs(folder), 2e-5)


def test_texts_as_arguments_get_the_models_own_vectors(base, tmp_path, run):
    folder = saved(base, tmp_path / "model", **FORMS["as sentence-t5"]())
    assert run("encode", folder, *TEXTS, "--output", tmp_path / "vectors.npy", "--device", "cpu")[0] == 0
    assert_close(torch.from_numpy(np.load(tmp_path / "vectors.npy")), theirs(folder), 2e-5)


@pytest.mark.hub
def test_sentence_t5():
    name, texts = "sentence-transformers/sentence-t5-base", ["A valve glows.\n", " Zwei  Häuser", "and so on, " * 90]
    wanted = SentenceTransformer(name, device="cpu").float().encode(texts, convert_to_tensor=True)
    assert_close(pentode.load(name, device="cpu").embed(texts), wanted, 1e-4)
