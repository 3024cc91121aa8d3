"""The tokenizers of mBART, NLLB, Pegasus, M2M100 and Marian: how each numbers its pieces and marks its languages."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pentode.runtime.files.source import Source
from pentode.runtime.files.tokenizer.added import AddedToken
from pentode.runtime.files.tokenizer.backend import Parts
from pentode.runtime.files.tokenizer.config import TokenizerConfig
from pentode.runtime.files.tokenizer.conversion import Json, written_tokens
from pentode.runtime.files.tokenizer.from_json import json_parts
from pentode.runtime.files.tokenizer.languages import Languages, Scheme
from pentode.runtime.files.tokenizer.renumbered import MARIAN_CODE, Marian, Renumbered
from pentode.runtime.files.tokenizer.spiece import sentencepiece_backend
from pentode.runtime.files.tokenizer.spiece_model import Kind, ModelProto

_SHARED_SPM, SOURCE_SPM, TARGET_SPM = "sentencepiece.bpe.model", "source.spm", "target.spm"

# In the order of their ids, which a checkpoint's files need not state.
_MBART_25 = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP "
    "nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_MBART_50 = _MBART_25 + (
    " af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE "
    "ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)
_M2M100_CODES = (
    "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy "
    "id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru "
    "sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu"
)
_WMT21 = "en ha is ja cs ru zh de"
_CODE, _M2M100_TOKEN = re.compile(r"([a-z]{2,3}_[A-Z][A-Za-z]{1,3})"), re.compile(r"__([a-z]\w*)__")
_ENGLISH = "en", "en_XX", "eng_Latn"
_PEGASUS_OFFSET, _MOST_OFFSET = 103, 2**16
_SPECIAL = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def _fairseq_order(model: ModelProto, config: TokenizerConfig) -> ModelProto:
    return _with_first_pieces(model, ["<s>", "<pad>", "</s>", "<unk>"], 3)


def _pegasus_order(model: ModelProto, config: TokenizerConfig) -> ModelProto:
    if not 2 <= (offset := config.get("offset", _PEGASUS_OFFSET)) <= _MOST_OFFSET:
        raise config.error(f"offset must be from 2 to {_MOST_OFFSET}, not {offset}")
    unused = (f"<unk_{i}>" for i in range(2, offset))
    return _with_first_pieces(model, ["<pad>", "</s>", "<mask_1>", "<mask_2>", *unused], 2)


def _with_first_pieces(model: ModelProto, special: Sequence[str], replaced: int) -> ModelProto:
    """Ids have no bearing on how SentencePiece cuts a text, so it can give the network's own."""
    ordered = ModelProto(normalizer_spec=model.normalizer_spec, trainer_spec=model.trainer_spec)
    for text in special:
        ordered.pieces.add(piece=text, type=Kind.UNKNOWN if text == "<unk>" else Kind.CONTROL)
    ordered.pieces.extend(model.pieces[replaced:])
    return ordered


@dataclass(frozen=True)
class Family:
    """One class of transformers."""

    filename: str
    order: Callable[[ModelProto, TokenizerConfig], ModelProto] | None = None  # or else a vocab.json numbers the pieces
    scheme: Scheme | None = None
    token: re.Pattern[str] = _CODE  # matches those that the class makes special. Its group is a language's code.
    codes: str = ""  # whose tokens follow the pieces


MARIAN = Family(SOURCE_SPM, None, Scheme.IN_SOURCE, MARIAN_CODE)
_M2M100 = Family(_SHARED_SPM, None, Scheme.FIRST, _M2M100_TOKEN, _M2M100_CODES)
_NLLB = Family(_SHARED_SPM, _fairseq_order, Scheme.FIRST)
_BY_CLASS = {
    "MarianTokenizer": MARIAN,
    "M2M100Tokenizer": _M2M100,
    "NllbTokenizer": _NLLB,
    "MBartTokenizer": Family(_SHARED_SPM, _fairseq_order, Scheme.STARTS_DECODER, codes=_MBART_25),
    "MBart50Tokenizer": Family(_SHARED_SPM, _fairseq_order, Scheme.FIRST, codes=_MBART_50),
    "PegasusTokenizer": Family("spiece.model", _pegasus_order, token=re.compile(r"<(mask|unk)_\d+>")),
}


def family_of(source: Source, config: TokenizerConfig) -> Family | None:
    """Many checkpoints name the class only in config.json, or leave it to the model's type."""
    if config.tokenizer_class:
        return _BY_CLASS.get(config.tokenizer_class)
    fields = source.settings("config.json")
    if named := fields.get("tokenizer_class"):
        return _BY_CLASS.get(str(named).removesuffix("Fast"))
    match fields.get("model_type"):
        case "m2m_100":
            return _M2M100 if source.find("vocab.json") else _NLLB
        case "mbart":
            return _BY_CLASS["MBart50Tokenizer" if "af_ZA" in config.listed() else "MBartTokenizer"]
        case "pegasus":
            return _BY_CLASS["PegasusTokenizer"]
        case "marian" | None if source.find(SOURCE_SPM):
            return MARIAN
    return None


