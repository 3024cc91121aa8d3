import json
import pickle
import shutil

import numpy as np
import pytest
from support.checkpoints import copy_of_tiny
from support.hub import serving
from support.jobs import texts

import pentode


def test_datasets_maps_it(tiny, model):
    import datasets  # here, so that only the worker that runs this pays for it

    options = {"do_sample": True, "seed": 3, "max_new_tokens": 5}
    answer = pentode.BatchMap(tiny, column="Text", template="w4 {}", device="cpu", **options)
    rows = datasets.Dataset.from_dict({"text": [*texts(20), None], "id": range(21)})
    mapped = rows.map(answer, batched=True, batch_size=8, with_indices=True).to_dict()
    wanted = model.generate([f"w4 {text}" for text in texts(20)], **options)
    assert (mapped["id"], mapped["output"]) == (list(range(21)), [*(x.text for x in wanted), ""])
    assert mapped["output_error"] == [""] * 20 + ["there is no text in 'Text'"]


def test_it_pickles_without_its_model_and_draws_by_text(tiny):
    pickle.dumps(pentode.BatchMap("/no/such/folder"))
    answer = pentode.BatchMap(tiny, device="cpu", do_sample=True, seed=1, max_new_tokens=5)
    forwards = answer({"text": texts(6)})["output"]
    assert pickle.loads(pickle.dumps(answer))({"text": texts(6)[::-1]})["output"] == forwards[::-1]


def test_with_no_seed_equal_texts_draw_apart(tiny):
    answer = pentode.BatchMap(tiny, device="cpu", do_sample=True, max_new_tokens=5)
    assert len(set(answer({"text": ["w5"] * 12})["output"])) > 1


def test_an_odd_cell_costs_only_its_row(tiny):
    import pandas as pd

    errors = pentode.BatchMap(tiny, "encode", device="cpu")({"text": [np.arange(2), pd.NA, "w5"]})["embedding_error"]
    assert errors == ["'text' holds a ndarray value, not text", "there is no text in 'text'", ""]


def test_arrays_and_frames_come_back_as_they_went(tiny, model):
    import pandas as pd

    encode = pentode.BatchMap(tiny, "encode", device="cpu")
    vectors = encode({"text": np.array(["w5", "w6 w7"])})["embedding"]
    np.testing.assert_allclose(vectors[1], model.encode("w6 w7")[0].mean(0), atol=1e-5)
    assert encode({"text": np.array([], object)})["embedding"].shape == (0, 32)

    frame = pd.DataFrame({"text": pd.array(["w5", pd.NA], "string"), "answer": ["w6", "w7"]}, index=[7, 3])
    (scored,) = pentode.BatchMap(tiny, "score", target_column="answer", device="cpu")(iter([frame]))
    np.testing.assert_allclose(scored["score"], [float(model.score("w5", "w6")[0].sum()), np.nan], rtol=1e-5)
    np.testing.assert_allclose(encode(frame)["embedding"][7], vectors[0], atol=1e-5)
    assert list(frame) == ["text", "answer"]


@pytest.mark.parametrize(
    ("options", "batch", "cause"),
    [
        ({"task": "translate"}, {}, "unknown task"),
        ({"beams": 2}, {}, "no option beams"),
        ({"task": "score"}, {}, "one kind of target"),
        ({"column": "body", "template": "{text}"}, {}, "does not use the column"),
        ({}, {"body": ["w5"]}, "no column 'text'"),
        ({}, {"text": "w5"}, "batched=True"),
        ({}, {"text": ["w5"], "output": [""]}, "another output_column"),
        ({}, ["w5"], "dict of columns"),
    ],
)
def test_mistakes(tiny, options, batch, cause):
    with pytest.raises(pentode.PentodeError, match=cause):
        pentode.BatchMap(tiny, **options)(batch)


def test_a_replaced_model_is_seen(tiny, tmp_path):
    import datasets

    folder = shutil.copytree(tiny, tmp_path / "model")
    datasets.Dataset.from_dict({"text": texts(3)}).save_to_disk(tmp_path / "rows")
    rows, kept = datasets.load_from_disk(tmp_path / "rows"), pentode.BatchMap(folder, device="cpu", max_new_tokens=4)
    seen = []
    for sign in (1, -1):
        other = copy_of_tiny(tmp_path / str(sign), edit=lambda tensors, sign=sign: tensors["lm_head.weight"].mul_(sign))
        shutil.copy(other / "model.safetensors", folder)
        seen.append([x.text for x in pentode.load(folder, device="cpu").generate(texts(3), max_new_tokens=4)])
        assert pentode.BatchMap(folder, device="cpu", max_new_tokens=4)({"text": texts(3)})["output"] == seen[-1]
        assert list(rows.map(kept, batched=True)["output"]) == seen[-1]
    assert seen[0] != seen[1]


def test_a_push_to_the_hub_is_seen(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with serving(monkeypatch, tmp_path / "cache") as hub:
        for count in (1, 2):
            (folder / "generation_config.json").write_text(
                json.dumps({"min_new_tokens": count, "max_new_tokens": count})
            )
            hub.push("tests/tiny", folder)
            (answer,) = pentode.BatchMap("tests/tiny", device="cpu")({"text": ["w5"]})["output"]
            assert len(answer.split()) == count


def test_the_checkpoints_settings_decide_the_columns(tiny, tmp_path, job):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"num_beams": 3, "num_return_sequences": 2, "max_length": 4}')
    wanted = [x.text for x in pentode.load(folder, device="cpu").generate("w5")]
    mapped = pentode.BatchMap(folder, device="cpu")({"text": ["w5"]})
    assert mapped["output_1"] + mapped["output_2"] == wanted
    assert job("generate", "w5", model=folder)[1].splitlines() == wanted
    assert job("generate", "w5", "--output", "-", model=folder)[1] == "\t".join(wanted) + "\n"
    assert "output" in pentode.BatchMap(folder, device="cpu", generation_config={"max_length": 3})({"text": ["w5"]})
    assert len(job("generate", "w5", "--generation-config", '{"max_length": 3}', model=folder)[1].splitlines()) == 1
