import collections
import hashlib
import itertools
import os
import pathlib

import numpy as np
import pytest
import sentencepiece

import headrace
from headrace import DataError, PipelineBuilder, SettingsError
from headrace.cache import Cache
from headrace.datasets.blocks import BlockSource
from headrace.permutation import permute
from headrace.pipeline.pretokenize import pretokenize
from headrace.pipeline.tally import Tally
from headrace.pipeline.windows import default_lanes
from tests.support import corpus
from tests.support.batches import as_bytes, joined, pieces


@pytest.fixture(scope="module")
def tokenizer(tokenizer_path):
    return headrace.load_tokenizer(tokenizer_path)


def discover(pattern, **options):
    return headrace.discover(headrace.DataOptions(grain_train_files=pattern, **options))


def of_ids(pattern):
    return discover(pattern, train_data_columns=["ids"], tokenize_train_data=False)


def write_ids(path, documents, file_format="tfrecord"):
    return corpus.write_shard(path, [{"ids": ids} for ids in documents], file_format)


def total(steps):
    return Tally(*map(sum, zip(*(step.tally for step in steps))))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 65_537])
def test_a_permutation_loses_nothing(size):
    assert sorted(permute(range(size), size, 3, 1).tolist()) == list(range(size))


def test_the_order_of_stored_runs_never_changes(tmp_path):
    """If this fails, runs that were saved earlier would resume on other batches."""
    assert permute(range(10), 10, 0, 0, 0).tolist() == [1, 7, 2, 8, 4, 3, 6, 5, 9, 0]
    assert permute([0, 5_999_999], 6_000_000, 7, 0, 2).tolist() == [1130715, 4184654]
    for source, count in enumerate([9000, 500]):
        write_ids(tmp_path / f"{source}", [[(at * 31 + n) % 999 for n in range(at * at % 701)] for at in range(count)])
    builder = (
        PipelineBuilder(of_ids(f"{tmp_path}/0,0.7;{tmp_path}/1,0.3")).with_shuffling(5).with_repeat(2).with_shift()
    )
    digest = hashlib.sha256()
    for batch in builder.with_batching(16, 512, lanes=4).build():
        digest.update(batch["inputs"].astype("<i4").tobytes())
    assert digest.hexdigest()[:16] == "2949e14b710c6f7c"


@pytest.mark.parametrize("file_format", corpus.FORMATS)
def test_token_ids_keep_file_order_and_the_token_after_a_cut_is_predicted(tmp_path, file_format):
    path = write_ids(tmp_path / "a", [[0, 1, 2], [9], [3, 4, 5, 6, 7, 8]], file_format)
    (step,) = PipelineBuilder(of_ids(path)).with_shift().with_batching(4, 3, pack=False).build_steps()
    assert step.batch["inputs"].tolist() == [[0, 1, 0], [3, 4, 5], [6, 7, 0], [0, 0, 0]]
    assert step.batch["targets"].tolist() == [[1, 2, 0], [4, 5, 6], [7, 8, 0], [0, 0, 0]]
    assert step.batch["targets_segmentation"].tolist() == [[1, 1, 0], [1, 1, 1], [1, 1, 0], [0, 0, 0]]
    assert step.tally == Tally(rows=3, tokens=7, documents=3, cut_documents=1, lone_tokens=1)


def test_truncation_reports_what_it_cuts_off(tmp_path):
    builder = PipelineBuilder(of_ids(write_ids(tmp_path / "a", [range(10), range(3)]))).with_truncation().with_shift()
    (step,) = builder.with_batching(2, 4).build_steps()
    assert (pieces([step.batch]), step.tally.dropped_tokens) == ([((0, 1, 2, 3), (1, 2, 3, 4)), ((0, 1), (1, 2))], 5)