def ordered_parts(family: Family, model: ModelProto, config: TokenizerConfig) -> Parts:
    """Of mBART, NLLB or Pegasus, from a SentencePiece model that is in the network's order."""
    config, appended = config.with_defaults(**_SPECIAL), list[str]()
    if family.scheme:
        if not (codes := family.codes.split() or [*filter(_CODE.fullmatch, config.listed())]):
            raise config.error("it lists no language codes: put its special_tokens_map.json or tokenizer.json there")
        appended = [*codes, "<mask>"]
    backend = sentencepiece_backend(model, config, _appended(appended, len(model.pieces), config))
    parts = Parts(backend, config.settings([], [config.id_of("eos_token", backend.added)]))
    return _with_languages(family, parts, config, {token.content: index for index, token in backend.added.items()})


def converted_parts(
    family: Family, described: Json, config: TokenizerConfig, original: Callable[[], ModelProto | None]
) -> Parts:
    """From a tokenizer.json, whose post-processor holds the language that was last used, or none at all."""
    vocabulary = described["model"]["vocab"]
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {row[0]: index for index, row in enumerate(vocabulary)}
    ids |= {token.content: index for index, token in written_tokens(described).items()}
    implied = {text: index for text, index in ids.items() if family.token.fullmatch(text)}
    parts = json_parts(described, config.with_listed([*implied]), original)
    if implied and "</s>" in ids:
        parts = parts._replace(settings=replace(parts.settings, start_ids=[], end_ids=[ids["</s>"]]))
    return _with_languages(family, parts, config, implied | config.numbered())


def m2m100_parts(model: ModelProto, vocabulary: dict[str, Any], config: TokenizerConfig) -> Parts:
    codes = _WMT21 if config.values.get("language_codes") == "wmt21" else _M2M100_CODES
    config = config.with_defaults(**_SPECIAL, bos_token="<s>")
    appended = _appended([f"__{code}__" for code in codes.split()], len(vocabulary), config)
    backend = _renumbered(Renumbered, model, vocabulary, config, appended)
    settings = replace(config.settings([], [config.id_of("eos_token", backend.added)]), strips=True)
    added = {token.content: index for index, token in backend.added.items()}
    return _with_languages(_M2M100, Parts(backend, settings), config, added)


def marian_parts(
    models: tuple[ModelProto, ModelProto], vocabularies: tuple[dict[str, Any], dict[str, Any]], config: TokenizerConfig
) -> Parts:
    """Each pair has the source's and then the target's."""
    config = config.with_defaults(**_SPECIAL)
    source = _renumbered(Marian, models[0], vocabularies[0], config, {})
    target = Marian(models[1], source.added, source.split_special_tokens, _checked(vocabularies[1], config))
    settings = replace(config.settings([], [config.id_of("eos_token", source.added)]), strips=True)
    added = {token.content: index for index, token in source.added.items()}
    return _with_languages(MARIAN, Parts(source, settings, target), config, vocabularies[0] | added)


def _appended(tokens: Sequence[str], size: int, config: TokenizerConfig) -> dict[int, AddedToken]:
    """Special tokens that follow a vocabulary of this size, unless the files give their ids."""
    stated = config.numbered()
    return {stated.get(text, size + place): AddedToken(text, special=True) for place, text in enumerate(tokens)}


def _renumbered(
    kind: type[Renumbered],
    model: ModelProto,
    vocabulary: dict[str, Any],
    config: TokenizerConfig,
    implied: Mapping[int, AddedToken],
) -> Renumbered:
    added = config.added_tokens(len(vocabulary), _checked(vocabulary, config).get, implied=implied, written={})
    return kind(model, added, config.get("split_special_tokens", False), vocabulary)


def _checked(vocabulary: dict[str, Any], config: TokenizerConfig) -> dict[str, int]:
    if not all(type(index) is int and 0 <= index < 2 * len(vocabulary) for index in vocabulary.values()):
        raise config.error("its vocab.json must give each piece an id, counting from 0")
    if lacking := [token for token in ("<unk>", "</s>") if token not in vocabulary]:
        raise config.error(f"its vocab.json lacks {lacking[0]}")
    return vocabulary


def _with_languages(family: Family, parts: Parts, config: TokenizerConfig, tokens: Mapping[str, int]) -> Parts:
    """Those of `tokens` that look like the family's codes are its languages, so a fine-tune may add some."""
    if family.scheme is None:
        return parts
    codes = {match[1]: index for text, index in tokens.items() if (match := family.token.fullmatch(text))}
    if family is MARIAN:
        sources, targets = ({code: None} if (code := config.get(x, "")) else {} for x in ("source_lang", "target_lang"))
        languages = Languages(family.scheme, sources, codes or targets)
    elif codes:
        # transformers saves English as the source of a tokenizer that was never told one.
        source = config.get("src_lang", "")
        is_meant = source in codes and (source not in _ENGLISH or "tgt_lang" in config.values)
        scheme = Scheme.LAST if family is _NLLB and config.get("legacy_behaviour", False) else family.scheme
        languages = Languages(scheme, codes, codes, source if is_meant else None)
    else:
        return parts
    return parts._replace(settings=replace(parts.settings, languages=languages))
