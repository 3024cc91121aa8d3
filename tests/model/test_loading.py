import json
import os
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import GOLDEN, TINY, add_word_tokenizer, copy_of_tiny, random_t5
from support.rig import assert_close

import pentode

SOURCE, TARGET = [7, 50, 31, 2], [9, 10, 2]


def logits_of(folder):
    return pentode.load(folder, device="cpu").logits(SOURCE, TARGET)


def refusal(folder, **options):
    with pytest.raises(pentode.PentodeError) as caught:
        pentode.load(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def reshard(folder, filename, save):
    tensors = load_file(TINY / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"part-{index % 3}-{filename}" for index, name in enumerate(tensors)}
    for home in set(homes.values()):
        save({name: tensors[name].clone() for name in tensors if homes[name] == home}, folder / home)
    (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize(("filename", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards(tmp_path, filename, save):
    folder = reshard(copy_of_tiny(tmp_path), filename, save)
    assert torch.equal(logits_of(folder), logits_of(TINY))
    (folder / f"part-1-{filename}").unlink()
    assert f"has no part-1-{filename}" in refusal(folder)


def test_a_shard_must_lie_beside_its_index(tmp_path):
    folder = reshard(copy_of_tiny(tmp_path), "model.safetensors", save_file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"shared.weight": "../other"}}))
    assert "files beside it" in refusal(folder)


def test_pytorch_files_from_before_the_zip_format(tmp_path):
    folder = copy_of_tiny(tmp_path)
    (folder / "model.safetensors").unlink()
    tensors = {name: tensor.clone() for name, tensor in load_file(TINY / "model.safetensors").items()}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert torch.equal(logits_of(folder), logits_of(TINY))


def test_a_pickle_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = copy_of_tiny(tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save({"shared.weight": MakesAFolder()}, folder / "pytorch_model.bin")
    assert "holds more than weights" in refusal(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("config", "edit"),
    [
        (None, lambda t: t.update({"shared.weight": t.pop("decoder.embed_tokens.weight")})),
        (None, lambda t: t.update({name: tensor.double() for name, tensor in t.items()})),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, None),
        ({"tie_word_embeddings": True, "model_type": "umt5", "transformers_version": "5.17.0"}, None),
        ({"pad_token_id": -1}, None),
        ({"feed_forward_proj": "gelu"}, None),
        ({"dense_act_fn": None, "model_type": None, "relative_attention_max_distance": None}, None),
    ],
    ids=[
        "embedding alias",
        "float64",
        "saved by transformers 5",
        "its UMT5",
        "no pad",
        "fields that disagree",
        "absent fields",
    ],
)
def test_other_ways_to_say_the_same_model(tmp_path, config, edit):
    assert torch.equal(logits_of(copy_of_tiny(tmp_path, config, edit)), logits_of(TINY))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    folder = add_word_tokenizer(copy_of_tiny(tmp_path))
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert pentode.load(folder, device="cpu").tokenize("w7 w50 w31") == SOURCE
    assert torch.equal(logits_of(folder), logits_of(TINY))


def test_the_generation_config_has_the_last_word_on_special_ids(tmp_path):
    first = pentode.load(TINY, device="cpu").generate([SOURCE], max_new_tokens=3)[0].ids[0]
    folder = copy_of_tiny(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))
    (result,) = pentode.load(folder, device="cpu").generate([SOURCE])
    assert (result.ids, result.finish_reason) == ([first], "stop")


def test_a_lost_head_is_noticed(tmp_path, caplog):
    config = {"tie_word_embeddings": True, "scale_decoder_outputs": False}
    pentode.load(copy_of_tiny(tmp_path, config, edit=lambda tensors: tensors.pop("lm_head.weight")), device="cpu")
    assert "its own head is lost" in caplog.text


@pytest.mark.parametrize("own", [["encoder"], ["decoder"], ["encoder", "decoder"]], ids=str)
def test_a_stack_may_have_an_embedding_of_its_own(tmp_path, own):
    model = random_t5(tmp_path)
    for stack in own:
        getattr(model, stack).embed_tokens.weight = torch.nn.Parameter(torch.randn(70, 64), requires_grad=False)
    model.save_pretrained(tmp_path)
    wanted = model(torch.tensor([SOURCE]), labels=torch.tensor([TARGET])).logits[0]
    assert_close(logits_of(tmp_path), wanted, 2e-5)


@pytest.mark.parametrize("filename", ["model.fp16.safetensors", "named.safetensors"])
def test_weights_under_another_name(tmp_path, filename):
    folder = copy_of_tiny(tmp_path, {"transformers_weights": filename if "named" in filename else None})
    (folder / "model.safetensors").rename(folder / filename)
    assert torch.equal(logits_of(folder), logits_of(TINY))


def test_a_broken_link_is_not_an_absent_file(tmp_path):
    folder = copy_of_tiny(tmp_path)
    (folder / "generation_config.json").symlink_to(tmp_path / "blob")
    assert "generation_config.json is a link to a file that is missing" in refusal(folder)


def test_many_missing_tensors_make_a_short_error(tmp_path):
    message = refusal(copy_of_tiny(tmp_path, {"num_layers": 1024}))
    assert (len(message) < 1000, "and 9,193 more" in message) == (True, True)


