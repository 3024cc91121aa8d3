import pytest
from support.checkpoints import GOLDEN, random_t5
from torch import ones
from torch.utils.flop_counter import FlopCounterMode

from pentode.cli.tables import scaled


def test_it_counts_what_transformers_holds_and_does(run, tmp_path):
    model = random_t5(tmp_path, num_decoder_layers=3, feed_forward_proj="gated-gelu")

    def flops(inputs, outputs):
        with FlopCounterMode(display=False) as counter:
            model(ones(1, inputs).long(), decoder_input_ids=ones(1, outputs).long())
        return {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}["aten.mm"]

    status, output, _ = run("inspect", tmp_path)
    assert status == 0
    assert f"total             {scaled(4 * model.num_parameters(), 'B')}: {model.num_parameters():,} weights" in output
    assert f"input             {scaled(flops(2, 1) - flops(1, 1), 'FLOP')} over" in output
    assert f"output            {scaled(flops(1, 2) - flops(1, 1), 'FLOP')} over" in output
    assert "decoder layers    3" in output
    assert "96, gated gelu_new" in output


def test_it_lists_a_files_formats(run):
    _, output, _ = run("inspect", GOLDEN.parent / "tied-q4_0-v1.gguf")
    assert "  q8_0              3.26 kB: 3,072 weights in 1 tensor\n" in output
    assert "  q4_0 " in output
    assert "with a tokenizer" in output


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 B"), (999, "999 B"), (1254, "1.25 kB"), (999_600, "1 MB"), (45 * 10**9, "45 GB")]
)
def test_sizes_have_three_digits(count, text):
    assert scaled(count, "B") == text
