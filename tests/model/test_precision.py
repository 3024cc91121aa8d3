"""What quantization and half precision may cost."""

import json
import os

import pytest
import torch
from support.checkpoints import GOLDEN, random_t5, rounded_to_q8_0
from support.rig import assert_close
from support.tolerances import SMALL_TERMS, ExactTwin, RoundingTwin, assert_as_precise, sensitive_t5

import pentode
from pentode.backends.cpu import isa
from pentode.formats import FORMATS
from pentode.runtime.load import load_on

ROWS = {case["model"]: case["rows"] for case in json.loads((GOLDEN / "answers.json").read_text())["cases"]}


def log_probabilities(model, rows):
    return torch.cat([model.logits(row["source_ids"], row["greedy_ids"]).cpu() for row in rows]).log_softmax(-1)


def mean_kl(reference, other):
    return float((reference.exp() * (reference - other)).sum(-1).mean())


def twins_logits(twin, folder, quant, dtype, source, target):
    return load_on(twin, folder, FORMATS.get(quant), dtype).logits(source, target)


def references(*arguments):
    return twins_logits(RoundingTwin(), *arguments), twins_logits(ExactTwin(), *arguments)


@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_logits_are_as_precise_as_the_steps_allow_and_a_dropped_term_would_not_be(tmp_path, device, quant, dtype):
    sensitive_t5(tmp_path, feed_forward_proj="gated-gelu")
    source, target = torch.randint(2, 70, (90,)), torch.randint(2, 70, (40,))
    rounded, exact = references(tmp_path, quant, dtype, source, target)
    model = pentode.load(tmp_path, device=device, quant=quant, dtype=dtype)
    assert_as_precise(model.logits(source, target), rounded, exact)
    for term in SMALL_TERMS:
        with pytest.raises(AssertionError, match="error is"):
            assert_as_precise(twins_logits(ExactTwin(term), tmp_path, quant, dtype, source, target), rounded, exact)


@pytest.mark.hub
def test_flan_t5_base_keeps_within_its_kl_limits(device):
    name = "google/flan-t5-base"
    exact = log_probabilities(pentode.load(name, device=device, dtype="float32"), ROWS[name])
    for quant, limit in (("q8_0", 0.002), ("Q4_0", 0.03)):
        model = pentode.load(name, device=device, quant=quant)
        assert 1e-5 < mean_kl(exact, log_probabilities(model, ROWS[name])) <= limit


@pytest.mark.hub
def test_float16_survives_a_long_input(device):
    name = "google/flan-t5-small"  # its residual stream reaches 270,000
    row = ROWS[name][3]
    rows = [row | {"source_ids": row["source_ids"][:-1] * 6 + [1]}]
    exact, half = (log_probabilities(pentode.load(name, device=device, dtype=t), rows) for t in ("float32", "float16"))
    assert mean_kl(exact, half) < 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_real_model_in_q4_0_agrees_with_the_cpu(dtype):
    source, rows = os.environ.get("PENTODE_TEST_T5_SMALL", "google-t5/t5-small"), ROWS["google-t5/t5-small"]
    cpu, gpu = pentode.load(source, device="cpu", quant="q4_0"), pentode.load(source, quant="q4_0", dtype=dtype)
    assert mean_kl(log_probabilities(cpu, rows), log_probabilities(gpu, rows)) < 1e-3
    sources = [row["source_ids"] for row in rows]
    for batch in (sources[:1], sources, sources * 5, sources * 20):  # each takes another route for its matmuls
        results = gpu.generate(batch, max_new_tokens=32)
        for result, scores in zip(results, cpu.score(batch, [result.ids for result in results]), strict=True):
            # The CPU's 8-bit activations alone move a token's log-probability by up to 0.1.
            assert result.score == pytest.approx(float(scores.sum()), abs=0.12 * len(scores) ** 0.5)
            assert scores.mean() > -2


@pytest.mark.parametrize(("quant", "tolerance"), [(None, 0.01), ("q8_0", 0.06)])
def test_a_residual_beyond_float16(tmp_path, device, quant, tolerance):
    reference = random_t5(tmp_path, feed_forward_proj="gated-gelu")
    for name, weight in reference.named_parameters():
        if name.endswith(("wi_0.weight", "wi_1.weight")):
            weight *= 300
    rounded_to_q8_0(reference).save_pretrained(tmp_path)
    source, target = torch.randint(2, 70, (1, 300)), torch.randint(2, 70, (1, 20))
    wanted = reference(source, labels=target, output_hidden_states=True)
    assert min(wanted.encoder_hidden_states[1].abs().max(), wanted.decoder_hidden_states[1].abs().max()) > 65504

    model = pentode.load(tmp_path, device=device, dtype=torch.float16, quant=quant)
    rounded, exact = references(tmp_path, quant, torch.float16, source[0], target[0])
    assert_close(exact, wanted.logits[0], 0.002 if quant else tolerance)
    assert_as_precise(logits := model.logits(source[0], target[0]).cpu(), rounded, exact)
    if not (quant and device == "cpu" and isa.chosen() == isa.AVX2):  # whose input has only about 7 bits
        assert_close(logits, wanted.logits[0], tolerance)
    assert model.encode(source).dtype == torch.float16
    (result,) = model.generate(source, min_new_tokens=8, max_new_tokens=8)
    loss = reference(source, labels=torch.tensor([result.ids])).loss
    assert result.score == pytest.approx(-8 * float(loss), rel=tolerance)


def test_sizes_that_fill_no_block_stay_dense_and_say_so(tmp_path, device, caplog):
    reference = random_t5(tmp_path, d_ff=51)
    model = pentode.load(tmp_path, device=device, quant="q8_0", dtype="float32")
    assert device != "cpu" or "51 columns stay unquantized" in caplog.text  # it is said once, and the CPU comes first
    wanted = reference(torch.tensor([[4, 5, 1]]), labels=torch.tensor([[6, 1]])).logits[0]
    assert_close(model.logits([4, 5, 1], [6, 1]).cpu(), wanted, 0.05)
