"""Trains a SentencePiece model that loses nothing, or checks a given tokenizer against the data."""

import collections
import itertools
import logging
import math
import re
from collections.abc import Iterator

from sentencepiece import sentencepiece_model_pb2

from headrace.cache import Cache, CacheEntry
from headrace.datasets.blocks import block_sources, laid_out, preview
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import DataError, SettingsError
from headrace.formats.conversations import holds_messages, readable
from headrace.schema import Role, Stored, fields_with
from headrace.tokenizers.chat_files import ChatSettings
from headrace.tokenizers.loading import load_tokenizer, read_templates
from headrace.tokenizers.options import DEFAULT_VOCAB_SIZE, SpecialTokenRule, TokenizerOptions, TokenizerType
from headrace.tokenizers.report import TokenizerReport, lost_share, measure
from headrace.tokenizers.sampling import sample_text
from headrace.tokenizers.sentencepiece import SentencePieceTokenizer
from headrace.tokenizers.tokenizer import Tokenizer, chat_of, with_chat
from headrace.tokenizers.trainer_process import TrainerRefusedError, train_apart

log = logging.getLogger(__name__)


_SEARCHED_BYTES = 16 << 20  # of each source
_CHECKED_CHARS = 500_000
_MOST_LOST = 0.1  # of the characters
_SENTENCE_CHARS = 1000  # at four bytes each, still under the 4,192 past which SentencePiece skips a sentence
_TRAINER_SETTINGS = {
    # Nothing is normalized, and any character can be spelled in bytes.
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,
    "byte_fallback": True,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
    # Unigram's result depends on the number of threads, so it must not follow the machine's cores.
    "num_threads": 16,
}


class TypedTokens(Stored):
    """The special tokens, such as `</s>`, that stand typed in a dataset's text."""

    counts: dict[str, int]  # the most frequent first
    share: float  # of the data that was searched


def count_typed(split: Split, tokenizer: Tokenizer, cache: Cache) -> TypedTokens:
    if split.columns.token_ids or not tokenizer.special_tokens:
        return TypedTokens(counts={}, share=1)
    entry = cache.entry("special-tokens", 1, split.content_fingerprint, tokenizer.fingerprint)
    if known := entry.load(TypedTokens):
        return known
    counts: collections.Counter[bytes] = collections.Counter()
    sources = block_sources(laid_out(split, cache), skip_damage=True)
    searched = 0.0
    for source in filter(None, sources):
        blocks = range(0, len(source), math.ceil(source.data_bytes / _SEARCHED_BYTES) or 1)
        searched += source.data_bytes * len(blocks) / len(source)
        for text in (text for part in source.read_each(blocks) for text in itertools.chain(*part.columns)):
            if split.is_plain_text or holds_messages(text):  # tuning's other text has them as tokens
                counts.update(match[0] for match in tokenizer.special_pattern.finditer(readable(text)))
    share = searched / max(sum(source.data_bytes for source in sources), 1)
    found = TypedTokens(counts={text.decode(): count for text, count in counts.most_common()}, share=share)
    entry.save(found)
    return found


def _sentences(texts: list[str]) -> Iterator[str]:
    # SentencePiece reserves U+2585, and skips a whole sentence that holds it.
    for text in (part for whole in texts for part in whole.split("\u2585")):
        start = 0
        while start < len(text):
            stop = start + _SENTENCE_CHARS
            if stop < len(text):
                space = text.rfind(" ", start + 1, stop)  # a piece begins with its space
                stop = space if space > 0 else stop
            yield text[start:stop]
            start = stop