@pytest.mark.parametrize("lanes", [1, 2])
def test_drop_remainder_gives_only_full_batches_on_any_hosts(tmp_path, caplog, lanes):
    manifest = of_ids(write_ids(tmp_path / "a", [[at] * 100 for at in range(203)]))

    def build(host, hosts):
        builder = PipelineBuilder(manifest, host_index=host, host_count=hosts)
        return builder.with_batching(4, 100, drop_remainder=True, lanes=lanes).build()

    batches = list(build(0, 1))
    assert all(batch["inputs_segmentation"].all() for batch in batches) and len(batches) >= 40
    assert f"last {100 * (203 - 4 * len(batches)):,} tokens" in caplog.text
    assert as_bytes(map(joined, zip(build(0, 2), build(1, 2), strict=True))) == as_bytes(batches)


def test_a_mixture_is_weighted_by_tokens_not_documents(tmp_path):
    write_ids(tmp_path / "short", [[1] * 5] * 3000, "parquet")
    write_ids(tmp_path / "long", [[2] * 90] * 300)
    builder = PipelineBuilder(of_ids(f"{tmp_path}/short,0.3;{tmp_path}/long,0.7")).with_shuffling().with_repeat()
    for pack in (True, False):
        batches = list(itertools.islice(builder.with_batching(32, 100, pack=pack, lanes=32).build(), 300))
        counts = np.bincount(joined(batches)["inputs"].ravel())
        assert counts[1] / counts[1:].sum() == pytest.approx(0.3, abs=0.01)
        assert {1, 2} <= set(batches[0]["inputs"].ravel())


def test_shuffling_mixes_a_sorted_corpus_and_differs_by_epoch_and_seed(tmp_path):
    manifest = of_ids(write_ids(tmp_path / "a", [[at] * 256 for at in range(16_000)]))

    def order(seed, epochs):
        builder = PipelineBuilder(manifest).with_shuffling(seed).with_repeat(epochs).with_batching(64, 256)
        return joined(list(builder.build()))["inputs"][:, 0]

    first, second = order(0, 2).reshape(2, -1)
    assert np.histogram(first[:640], 10, (0, 16_000))[0].min() > 25
    assert max(abs(np.corrcoef(first, other)[0, 1]) for other in (second, order(1, 1), range(16_000))) < 0.1
    assert np.array_equal(first, order(0, 1))  # the number of epochs does not change the first


def test_lanes_follow_the_data_and_the_batch():
    assert [default_lanes(size, 48, 2048) for size in (2e6, 1 << 30, 750 << 30)] == [1, 24, 48]
    assert [default_lanes(750 << 30, batch, 2048) for batch in (7, 1024)] == [7, 64]


@pytest.fixture
def blocks_read(monkeypatch):
    counts, read = [], BlockSource.read
    monkeypatch.setattr(BlockSource, "read", lambda self, blocks: counts.append(len(blocks)) or read(self, blocks))
    return counts


def test_restoring_at_step_a_million_reads_one_window(tmp_path, blocks_read):
    builder = PipelineBuilder(of_ids(write_ids(tmp_path / "a", [[at] * 8 for at in range(400)])))
    dataset = builder.with_shuffling().with_repeat().with_batching(4, 8).build()
    for step in (10, 1_000_000):
        iterator = iter(dataset)
        blocks_read.clear()
        iterator.set_state(iterator.get_state() | {"step": step, "lanes": {"0": [[*divmod(4 * step, 400), 32 * step]]}})
        assert next(iterator)["inputs_segmentation"].all() and len(blocks_read) == 1


