"""Models on the hub, against a mock of it."""

import json
import shutil
import threading

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support.checkpoints import TINY, add_word_tokenizer, copy_of_tiny
from support.hub import serving

import pentode

NAME, SOURCE = "tests/tiny", [7, 50, 31, 2]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def version(tmp_path, number):
    """Each has other weights, and answers with `number` tokens."""
    folder = copy_of_tiny(tmp_path / str(number), edit=lambda tensors: tensors["lm_head.weight"].mul_(number))
    (folder / "generation_config.json").write_text(json.dumps({"min_new_tokens": number, "max_new_tokens": number}))
    return folder


def answer(source, **options):
    return pentode.load(source, device="cpu", **options).generate([SOURCE])


def test_a_push_is_seen_and_a_revision_is_kept(hub, tmp_path):
    first, second = version(tmp_path, 1), version(tmp_path, 2)
    commit = hub.push(NAME, first)
    hub.push(NAME, first, "refs/pr/1")
    assert answer(NAME) == answer(first)
    hub.push(NAME, second)
    assert answer(NAME) == answer(second) != answer(first)
    assert answer(NAME, revision="refs/pr/1") == answer(first)
    hub.requests.clear()
    assert answer(NAME, revision=commit) == answer(first)
    assert not hub.requests
    with pytest.raises(FileNotFoundError, match="has no revision 'v9'"):
        answer(NAME, revision="v9")
    with pytest.raises(ValueError, match="is on this machine"):
        answer(first, revision="main")


@pytest.mark.parametrize("lists", [True, False], ids=["the hub", "a mirror with no listings"])
def test_a_push_in_the_middle_of_a_load_mixes_nothing(hub, tmp_path, lists):
    first, second = version(tmp_path, 1), version(tmp_path, 2)
    hub.push(NAME, first)

    def interfere(path):
        if "generation_config" in path:
            hub.push(NAME, second)
        return None if lists or "/api/" not in path else 404

    hub.interfere = interfere
    assert answer(NAME) == answer(first)
    assert answer(NAME) == answer(second)


@pytest.mark.parametrize("lists", [True, False], ids=["with listings", "with none"])
@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_deny_what_is_absent(hub, tmp_path, status, lists):
    hub.push(NAME, folder := version(tmp_path, 3))
    hub.interfere = lambda path: (
        None if ("/api/" in path and lists) or (folder / path.split("/")[-1]).exists() else status
    )
    assert answer(NAME) == answer(folder)


@pytest.mark.parametrize("status", [403, 404, 500])
def test_a_failure_is_not_an_absence(hub, tmp_path, status):
    hub.push(NAME, folder := version(tmp_path, 3))
    hf_hub_download(NAME, "model.safetensors")
    for failing in ("generation_config", ""):  # the second is an outage, after which the listing is remembered
        hub.interfere = lambda path, failing=failing: (status if failing else 503) if failing in path else None
        with pytest.raises(FileNotFoundError, match=r"did not give its generation_config\.json"):
            answer(NAME)
    hub.interfere = lambda path: None
    assert answer(NAME) == answer(folder)


@pytest.mark.parametrize("status", [429, 503, None], ids=["busy", "down", "silent"])
@pytest.mark.parametrize("by_pentode", [True, False], ids=["cached by Pentode", "by another client"])
def test_an_outage_costs_one_request(hub, tmp_path, monkeypatch, caplog, status, by_pentode):
    hub.push(NAME, folder := version(tmp_path, 3))
    answer(NAME) if by_pentode else [hf_hub_download(NAME, path.name) for path in folder.iterdir()]
    hub.requests.clear()
    monkeypatch.setattr("pentode.runtime.files.hub._SECONDS_IF_CACHED", 0.05)
    over = threading.Event()
    hub.interfere = lambda path: status or (over.wait(20) and 503)
    try:
        assert answer(NAME) == answer(folder)
    finally:
        over.set()
    assert len(hub.requests) == 1
    assert "The hub cannot be reached" in caplog.text


def test_other_clients_find_the_download_offline(hub, tmp_path):
    commit = hub.push(NAME, version(tmp_path, 3))
    answer(NAME)
    assert commit in hf_hub_download(NAME, "model.safetensors", local_files_only=True)


def test_weights_are_not_downloaded_twice(hub, tmp_path):
    folder = version(tmp_path, 3)
    torch.save(
        {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}, folder / "pytorch_model.bin"
    )
    hub.push(NAME, folder)
    hf_hub_download(NAME, "pytorch_model.bin")
    for _ in ("at that commit", "at a later one"):
        assert answer(NAME) == answer(folder)
        (folder / "README.md").write_text("A new line")
        hub.push(NAME, folder)
    assert [name for name in hub.fetched() if not name.endswith(".json")] == ["pytorch_model.bin"]


def test_folders_and_files_inside_a_repository(hub, tmp_path):
    whole, folder = tmp_path / "whole", add_word_tokenizer(version(tmp_path, 3))
    shutil.copytree(folder, whole / "runs" / "best")
    pentode.load(folder, device="cpu").save(whole / "f32.gguf")
    hub.push(NAME, whole)
    for name in ("/runs/best", "/runs/best/", "/runs/best/model.safetensors", "/f32.gguf", ""):
        assert answer(NAME + name) == answer(folder)
    assert pentode.load(TINY, device="cpu", tokenizer=f"{NAME}/runs/best/tokenizer.json").tokenize("w5") == [5, 2]

    pentode.load(folder, device="cpu", quant="q8_0").save(whole / "q8.gguf")
    hub.push(NAME, whole)
    for name in (NAME, whole):
        with pytest.raises(ValueError, match=r"2 GGUF files.*f32\.gguf, q8\.gguf"):
            answer(name)
    assert "q8.gguf" not in hub.fetched()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("tests/absent", "check the name"),
        ("tests/absent/model.gguf", "there is no folder or plain file tests/absent/model.gguf"),
        (f"{NAME}/absent.gguf", "has no absent.gguf"),
        (f"{NAME}/absent", "has no config.json in absent"),
        (f"{NAME}/../other", "is not a folder inside"),
    ],
)
def test_wrong_names(hub, tmp_path, name, said):
    hub.push(NAME, version(tmp_path, 3))
    with pytest.raises(pentode.PentodeError, match=said):
        answer(name)
