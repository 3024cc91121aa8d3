"""llama.cpp runs the files that Pentode writes."""

import json
import shutil
import subprocess

import pytest
import torch
from support.checkpoints import add_word_tokenizer, random_t5, save_encoder
from support.rig import assert_close
from support.spiece import AWKWARD, SPACE, texts_of, trained

import pentode

pytestmark = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on the PATH")

ENDINGS = {"completion": "[end of text]", "embedding": "]]"}


def llama(program, path, prompt, *flags):
    """It prints from a thread that it does not wait for, so on a busy machine its output may be cut short."""
    command = [f"llama-{program}", "--model", path, "--prompt", prompt, "--threads", "1", *flags]
    for _ in range(30):
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
        if output.rstrip().endswith(ENDINGS[program]):
            return output
    pytest.fail(f"llama.cpp never finished its answer: {output}")


@pytest.mark.hub
@pytest.mark.parametrize("quant", ["q4_0", "q8_0"])
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_it_gives_the_same_answer(run, tmp_path, name, quant):
    path, text = tmp_path / "model.gguf", "translate English to German: The house is wonderful."
    assert run("quantize", name, path, "--quant", quant)[0] == 0
    theirs = llama("completion", path, text, "--temp", "0", "--predict", "20", "-no-cnv", "--no-display-prompt")
    (ours,) = pentode.load(path, device="cpu").generate(text)
    assert ours.text.startswith("Das Haus ist")
    assert theirs.strip() == f"{ours.text} [end of text]"


@pytest.mark.parametrize("family", ["T5", "UMT5"])
def test_it_gives_the_same_embeddings(tmp_path, family):
    encoder = random_t5(tmp_path, family=family, vocab_size=96, eos_token_id=2, feed_forward_proj="gated-gelu").encoder
    save_encoder(add_word_tokenizer(tmp_path), encoder)
    pentode.load(tmp_path, device="cpu").save(path := tmp_path / "encoder.gguf")
    flags = "--pooling", "none", "--embd-normalize", "-1", "--embd-output-format", "array"
    theirs = torch.tensor(json.loads(llama("embedding", path, "w5 w40 w7", *flags)))
    assert_close(theirs, encoder(torch.tensor([[5, 40, 7, 2]])).last_hidden_state[0], 5e-3)


@pytest.mark.parametrize("settings", [{}, {"user_defined_symbols": ["<2de>", "<n>"]}], ids=str)
def test_it_gives_the_same_ids(tmp_path, settings):
    save_encoder(tmp_path, random_t5(tmp_path, vocab_size=256).encoder)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<hl>": len(trained(tmp_path, **settings)) + 100}))
    (model := pentode.load(tmp_path, device="cpu")).save(path := tmp_path / "encoder.gguf")
    text = "".join(texts_of([part for part in [*AWKWARD, "<hl>"] if part not in ("\x00", SPACE)], count=50)) + "the\n"
    (prompt := tmp_path / "prompt.txt").write_bytes(text.encode())
    command = ["llama-tokenize", "--model", path, "--file", prompt, "--ids", "--log-disable"]
    theirs = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert theirs == model.tokenize(text)[:-1]  # this program leaves out the end token