def test_the_first_batch_reads_as_little_from_many_shards_as_from_few(tmp_path, blocks_read):
    shard = write_ids(tmp_path / "shard", [[at] * 4000 for at in range(500)])
    for count in (200, 10_000):
        (tmp_path / str(count)).mkdir()
        for at in range(count):
            os.symlink(shard, tmp_path / f"{count}/{at}")
        next(
            iter(
                PipelineBuilder(of_ids(tmp_path / f"{count}/*")).with_shuffling().with_batching(8, 256, lanes=1).build()
            )
        )
    few_sampled, few, many_sampled, many = blocks_read  # data that is not validated is known by a sample
    assert many <= few < 300 and few_sampled == many_sampled == 4


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_quick_full_and_no_validation_give_the_same_batches(tmp_path, cache_dir, tokenizer, compression):
    for name, kind in [("plain", ""), ("other", compression)]:
        corpus.write_dataset(tmp_path / name, {"train": corpus.documents(900)}, 3, compression=kind)
    manifest = discover(tmp_path / "other/*")
    checked = [
        headrace.validate(manifest, headrace.CheckOptions(validation=mode), cache_dir=cache_dir)
        for mode in ("quick", "full")
    ]
    batches = [
        as_bytes(
            PipelineBuilder(each, cache_dir=cache_dir)
            .with_tokenization(tokenizer)
            .with_shuffling()
            .with_batching(8, 256, lanes=2)
            .build()
        )
        for each in (discover(tmp_path / "plain/*"), manifest, *(report.require_ok() for report in checked))
    ]
    assert all(each == batches[0] for each in batches)


def test_skip_under_quick_counts_damage_once_and_fails_past_the_limit(tmp_path, cache_dir):
    path = write_ids(tmp_path / "a", [[at] * 200 for at in range(1000)])
    offsets = corpus.record_offsets(path)
    for record, inside in [(400, 1), (600, 50)]:
        corpus.flip(path, offsets[record] + inside)

    def steps(limit, host=0):
        options = headrace.CheckOptions(validation="quick", on_bad_data="skip", max_bad_fraction=limit)
        builder = PipelineBuilder(
            headrace.validate(of_ids(path), options, cache_dir=cache_dir).require_ok(), host_index=host, host_count=2
        )
        return list(builder.with_shuffling().with_repeat(2).with_batching(8, 200, lanes=1).build_steps())

    both = steps(0.01, 0) + steps(0.01, 1)
    seen = collections.Counter(inputs[0] for inputs, _ in pieces(step.batch for step in both))
    assert seen == dict.fromkeys(set(range(1000)) - {400, 600}, 2) and total(both).skipped_records == 2
    with pytest.raises(DataError, match="max_bad_fraction"):
        steps(0.001)


def test_ids_outside_the_vocabulary_and_data_without_pairs_are_refused_at_read_time(tmp_path):
    with pytest.raises(DataError, match="holds the id 50"):
        list(PipelineBuilder(of_ids(write_ids(tmp_path / "a", [[1, 50]])), vocab_size=50).with_batching(1, 4).build())
    with pytest.raises(DataError, match="nothing to train on"):
        list(
            PipelineBuilder(of_ids(write_ids(tmp_path / "b", [[1]])))
            .with_shift()
            .with_repeat()
            .with_batching(1, 4)
            .build()
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, t: PipelineBuilder(m).with_tokenization(t), "with_batching"),
        (lambda m, t: PipelineBuilder(m).with_batching(4, 8), "call with_tokenization"),
        (lambda m, t: PipelineBuilder(m).with_batching(0, 8), "batch_size must be"),
        (lambda m, t: PipelineBuilder(m).with_repeat(2).with_repeat(3), "called twice"),
        (lambda m, t: PipelineBuilder(m).with_tokenization(t).with_batching(4, 8, lanes=3), "does not divide"),
        (lambda m, t: PipelineBuilder(m, host_index=2, host_count=2).with_batching(4, 8), "not one of 2 hosts"),
        (lambda m, t: PipelineBuilder(m, split="eval"), "no split 'eval'"),
        (lambda m, t: PipelineBuilder(m, ["a", "b"]).with_tokenization(t).with_batching(4, 8), "use_dpo=True"),
        (
            lambda m, t: (
                PipelineBuilder(m, ["a", "b"], use_dpo=True).with_tokenization(t).with_batching(4, 8, pack=True)
            ),
            "not packed",
        ),
        (
            lambda m, t: (
                PipelineBuilder(m, ["a", "b"], use_dpo=True).with_tokenization(t).with_shift().with_batching(4, 8)
            ),
            "not shifted",
        ),
    ],
)
def test_nonsense_is_refused_when_built(dataset, tokenizer, build, message):
    with pytest.raises(SettingsError, match=message):
        build(headrace.discover(headrace.DataOptions(dataset_path=dataset, eval_split="none")), tokenizer).build()


