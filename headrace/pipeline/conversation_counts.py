"""Makes every conversation of a split into tokens once, so that what training will meet is known beforehand."""

import dataclasses
import functools

from headrace.cache import Cache, CacheEntry
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import Shard, Split
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.datasets.shard_reading import OpenShard, Reading, describe_damage
from headrace.formats.conversations import holds_messages, is_structure, structure_of
from headrace.formats.interface import Damage, Documents
from headrace.parallel import FanOut
from headrace.pipeline.rows import RowMaker
from headrace.pipeline.spec import PipelineSpec, RefusedRecordError
from headrace.pipeline.tally import Tally
from headrace.schema import Stored
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.tokenizer import chat_of

_BYTES_A_SECOND = 1e6
_LISTED = 5


class ConversationCounts(Stored):
    conversations: int = 0
    tally: Tally = Tally()
    without_target: int = 0
    rewritten: int = 0
    templated: int = 0
    completions: int = 0  # prompts with their answers, as strings that need no template
    refusals: tuple[str, ...] = ()  # the first few, each with its file and record
    refused: int = 0

    def plus(self, other: "ConversationCounts") -> "ConversationCounts":
        summed = ("conversations", "without_target", "rewritten", "templated", "completions", "refused")
        return ConversationCounts(
            tally=self.tally.plus(other.tally),
            refusals=(*self.refusals, *other.refusals)[:_LISTED],
            **{name: getattr(self, name) + getattr(other, name) for name in summed},
        )


def _of_record(rows: RowMaker, job: ShardJob, record: Documents, names_place: bool) -> ConversationCounts:
    try:
        window = rows.window([record])
    except RefusedRecordError as error:
        damage = Damage("refused", record.positions[0], 0, str(error.__cause__))
        named = (describe_damage(damage, job.shard, job.reading.format),) if names_place else ()
        return ConversationCounts(conversations=1, refused=1, refusals=named)
    tally = Tally.of_rows(window.tallies).plus(window.outside_rows)
    is_templated = any(holds_messages(value) for (value,) in record.columns)
    return ConversationCounts(
        conversations=1,
        tally=tally,
        without_target=int(not tally.tokens and not tally.cut_documents),
        rewritten=window.rewritten_documents,
        templated=int(is_templated),
        completions=int(not is_templated and bool(structure_of(record.columns[0][0])["prompt"])),
    )


def _of_shard(job: ShardJob, row_maker: type[RowMaker], spec: PipelineSpec, tokenizer_path: str) -> ConversationCounts:
    rows = row_maker(dataclasses.replace(spec, tokenizer=load_tokenizer(tokenizer_path)))
    counts = ConversationCounts()
    for part in OpenShard(job.shard, job.reading).read_all():
        for position, *values in zip(part.positions, *part.columns, strict=True):
            if any(map(is_structure, values)):  # preference pairs may be strings
                record = Documents([[each] for each in values], [position], [], job.shard.file.path)
                counts = counts.plus(_of_record(rows, job, record, counts.refused < _LISTED))
            else:
                counts = counts.replace(completions=counts.completions + 1)
    job.entry.save(counts)
    return counts


def count_conversations(
    split: Split, row_maker: type[RowMaker], spec: PipelineSpec, tokenizer_path: str, cache: Cache, fan_out: FanOut
) -> tuple[ConversationCounts, bool]:
    """With whether the cache had all of it. `spec` has no tokenizer, which could not be sent to a worker."""
    tokenizer = load_tokenizer(tokenizer_path)
    rows = (spec.length, spec.truncate, spec.bos, spec.eos)
    encoding = (tokenizer.fingerprint, tokenizer.cache_marks, chat_of(tokenizer), *rows)

    def entry(shard: Shard, reading: Reading) -> CacheEntry:
        return cache.entry("conversations", 2, shard.version, reading.cache_key, row_maker.__name__, encoding)

    count = functools.partial(_of_shard, row_maker=row_maker, spec=spec, tokenizer_path=tokenizer_path)
    mapper = ShardMapper[ShardJob, ConversationCounts](
        lambda job: job.entry.load(ConversationCounts), count, _BYTES_A_SECOND
    )
    results, computed = mapper.map(shard_jobs(laid_out(split, cache), entry), fan_out, None)
    return functools.reduce(ConversationCounts.plus, results, ConversationCounts()), not computed
