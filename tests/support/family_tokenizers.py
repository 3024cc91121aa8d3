"""A small tokenizer of each family, in the files that its checkpoints have on the hub."""

import json

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from pentode.runtime.files.gguf_writer import write_gguf
from pentode.runtime.files.tokenizer import open_tokenizer
from support.checkpoints import random_model
from support.spiece import WORDS, model_bytes, texts_of

NLLB_CODES = ["ace_Arab", "deu_Latn", "eng_Latn", "fra_Latn", "zho_Hans"]
# Two languages of each, or None where it takes none.
LANGUAGES = {
    "bart": (None, None),
    "pegasus": (None, None),
    "marian": (None, None),
    "marian-many": (None, "fra"),
    "marian-separate": (None, None),
    "m2m100": ("de", "fr"),
    "nllb": ("deu_Latn", "fra_Latn"),
    "nllb-legacy": ("deu_Latn", "fra_Latn"),
    "mbart25": ("de_DE", "fr_XX"),
    "mbart50": ("de_DE", "sl_SI"),
}
_CLASSES = {"bart": "Bart", "pegasus": "Pegasus", "marian": "Marian", "m2m100": "M2M100", "nllb": "M2M100"}
_CLASSES |= {"mbart25": "MBart", "mbart50": "MBart"}
_BEAMS = {"num_beams": 3, "early_stopping": True}
_SETTINGS = {
    "bart": {**_BEAMS, "forced_bos_token_id": 0, "min_length": 6, "no_repeat_ngram_size": 2, "length_penalty": 2.0},
    "pegasus": {"num_beams": 3, "length_penalty": 0.6},
    "marian": {"num_beams": 3, "renormalize_logits": True},
    "nllb": {},
    **dict.fromkeys(("m2m100", "mbart25", "mbart50"), _BEAMS),
}
_FAIRSEQ = {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1}


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def through_gguf(tokenizer, folder):
    keys = tokenizer.gguf_keys(1000)
    keys.pop("tokenizer.ggml.precompiled_charsmap", None)  # llama.cpp's copy, which is slow to write
    (path := folder / "tokenizer.gguf").unlink(missing_ok=True)
    write_gguf(path, "t5", keys, {})
    return open_tokenizer(path)


def languages_of(kind):
    return {name: code for name, code in zip(("source_lang", "target_lang"), LANGUAGES[kind], strict=True) if code}


def their_tokenizer(folder, kind):
    """As transformers opens it, and set to the kind's languages."""
    import transformers

    source, target = LANGUAGES[kind]
    theirs = transformers.AutoTokenizer.from_pretrained(
        folder, **{"src_lang": source, "tgt_lang": target} if source else {}
    )
    if kind == "m2m100":  # the hub's files list them all
        theirs.add_special_tokens({"extra_special_tokens": [*theirs.lang_token_to_id]})
    return theirs


def with_code(kind, texts):
    """As transformers must be given them."""
    return [">>fra<< " * (kind == "marian-many") + text for text in texts]


def write_tokenizer(folder, kind):
    """With a config.json that holds only what the tokenizer needs of it."""
    folder.mkdir(parents=True, exist_ok=True)
    family = kind.partition("-")[0]
    model_type = {"nllb": "m2m_100", "m2m100": "m2m_100", "mbart25": "mbart", "mbart50": "mbart"}.get(family, family)
    named = {"tokenizer_class": "MBart50Tokenizer"} if kind == "mbart50" else {}
    write_json(folder, config={"model_type": model_type, **named})
    if kind == "bart":
        core, special = tokenizers.ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        core.train_from_iterator(texts_of(WORDS[:8], " "), 300, special_tokens=special, show_progress=False)
        core.save_model(str(folder))
    elif kind == "pegasus":
        _write_model(folder / "spiece.model", user_defined_symbols=["<n>"])
    elif family == "marian":
        _write_marian(folder, kind)
    elif kind == "m2m100":
        pieces = _write_model(folder / "sentencepiece.bpe.model", **_FAIRSEQ, model_type="bpe")
        write_json(folder, vocab=_numbered(["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces[1:]), "猫"]))
        write_json(folder, tokenizer_config={"src_lang": None, "tgt_lang": None})
    elif family == "nllb":
        _write_nllb(folder, kind)
    else:
        _write_model(folder / "sentencepiece.bpe.model", **_FAIRSEQ)
    return folder


def _write_nllb(folder, kind):
    """Its tokenizer.json was saved with no language, and in the order that transformers has since given up."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = _write_model(path := folder / "sentencepiece.bpe.model", **_FAIRSEQ, model_type="bpe")
    ids = _numbered([*special, *pieces, *NLLB_CODES, "<mask>"])
    halves = [(text[:at], text[at:]) for text in pieces for at in range(1, len(text))]
    merges = [pair for pair in halves if ids.keys() >= set(pair)]
    core = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True))
    rules = normalizers.Precompiled(ModelProto.FromString(path.read_bytes()).normalizer_spec.precompiled_charsmap)
    core.normalizer = normalizers.Sequence([rules, normalizers.Replace(tokenizers.Regex(" {2,}"), " ")])
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing("$A </s> <unk>", special_tokens=[("</s>", 2), ("<unk>", 3)])
    core.add_special_tokens([*special, *NLLB_CODES, "<mask>"])
    core.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "NllbTokenizer", "src_lang": None, "legacy_behaviour": kind == "nllb-legacy"}
    write_json(folder, tokenizer_config=config, special_tokens_map={"additional_special_tokens": NLLB_CODES})


def _write_marian(folder, kind):
    """The two sides cut a text differently, and each lacks a character that the vocabulary has."""
    source = _write_model(folder / "source.spm", **_FAIRSEQ)
    target = _write_model(folder / "target.spm", **_FAIRSEQ, model_type="bpe")
    codes, is_separate = [">>fra<<", ">>spa<<", ">>por_BR<<"] * (kind == "marian-many"), kind == "marian-separate"
    shared = ["</s>", "<unk>", *sorted({*source, *target, "猫"}), *codes, "<pad>"]
    write_json(folder, vocab=_numbered(shared))
    write_json(folder, tokenizer_config={"source_lang": "en", "target_lang": "de", "separate_vocabs": is_separate})
    if is_separate:
        write_json(folder, target_vocab=_numbered([*shared[:2], *reversed(shared[2:-1]), "<pad>"]))


def _write_model(path, **settings):
    """Returns its ordinary pieces."""
    path.write_bytes(data := model_bytes(json.dumps(settings)))
    processor = sentencepiece.SentencePieceProcessor(model_proto=data)
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def write_checkpoint(folder, kind, head="ForConditionalGeneration", **fields):
    """A random model with that tokenizer, and with settings such as its family has on the hub.

    Returns the model and the tokenizer of transformers.
    """
    theirs, family = their_tokenizer(write_tokenizer(folder, kind), kind), kind.partition("-")[0]
    named = json.loads((folder / "config.json").read_text())
    # With a scaled embedding and a tied head, a random model only repeats one token.
    fields = {"vocab_size": len(theirs), "scale_embedding": False, "init_std": 0.25} | fields
    model = random_model(folder, _CLASSES[family], head=head, **fields)
    if model.can_generate():
        model.generation_config.update(max_length=14, **_SETTINGS[family])
        if family == "marian":
            model.generation_config.bad_words_ids = [[theirs.pad_token_id]]
        if hasattr(model, "final_logits_bias"):  # so that some answers end early
            model.final_logits_bias[0, theirs.eos_token_id] += 3
        model.save_pretrained(folder)
    write_json(folder, config=json.loads((folder / "config.json").read_text()) | named)
    return model, theirs