def test_another_pipeline_s_state_is_refused(tmp_path):
    builder = PipelineBuilder(of_ids(write_ids(tmp_path / "a", [[1, 2]]))).with_batching(1, 4)
    with pytest.raises(SettingsError, match="another pipeline"):
        iter(builder.with_shuffling(1).build()).set_state(iter(builder.with_shuffling(2).build()).get_state())


def test_pretokenized_shards_hold_the_same_tokens_and_unfinished_ones_are_never_used(
    tmp_path, cache_dir, tokenizer, tokenizer_path
):
    texts = corpus.documents(200)
    corpus.write_dataset(tmp_path / "data", {"train": texts}, 3, "parquet")
    manifest = headrace.validate(discover(tmp_path / "data/*"), cache_dir=cache_dir).require_ok()
    report = headrace.train_tokenizer(
        manifest, headrace.TokenizerOptions(tokenizer_path=tokenizer_path), cache_dir=cache_dir
    )
    first = pretokenize(manifest, report, Cache(cache_dir))
    paths = [pathlib.Path(shard.file.path) for shard in first.manifest.train.shards]
    os.truncate(paths[0], 100)
    (paths[1].parent / "result.json").unlink()
    again = pretokenize(manifest, report, Cache(cache_dir))
    assert (
        first.shards_written,
        again.shards_written,
        pretokenize(manifest, report, Cache(cache_dir)).shards_written,
    ) == (3, 2, 0)

    import tensorflow as tf

    records = map(
        tf.train.Example.FromString,
        tf.data.TFRecordDataset([s.file.path for s in again.manifest.train.shards]).as_numpy_iterator(),
    )
    written = [list(record.features.feature["text"].int64_list.value) for record in records]
    assert written == sentencepiece.SentencePieceProcessor(tokenizer_path).encode(texts)
    streamed, stored = (
        sorted(pieces(PipelineBuilder(each).with_tokenization(tokenizer).with_shift().with_batching(4, 64).build()))
        for each in (manifest, again.manifest)
    )
    assert streamed == stored


def test_rows_of_the_c4_sample_are_99_percent_full(real_data, cache_dir):
    manifest = headrace.discover(headrace.DataOptions(dataset_path=real_data / "tfds"))
    report = headrace.train_tokenizer(
        manifest, headrace.TokenizerOptions(vocab_size=8192, tokenizer_algorithm="bpe"), cache_dir=cache_dir
    )
    builder = (
        PipelineBuilder(manifest).with_tokenization(headrace.load_tokenizer(report.path)).with_shuffling().with_shift()
    )
    batches = list(builder.with_repeat(3).with_batching(48, 2048).build())[:-1]
    assert (joined(batches)["targets_segmentation"] > 0).mean() >= 0.99


@pytest.mark.parametrize("validation", [None, "quick", "full"])
def test_a_state_fits_a_copy_of_its_data_and_no_other_of_the_same_size(tmp_path, cache_dir, tokenizer, validation):
    def batches(name, texts):
        manifest = discover(corpus.write_shard(tmp_path / name, texts))
        if validation:
            manifest = headrace.validate(
                manifest, headrace.CheckOptions(validation=validation), cache_dir=cache_dir
            ).manifest
        return iter(PipelineBuilder(manifest).with_tokenization(tokenizer).with_batching(2, 32).build())

    state = batches("a", texts := corpus.documents(50)).get_state()
    batches("copy", texts).set_state(state)
    with pytest.raises(SettingsError, match="saved by another pipeline"):
        batches("b", [text.swapcase() for text in texts]).set_state(state)