def _with_exact_scores(model: bytes) -> bytes:
    """Unigram can split a run like "-----" in several equally good ways, and rounding error then picks one:
    in float32 here, in float64 in transformers. Sums of multiples of 1/32 are exact in both."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 32) / 32
    return bytes(proto.SerializeToString(deterministic=True))


def _train(texts: list[str], options: TokenizerOptions) -> Tokenizer:
    size = options.vocab_size or DEFAULT_VOCAB_SIZE
    if not any(text.strip() for text in texts):
        raise DataError("The training data holds no text to train a tokenizer on.")
    chars = sum(map(len, texts))
    log.info(f"Training a {options.tokenizer_algorithm} tokenizer on {chars:,} characters.")
    settings = {"vocab_size": size, "model_type": options.tokenizer_algorithm}
    settings |= {"train_extremely_large_corpus": chars > 1 << 30}
    try:
        model = train_apart(_sentences(texts), chars, settings | _TRAINER_SETTINGS)
    except TrainerRefusedError as error:
        if most := re.search(r"set it to a value <= (\d+)", str(error)):
            raise SettingsError(
                f"vocab_size={size} is too large for a sample of {chars:,} characters. "
                f"The largest that works is vocab_size={most[1]}."
            ) from error
        least = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        need = f"at least vocab_size={least[1]}" if least else "more"
        if least or size < 260:
            raise SettingsError(
                f"vocab_size={size} is too small: the 256 bytes and this text's characters need {need}."
            ) from error
        raise DataError(f"SentencePiece cannot train on this text: {error}") from error
    return SentencePieceTokenizer(_with_exact_scores(model))


def _text_splits(manifest: Manifest) -> list[Split]:
    return [split for split in (*manifest.eval_sets.values(), manifest.train) if not split.columns.token_ids]


def _cached(entry: CacheEntry) -> TokenizerReport | None:
    report = entry.load(TokenizerReport)
    try:
        intact = report and load_tokenizer(report.path).fingerprint == report.fingerprint
    except SettingsError:
        return None
    return report.replace(cached=True) if report and intact else None


def _rule_marks(rule: SpecialTokenRule | None) -> list[str]:
    return [rule] if rule == "parse" else []


def _trained(manifest: Manifest, options: TokenizerOptions, cache: Cache) -> TokenizerReport:
    if options.tokenizer_type not in (None, TokenizerType.SENTENCEPIECE):
        raise SettingsError(
            f"tokenizer_type={options.tokenizer_type} needs tokenizer_path; only sentencepiece is trained."
        )
    if manifest.train.columns.token_ids:
        raise SettingsError("A tokenizer cannot be trained on token ids. Give tokenizer_path, or a text column.")
    settings = fields_with(Role.TOKENIZER, options)
    del settings["tokenizer_type"]  # unset and sentencepiece are the same here
    settings.pop("chat_template_path", None)
    entry = cache.entry(
        "tokenizer", 1, manifest.content_fingerprint, settings, *_rule_marks(options.special_tokens_in_text)
    )
    if report := _cached(entry):
        return report
    skip = manifest.max_bad_fraction is not None
    train = laid_out(manifest.train, cache)
    texts, held_out = sample_text(train, options.max_corpus_chars, options.tokenizer_seed, skip, _CHECKED_CHARS)
    tokenizer = _train(texts, options)
    tokenizer.special_tokens_in_text = options.special_tokens_in_text or "spell"
    if (first := _text_splits(manifest)[0]) is not manifest.train:
        held_out = sample_text(laid_out(first, cache), _CHECKED_CHARS, options.tokenizer_seed, skip).texts
    path, figures = tokenizer.save(entry.folder), measure(tokenizer, held_out or texts)
    chars = sum(map(len, texts))
    report = TokenizerReport(path=path, trained=True, training_chars=chars, held_out=bool(held_out), **figures)
    entry.save(report)
    return report


def _given(manifest: Manifest, options: TokenizerOptions, cache: Cache) -> TokenizerReport:
    tokenizer = load_tokenizer(
        options.tokenizer_path, options.tokenizer_type, special_tokens_in_text=options.special_tokens_in_text
    )
    if options.vocab_size and options.vocab_size < tokenizer.vocab_size:
        raise SettingsError(
            f"vocab_size={options.vocab_size} is smaller than the {tokenizer.vocab_size} tokens of "
            f"{options.tokenizer_path}. Leave vocab_size unset, and it follows the tokenizer."
        )
    splits = _text_splits(manifest)[:1]
    data, rule = [split.content_fingerprint for split in splits], _rule_marks(tokenizer.special_tokens_in_text)
    chat = [chat_of(tokenizer)] if chat_of(tokenizer) != ChatSettings() else []
    entry = cache.entry("tokenizer", 2 if rule else 1, tokenizer.fingerprint, data, *rule, *chat)
    if report := _cached(entry):
        return report
    skip = manifest.max_bad_fraction is not None
    texts = preview(laid_out(splits[0], cache), _CHECKED_CHARS, skip) if splits else []
    path, figures = tokenizer.save(entry.folder), measure(tokenizer, texts)
    report = TokenizerReport(path=path, trained=False, training_chars=0, held_out=True, **figures)
    entry.save(report)
    return report


def require_text_survives(manifest: Manifest, report: TokenizerReport, cache: Cache) -> None:
    """Unknown tokens are easy to predict, so a model that saw little else would end with a fine score."""
    if manifest.train.columns.token_ids:
        return
    texts = preview(laid_out(manifest.train, cache), _CHECKED_CHARS // 10, manifest.max_bad_fraction is not None)
    if (lost := lost_share(load_tokenizer(report.path), texts)) > _MOST_LOST:
        raise SettingsError(
            f"The tokenizer has no tokens for {lost:.0%} of the characters in a sample of the training text. "
            "Give one that covers this text as tokenizer_path, or leave that unset to train one."
        )


def _with_template(report: TokenizerReport, path: str, cache: Cache) -> TokenizerReport:
    tokenizer = with_chat(load_tokenizer(report.path), **read_templates(path))
    entry = cache.entry("tokenizer", 1, tokenizer.fingerprint, tokenizer.cache_marks, chat_of(tokenizer))
    saved = _cached(entry)
    if not saved:
        saved = report.replace(path=tokenizer.save(entry.folder))
        entry.save(saved)
    return report.replace(path=saved.path)


def train_tokenizer(
    manifest: Manifest, options: TokenizerOptions | None = None, *, cache_dir: str | None = None
) -> TokenizerReport:
    """Trains SentencePiece on a seeded sample of the training data, and measures it on held-out text.

    With `tokenizer_path`, that tokenizer is measured instead. The model is kept in `cache_dir`.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> report = headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=512))
    >>> report.vocab_size, report.round_trip
    (512, 1.0)
    """
    options, cache = options or TokenizerOptions(), Cache(cache_dir)
    report = (_given if options.tokenizer_path else _trained)(manifest, options, cache)
    if options.chat_template_path:
        report = _with_template(report, options.chat_template_path, cache)
    typed = count_typed(manifest.train, load_tokenizer(report.path), cache)
    return report.replace(typed_special_tokens=typed.counts, searched_share=typed.share)
