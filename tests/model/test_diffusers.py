"""T5Encoder in real pipelines with tiny random weights, against transformers' own encoder in the same pipeline.

diffusers and transformers take seconds to import, so only the worker that runs these tests imports them.
"""

import gc
import re
import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import random_t5
from support.marks import needs_gpu
from support.rig import assert_close

import pentode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = ["w5 w9 w33 w60 w7", "w41 w8"]
LENGTH = 24  # so most tokens are padding
IDS = torch.tensor([[5, 9, 33, 1, 0, 0, 0, 0], [41, 0, 8, 7, 12, 60, 1, 0]])
FLOAT, BFLOAT16, Q8_0 = 1e-4, 0.06, 0.06  # tolerances, as shares of the largest value
SOURCES = pytest.mark.parametrize(("source", "tolerance"), [("folder", FLOAT), ("gguf", Q8_0)])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def load(source, device=DEVICE, dtype=torch.float32, **options):
    from pentode.integrations.diffusers import T5Encoder

    return T5Encoder.load(source, device=device, dtype=dtype, **options)


def checkpoint(folder, family):
    import transformers

    random_t5(folder, family=family, feed_forward_proj="gated-gelu")
    pentode.load(folder, device="cpu", quant="q8_0").save(folder / "q8_0.gguf")
    original = getattr(transformers, f"{family}EncoderModel").from_pretrained(folder, attn_implementation="eager")
    return SimpleNamespace(folder=folder, gguf=folder / "q8_0.gguf", original=original.requires_grad_(False).to(DEVICE))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("t5"), "T5")


@pytest.fixture(scope="module")
def umt5(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("umt5"), "UMT5")


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "</s>", "<unk>", *(f"w{index}" for index in range(3, 70))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", model_max_length=8)


def clip(kind):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(**sizes, num_hidden_layers=2, vocab_size=70, bos_token_id=0, eos_token_id=1)
    return getattr(transformers, kind)(config).eval()


@pytest.fixture(scope="module")
def flux(t5, tmp_path_factory):
    """A saved Flux pipeline, and the images that it makes with transformers' encoder."""
    import diffusers

    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=64,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
    )
    with torch.no_grad():
        transformer.transformer_blocks[0].attn.add_v_proj.weight *= 30  # so that the text decides the image
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[8], latent_channels=1, norm_num_groups=1, shift_factor=0.1),
        text_encoder=clip("CLIPTextModel"),
        tokenizer=word_tokenizer(),
        text_encoder_2=t5.original,
        tokenizer_2=word_tokenizer(),
        transformer=transformer,
    )
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return SimpleNamespace(folder=folder, images=images(pipe.to(DEVICE)))


def open_flux(folder, **components):
    from diffusers import FluxPipeline

    return FluxPipeline.from_pretrained(folder, **components)


def images(pipe, **options):
    pipe.set_progress_bar_config(disable=True)
    sizes = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": LENGTH}
    pixels = pipe(PROMPTS, **sizes, **options, generator=torch.Generator().manual_seed(0), output_type="pt").images
    return pixels.cpu() - 0.5  # about grey, or any image would be near any other


def held(encoder):
    """The Model that holds the weights now, if there is one."""
    return encoder._encoder._model


@SOURCES
def test_flux_makes_the_same_images(t5, flux, source, tolerance):
    pipe = open_flux(flux.folder, text_encoder_2=load(getattr(t5, source))).to(DEVICE)
    assert_close(images(pipe), flux.images, tolerance)
    with pytest.raises(AssertionError, match="off by"):
        assert_close(images(pipe, prompt_2=PROMPTS[::-1]), flux.images, 2 * Q8_0)


@SOURCES
def test_sd3_encodes_the_same_prompts(t5, source, tolerance):
    from diffusers import StableDiffusion3Pipeline

    torch.manual_seed(0)
    parts = {f"tokenizer{suffix}": word_tokenizer() for suffix in ("", "_2", "_3")}
    parts |= {f"text_encoder{suffix}": clip("CLIPTextModelWithProjection") for suffix in ("", "_2")}

    def embeddings(encoder):
        pipe = StableDiffusion3Pipeline(transformer=None, scheduler=None, vae=None, text_encoder_3=encoder, **parts)
        return torch.cat(pipe.to(DEVICE).encode_prompt(PROMPTS, None, None, max_sequence_length=LENGTH)[:2])

    assert_close(embeddings(load(getattr(t5, source))), embeddings(t5.original), tolerance)