def test_an_encoder_alone(tmp_path):
    def drop_decoder(tensors):
        tensors["encoder.embed_tokens.weight"] = tensors["decoder.embed_tokens.weight"]
        for name in [name for name in tensors if name.startswith(("decoder.", "lm_head"))]:
            del tensors[name]

    model = pentode.load(copy_of_tiny(tmp_path, edit=drop_decoder), device="cpu")
    assert torch.equal(model.encode([SOURCE]), pentode.load(TINY, device="cpu").encode([SOURCE]))
    with pytest.raises(ValueError, match="only an encoder"):
        model.generate([SOURCE])


def test_every_faulty_tensor_is_named_at_once(tmp_path):
    missing = ["lm_head.weight", "encoder.block.1.layer.0.SelfAttention.k.weight"]
    misshapen, integer = "decoder.block.0.layer.2.DenseReluDense.wo.weight", "encoder.final_layer_norm.weight"

    def spoil(tensors):
        for name in missing:
            del tensors[name]
        tensors[misshapen], tensors[integer] = tensors[misshapen][:, :5], tensors[integer].to(torch.int8)
        tensors["encoder.scale_weight"] = torch.ones(1)

    message = refusal(copy_of_tiny(tmp_path, edit=spoil))
    for part in (*missing, f"{misshapen} is [32, 5] and should be [32, 64]", f"{integer} is int8", "scale_weight"):
        assert part in message


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "bert"}, "'bert', and Pentode runs"),
        ({"model_type": "longt5"}, "'longt5', and Pentode runs"),
        ({"architectures": ["ChronosBoltModelForForecasting"]}, "ChronosBolt"),
        ({"model_type": None, "architectures": None}, "does not say what model it is"),
        ({"num_layers": 1}, "Unexpected: encoder.block.1."),
        ({"num_layers": 10**9}, "num_layers must be"),
        ({"d_model": "32"}, "d_model must be"),
        ({"eos_token_id": 96}, "eos_token_id must be an integer from 0 to 95"),
        ({"dense_act_fn": "mish"}, "'mish'"),
        ({"relative_attention_max_distance": 3}, "do not fit together"),
    ],
    ids=str,
)
def test_bad_configs(tmp_path, config, said):
    assert said in refusal(copy_of_tiny(tmp_path, config))


@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_truncated_files(tmp_path, filename, share):
    original = GOLDEN / "old-relu-tied" if filename.endswith(".bin") else TINY
    folder = add_word_tokenizer(shutil.copytree(original, tmp_path / "model"))
    os.truncate(folder / filename, int(share * (folder / filename).stat().st_size))
    assert filename in refusal(folder)


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json"])
def test_a_mutated_header_loads_or_is_refused(tmp_path, filename):
    folder, draw, refused = copy_of_tiny(tmp_path), random.Random(0), 0
    original = (folder / filename).read_bytes()
    for _ in range(150):
        data = bytearray(original)
        data[draw.randrange(min(len(data), 5000))] = draw.choice(b'0123456789-.,"[]\xff')
        (folder / filename).unlink()
        (folder / filename).write_bytes(data)
        try:
            pentode.load(folder, device="cpu")
        except pentode.PentodeError:
            refused += 1
    assert refused > 50


def test_missing_models(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        pentode.load(tmp_path / "absent")
    assert "has no config.json" in refusal(tmp_path)
    assert "is no GGUF" in refusal(TINY / "config.json")
    assert "is empty" in refusal("")
    shutil.copy(TINY / "config.json", tmp_path)
    assert "has no weights" in refusal(tmp_path)


def test_an_unreachable_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "is not a folder, and the Hugging Face hub did not give" in refusal("pentode-tests/absent")


def test_a_downloaded_model_needs_no_hub(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--pentode-tests--tiny", "0" * 40
    snapshot = shutil.copytree(TINY, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert torch.equal(logits_of("pentode-tests/tiny"), logits_of(TINY))
    (snapshot / "model.safetensors").unlink()
    assert "the hub cannot be reached" in refusal("pentode-tests/tiny")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"quant": "q3"}, "choose q4_0 or q8_0"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"dtype": "half-ish"}, "unknown dtype"),
        ({"device": "abacus"}, "no device called 'abacus'"),
        ({"device": "cuda:63"}, "no device 'cuda:63'"),
        ({"device": "meta"}, "no device 'meta'"),
        ({"tokenizer": TINY}, "has no tokenizer.json"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(options, said):
    assert said in refusal(TINY, **options)


@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0"])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_damaged_weights_are_an_error_and_not_an_answer(tmp_path, device, quant, num_beams):
    def poison(tensors):
        tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"][3, 5] = torch.nan

    model = pentode.load(copy_of_tiny(tmp_path, edit=poison), device=device, quant=quant)
    with pytest.raises(ValueError, match="produced NaN"):
        model.generate([SOURCE], max_new_tokens=4, num_beams=num_beams)
    with pytest.raises(ValueError, match="produced NaN"):
        model.score([SOURCE], [TARGET])
    for call in (model.encode, model.embed, lambda sources: model.logits(sources[0], TARGET)):
        with pytest.raises(ValueError, match="produced NaN"):
            call([SOURCE])
    with pytest.raises(ValueError, match=r"wo\.weight holds NaN"):
        model.save(tmp_path / "saved.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
