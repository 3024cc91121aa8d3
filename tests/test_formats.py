"""Block formats and position buckets, against answers from GGML and transformers."""

import pytest
import torch
from support.golden import arrays_of, cases_of

from pentode.core.buckets import LINE_MARGIN, bias_line
from pentode.formats import GGML_FORMATS, Q4_0, Q8_0, Q8_1, format_name

WRITTEN = {block_format.name: block_format for block_format in (Q4_0, Q8_0, Q8_1)}


def cases(op):
    ours = [c for c in cases_of(op) if "outputs" in c and c["attrs"].get("qtype", "q4_0").lower() in GGML_FORMATS]
    return pytest.mark.parametrize("case", ours, ids=lambda case: case["key"])


def arrays(case):
    inputs, outputs = arrays_of(case)
    return inputs[case["inputs"][0]], outputs["out"]


@cases("ggml_quantize")
def test_the_reference_codec_quantizes_as_ggml_does(case):
    values, wanted = arrays(case)
    assert torch.equal(WRITTEN[case["attrs"]["qtype"].lower()].encode(values), wanted)


@cases("ggml_dequantize")
def test_the_reference_codec_dequantizes_as_ggml_does(case):
    data, wanted = arrays(case)
    got = GGML_FORMATS[case["attrs"]["qtype"].lower()].decode(data)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stored_as", WRITTEN.values(), ids=format_name)
def test_every_backend_rounds_random_weights_alike(backend, stored_as):
    random = torch.Generator().manual_seed(0)
    values = torch.randn(300, 256, generator=random) * torch.logspace(-9, 4, 300)[:, None]
    values[::3] = values[::3].bfloat16().float()  # few digits, so many ties
    encoded = stored_as.encode(values)
    assert torch.equal(backend.encode(values, stored_as).cpu(), encoded)
    error, largest = ((stored_as.decode(encoded) - values).abs()[150:], values.abs().amax(1, keepdim=True)[150:])
    assert (error <= largest * 2.0 ** (1.01 - stored_as.bits)).all()


@cases("relative_position_bucket")
def test_the_bias_line_holds_each_distances_bucket(case):
    key_minus_query, wanted = arrays(case)
    table = torch.arange(case["attrs"]["num_buckets"])[:, None]
    (line,) = bias_line(table, case["attrs"]["max_distance"], case["attrs"]["is_bidirectional"])
    reach = len(line) // 2
    assert torch.equal(line[reach - key_minus_query.long().clamp(-reach, reach)].long(), wanted)
    assert len(line[:LINE_MARGIN].unique()) == len(line[-LINE_MARGIN:].unique()) == 1
