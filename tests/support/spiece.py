"""Small SentencePiece models, the forms that converters give them, and the ids that every form must give."""

import io
import json
import random
import re
from functools import cache

import numpy as np
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
WORDS = ["the", "house", "is", "Wonderful", "naïve", "ﬁne", "①", "12.5%", "猫", "🙂", "e\u0301", "Straße", "a-b"]
SPACES = [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u200b", "\u3000", "\x00", "\x85", SPACE]
AWKWARD = [*WORDS, *SPACES, "<extra_id_0>", "<extra_id_99>", "</s>", "<pad>", "<", "<2de>", "<n>", "A\u0302\u0300", "."]


def texts_of(parts, joint="", count=200):
    draw = random.Random(0)
    return [joint.join(draw.choices(parts, k=draw.randint(0, 12))) for _ in range(count)]


@cache
def model_bytes(settings):
    data, ids = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts_of([*WORDS[:8], ". ' n't 's 've ,"], " ")),
        model_writer=data,
        **{"vocab_size": 320, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        | ids
        | json.loads(settings),
    )
    return data.getvalue()


def trained(folder, **settings):
    """Write a spiece.model with T5's special ids, and return SentencePiece's own reader of it."""
    folder.mkdir(exist_ok=True)
    (folder / "spiece.model").write_bytes(data := model_bytes(json.dumps(settings)))
    return sentencepiece.SentencePieceProcessor(model_proto=data)


def sentinels(processor):
    return {f"<extra_id_{i}>": len(processor) + 99 - i for i in reversed(range(100))}


def oracle(processor, text, added=None):
    """Cut out the special and added tokens, and give each span to SentencePiece."""
    ids = {"<pad>": 0, "</s>": 1, "<unk>": 2} | sentinels(processor) | (added or {})
    parts = re.split(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True)))})", text)
    return [x for part in parts for x in ([ids[part]] if part in ids else processor.encode(part))] + [1]


def converted(processor, style="flan"):
    """A tokenizer.json as t5-small's was made, or Flan's, or by late releases of transformers 4, or by Pentode."""
    model = ModelProto.FromString(processor.serialized_model_proto())
    scores = [(piece.piece, piece.score) for piece in model.pieces] + [(text, 0.0) for text in sentinels(processor)]
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        ids = {text: index for index, (text, _) in enumerate(scores)}
        halves = [(text[:at], text[at:]) for text in ids for at in range(1, len(text))]
        merges = [pair for pair in halves if ids.keys() >= set(pair)]
        core = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True))
    else:
        core = tokenizers.Tokenizer(models.Unigram(scores, unk_id=2))

    spec = model.normalizer_spec
    rules = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if style == "t5":
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    elif style == "late":
        rules += [normalizers.Strip(left=False, right=True), normalizers.Replace(Regex(" {2,}"), SPACE)]
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    elif style == "flan" or spec.remove_extra_whitespaces:
        rules.append(normalizers.Replace(Regex(" {2,}"), " "))
    if style == "pentode":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always" if spec.add_dummy_prefix else "never")
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*steps, decoders.Replace(Regex(r"\A "), "")])
    core.normalizer = normalizers.Sequence(rules)
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    core.add_special_tokens(["<pad>", "</s>", "<unk>", *sentinels(processor)])
    if style in ("late", "pentode"):
        core.add_tokens([AddedToken(p.piece, normalized=False) for p in model.pieces if p.type == p.USER_DEFINED])
    return core


def llama_cpp_metadata(processor, added=None):
    """As its converter has it: user-defined pieces become normal, and the sentinels' rows are unused."""
    model = ModelProto.FromString(processor.serialized_model_proto())
    rows = [(p.piece, p.score, p.NORMAL if p.type == p.USER_DEFINED else p.type) for p in model.pieces]
    rows += [(f"[PAD{index}]", -10000.0, 5) for index in range(len(rows), len(rows) + 128)]
    for text, index in (added or {}).items():
        rows[index] = text, -1000.0, 4
    texts, scores, kinds = zip(*rows, strict=True)
    values = {
        "model": "llama" if model.trainer_spec.model_type == model.trainer_spec.BPE else "t5",
        "tokens": list(texts),
        "scores": np.array(scores, np.float32),
        "token_type": np.array(kinds, np.int32),
        "precompiled_charsmap": np.frombuffer(model.normalizer_spec.precompiled_charsmap, np.uint8),
        "add_space_prefix": model.normalizer_spec.add_dummy_prefix,
        "remove_extra_whitespaces": model.normalizer_spec.remove_extra_whitespaces,
        "eos_token_id": 1,
        "add_bos_token": False,
        "add_eos_token": True,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}