@SOURCES
def test_wan_encodes_the_same_prompts(umt5, source, tolerance):
    from diffusers import WanPipeline

    def embeddings(encoder):
        pipe = WanPipeline(tokenizer=word_tokenizer(), text_encoder=encoder, vae=None, scheduler=None)
        return torch.cat(pipe.encode_prompt(PROMPTS, max_sequence_length=LENGTH))

    assert_close(embeddings(load(getattr(umt5, source))), embeddings(umt5.original), tolerance)


def test_only_the_mask_hides_a_token(t5):
    encoder, ids = load(t5.folder), IDS.to(DEVICE)
    for mask in (None, (ids != 0).long(), (ids != 9).float()):
        wanted = t5.original(ids, mask).last_hidden_state
        assert_close(encoder(input_ids=ids, attention_mask=mask).last_hidden_state, wanted, FLOAT)
    assert (encoder(ids)[0] - encoder(ids, ids != 0)[0]).abs().max() > 0.5
    assert type(encoder(ids, return_dict=False)) is tuple


def test_the_example_in_the_docs(t5, flux, tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/diffusers.md").read_text(), re.S)
    for real, tiny in {
        '"black-forest-labs/FLUX.1-schnell"': repr(str(flux.folder)),
        '"t5xxl-q8_0.gguf"': repr(str(t5.gguf)),
        '"cuda"': repr(DEVICE),
        "torch.bfloat16": "torch.bfloat16" if DEVICE == "cuda" else "torch.float32",
        "1024": "8",
    }.items():
        assert real in example
        example = example.replace(real, tiny)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(example, {})
    assert (tmp_path / "valve.png").is_file()


def test_the_config_is_the_checkpoints(t5, umt5):
    fields = ["model_type", "vocab_size", "hidden_size", "d_kv", "d_ff", "num_layers", "num_heads", "dense_act_fn"]
    for each in (t5, umt5):
        ours, theirs = load(each.gguf).config, each.original.config
        assert [getattr(ours, name) for name in fields] == [getattr(theirs, name) for name in fields]


def test_a_cast_replaces_the_weights(t5, flux):
    pipe = open_flux(flux.folder, text_encoder_2=(encoder := load(flux.folder))).to(DEVICE)
    old = weakref.ref(held(encoder))
    pipe.to(DEVICE, torch.float32)
    assert old() is held(encoder)
    pipe.to(torch.bfloat16)
    assert old() is None
    assert (encoder.dtype, encoder.device.type) == (torch.bfloat16, DEVICE)
    wanted = t5.original(IDS.to(DEVICE))[0]
    assert_close(encoder(IDS)[0], wanted.bfloat16(), BFLOAT16)
    assert_close(encoder.float()(IDS)[0], wanted, FLOAT)


def test_a_move_does_not_need_the_file(t5, tmp_path):
    encoder = load(path := shutil.copy(t5.gguf, tmp_path / "gone.gguf"))
    before = encoder(IDS)[0]
    path.unlink()
    assert torch.equal(encoder.to("meta").to_empty(device=DEVICE)(IDS)[0], before)


def test_a_move_does_not_take_other_weights(tmp_path):
    random_t5(tmp_path / "first")
    random_t5(tmp_path / "second", seed=1)
    encoder = load(tmp_path / "first")
    (tmp_path / "first" / "model.safetensors").write_bytes((tmp_path / "second" / "model.safetensors").read_bytes())
    with pytest.raises(ValueError, match="was overwritten"):
        encoder.to(torch.float16)(IDS)


def test_quantizing_again_is_not_silent(t5, caplog):
    encoder = load(t5.folder, quant="q8_0")
    assert_close(encoder(IDS)[0], load(t5.gguf)(IDS)[0], FLOAT)
    assert "again" not in caplog.text
    encoder.to("meta").to_empty(device=DEVICE)(IDS)
    assert "Each move quantizes" in caplog.text


@needs_gpu
def test_a_move_frees_the_gpu(t5):
    encoder, wanted = load(t5.folder), t5.original(IDS.cuda())[0]
    encoder(IDS)  # the backend keeps some buffers of its own from the first call
    assert_close(encoder.cpu()(IDS)[0], wanted.cpu(), FLOAT)
    gc.collect()  # of earlier tests' pipelines
    without = torch.cuda.memory_allocated()
    encoder.cuda()
    assert torch.cuda.memory_allocated() - without > 0.9 * t5.original.get_memory_footprint()
    assert_close(encoder(IDS)[0], wanted, FLOAT)
    encoder.cpu()
    assert torch.cuda.memory_allocated() <= without


# Without a GPU, the pipeline's sequential offloading fails in its CLIP encoder.
@pytest.mark.parametrize("kind", ["model", pytest.param("sequential", marks=needs_gpu), "group"])
def test_offloading(t5, flux, kind):
    pipe = open_flux(flux.folder, text_encoder_2=(encoder := load(t5.folder)))
    if kind == "group":
        pipe.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level")
    else:
        getattr(pipe, f"enable_{kind}_cpu_offload")(device=DEVICE)
    ran_on = []
    encoder._encoder.register_forward_hook(lambda *_: ran_on.append(held(encoder).device.type))
    for _ in range(2):
        assert_close(images(pipe), flux.images, FLOAT)
        assert held(encoder) is None or DEVICE == "cpu"
    assert ran_on == [DEVICE] * 2


def test_sequential_offloading_holds_the_weights_only_for_a_call(t5, tmp_path):
    from accelerate import cpu_offload
    from diffusers.utils.torch_utils import get_module_execution_device

    encoder, ids = cpu_offload(load(t5.folder, "cpu"), torch.device(DEVICE)), IDS.to(DEVICE)
    assert get_module_execution_device(encoder).type == DEVICE
    for _ in range(2):
        assert_close(encoder(ids)[0], t5.original(ids)[0], FLOAT)
        assert held(encoder) is None
    encoder.save_pretrained(tmp_path)
    assert_close(encoder.from_pretrained(tmp_path).to(DEVICE)(ids)[0], t5.original(ids)[0], FLOAT)


def test_a_lora_on_the_transformer(t5, flux):
    torch.manual_seed(0)
    layer = "transformer.transformer_blocks.0.attn.add_v_proj"
    lora = {f"{layer}.lora_A.weight": torch.randn(2, 32), f"{layer}.lora_B.weight": torch.randn(32, 2)}
    results = []
    for encoder in (load(t5.folder), t5.original):
        pipe = open_flux(flux.folder, text_encoder_2=encoder).to(DEVICE)
        pipe.load_lora_weights(dict(lora))
        results.append(images(pipe, joint_attention_kwargs={"scale": 0.5}))
    assert_close(*results, FLOAT)
    assert not torch.allclose(results[0], flux.images, atol=0.01)


def test_a_saved_pipeline_opens_again(t5, flux, tmp_path):
    pipe = open_flux(flux.folder, text_encoder_2=load(t5.gguf)).to(DEVICE)
    pipe.save_pretrained(tmp_path)
    assert torch.equal(images(open_flux(tmp_path).to(DEVICE)), images(pipe))
    for folder in (tmp_path, tmp_path / "text_encoder_2"):
        assert torch.equal(load(folder)(IDS)[0], pipe.text_encoder_2(IDS)[0])
    with pytest.raises(pentode.PentodeError, match="has no device_map"):
        pipe.text_encoder_2.from_pretrained(tmp_path / "text_encoder_2", device_map="auto")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda encoder: encoder(IDS, output_hidden_states=True), "no output_hidden_states"),
        (lambda encoder: encoder(inputs_embeds=torch.zeros(1, 2, 64)), "no inputs_embeds"),
        (lambda encoder: encoder(IDS[0]), r"\[batch, length\]"),
        (lambda encoder: encoder(IDS, torch.ones(2, 3)), "attention_mask"),
        (lambda encoder: encoder(IDS, IDS == 41), "hides a whole prompt"),
        (lambda encoder: encoder.requires_grad_()(IDS), "cannot be trained"),
        (lambda encoder: encoder.double(), "float64"),
        (lambda encoder: encoder.to(torch.float8_e4m3fn), "float8"),
        (lambda encoder: encoder.resize_token_embeddings(80), "resized"),
        (lambda encoder: encoder.load_adapter("lora"), "adapters"),
        (lambda encoder: encoder.load_state_dict({}, strict=False), "replaced"),
        (lambda encoder: encoder.from_pretrained("some/pipeline", subfolder="text_encoder"), "T5Encoder.load"),
    ],
)
def test_what_it_cannot_do_is_refused(t5, misuse, message):
    encoder = load(t5.folder)
    with pytest.raises(pentode.PentodeError, match=message):
        misuse(encoder)
    assert encoder.dtype == torch.float32
