"""Any of our tokenizers as one of Hugging Face's library that gives the same ids."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers

from headrace.tokenizers.huggingface import load_exact
from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.tiktoken import SPLIT_PATTERN, TikTokenTokenizer
from headrace.tokenizers.tokenizer import Tokenizer

_SPACE = "\u2581"


def _merges(ranks: Mapping[str, float], parts: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, in the order in which BPE prefers the third."""
    ordered = sorted(ranks, key=ranks.__getitem__)
    splits = ((token[:at], token[at:]) for token in ordered for at in range(1, len(token)))
    return [(left, right) for left, right in splits if left in parts and right in parts]


def _from_sentencepiece(content: bytes, for_chat: bool) -> tokenizers.Tokenizer:
    proto = sentencepiece_model_pb2.ModelProto.FromString(content)
    spec, kinds, trained = proto.normalizer_spec, proto.SentencePiece, proto.trainer_spec
    if trained.model_type == trained.UNIGRAM:
        # Hugging Face would match "<s>" or "<0x41>" in text; such a score makes spelling it out win.
        lowest = min(piece.score for piece in proto.pieces)
        in_text = kinds.NORMAL, kinds.USER_DEFINED
        scores = [(each.piece, each.score if each.type in in_text else 20 * lowest) for each in proto.pieces]
        model = models.Unigram(scores, trained.unk_id, trained.byte_fallback)
    else:
        ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == kinds.NORMAL}
        vocabulary = {piece.piece: id for id, piece in enumerate(proto.pieces)}
        unknown = proto.pieces[trained.unk_id].piece
        merges, fallback = _merges(ranks, ranks), trained.byte_fallback
        model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=fallback)
    converted = tokenizers.Tokenizer(model)
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| (?= )"), "")]
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        if for_chat:  # a normalizer would also put the space after each marker
            converted.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        else:
            steps.append(normalizers.Prepend(_SPACE))
        undo.append(decoders.Strip(" ", 1, 0))
    converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    converted.decoder = decoders.Sequence(undo)
    special = [piece.piece for piece in proto.pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)]
    converted.add_special_tokens(special)
    return converted


def _from_tiktoken(tokenizer: TikTokenTokenizer) -> tokenizers.Tokenizer:
    # Byte-level BPE writes each byte as a printable character: itself, or else the next one from U+0100 on.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    characters = {byte: chr(byte) for byte in printable} | {byte: chr(256 + at) for at, byte in enumerate(others)}
    ranks = {token.decode("latin-1").translate(characters): rank for token, rank in tokenizer.ranks.items()}
    converted = tokenizers.Tokenizer(models.BPE(ranks, _merges(ranks, ranks), ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    converted.decoder = decoders.ByteLevel()
    converted.add_special_tokens([*tokenizer.special_tokens])
    return converted


def as_huggingface(tokenizer: Tokenizer, for_chat: bool = False) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, TikTokenTokenizer):
        return _from_tiktoken(tokenizer)
    if tokenizer.type == TokenizerType.SENTENCEPIECE:
        return _from_sentencepiece(tokenizer.content, for_chat)
    return load_exact(tokenizer.content, spells=False)


def starts_texts_with_bos(tokenizer: Tokenizer) -> bool:
    """As transformers would use it."""
    if tokenizer.type != TokenizerType.HUGGINGFACE or tokenizer.bos_id is None:
        return tokenizer.bos_id is not None
    return bool(tokenizers.Tokenizer.from_buffer(tokenizer.content).encode("").ids[:1] == [tokenizer.bos_id])
