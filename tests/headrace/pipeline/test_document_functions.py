import itertools

import pytest

import headrace
from headrace import DataError, HeadraceError, PipelineBuilder, SettingsError
from tests.support import corpus
from tests.support.batches import as_bytes, pieces

TEXTS = corpus.documents(600)


@pytest.fixture(scope="module")
def tokenizer(tokenizer_path):
    return headrace.load_tokenizer(tokenizer_path)


@pytest.fixture(params=["grain", "tf.data"])
def of_records(request, tmp_path):
    def builder(records, name="a", **options):
        columns = [*records[0]] if isinstance(records[0], dict) else ["text"]
        if request.param == "tf.data":
            import tensorflow as tf

            rows = {name: [each[name] if isinstance(each, dict) else each for each in records] for name in columns}
            return headrace.TfdsPipelineBuilder(tf.data.Dataset.from_tensor_slices(rows), columns, **options)
        is_text = columns != ["ids"]
        data = headrace.DataOptions(
            grain_train_files=corpus.write_shard(tmp_path / name, records), tokenize_train_data=is_text
        )
        return PipelineBuilder(headrace.discover(data), columns, **options)

    return builder


def is_long(text):
    return len(text) > 300


def test_functions_apply_in_their_order_and_what_is_filtered_out_is_counted(of_records, tokenizer):
    def finished(builder):
        return builder.with_tokenization(tokenizer).with_repeat(2).with_batching(4, 128, pack=False).with_prefetch()

    expected = [text.upper() for text in TEXTS if is_long(text) and "THE" in text.upper()]
    builder = of_records(TEXTS).with_filter(is_long).with_map(str.upper).with_filter(lambda text: "THE" in text)
    steps = [*finished(builder).build_steps()]
    assert as_bytes(step.batch for step in steps) == as_bytes(finished(of_records(expected, "b")).build())
    assert sum(step.filtered_documents for step in steps) == 2 * (len(TEXTS) - len(expected))


def test_resuming_is_exact_and_counts_nothing_twice(of_records, tokenizer):
    plain = (
        of_records(TEXTS)
        .with_tokenization(tokenizer)
        .with_shuffling(1, order_version=2)
        .with_repeat(3)
        .with_batching(8, 256)
    )
    dataset = plain.with_filter(is_long).with_map(str.lower).build_steps()
    steps = [*dataset]
    for at in (0, len(steps) // 3, len(steps) - 2):
        resumed = iter(dataset)
        resumed.set_state(steps[at].state)
        rest = [*resumed]
        assert as_bytes(step.batch for step in rest) == as_bytes(step.batch for step in steps[at + 1 :])
        assert [step.filtered_documents for step in rest] == [step.filtered_documents for step in steps[at + 1 :]]
    with pytest.raises(SettingsError, match="another pipeline"):
        iter(plain.build()).set_state(steps[0].state)


def test_ids_are_arrays_and_pairs_are_dictionaries(of_records, tokenizer):
    def doubled(ids):
        ids *= 2
        return ids

    ids = of_records([{"ids": [1, 2]}, {"ids": [3, 4]}]).with_filter(lambda each: each.sum() > 3).with_map(doubled)
    assert [
        inputs for inputs, _ in pieces(ids.with_repeat(3).with_shuffling(order_version=2).with_batching(1, 8).build())
    ] == [(6, 8)] * 3
    pairs = of_records([{"chosen": "yes", "rejected": "no"}], "b", use_dpo=True).with_tokenization(
        tokenizer, add_bos=False, add_eos=False
    )
    (batch,) = pairs.with_map(lambda pair: pair | {"rejected": "the"}).with_batching(1, 8).build()
    assert tokenizer.decode(batch["rejected"][batch["rejected_segmentation"] > 0]) == "the"


class Panic(BaseException):
    """As a Rust library raises."""


def raising(error):
    def function(_):
        raise error

    return function


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda _: None, SettingsError, "gave None, not a string"),
        (raising(KeyError("mine")), KeyError, "(?s)mine.*On the document of"),
        (raising(StopIteration()), HeadraceError, "StopIteration"),
        (raising(Panic("in Rust")), HeadraceError, "Panic: in Rust"),
        (raising(SystemExit(0)), HeadraceError, "SystemExit"),
    ],
)
def test_no_failure_of_a_worker_hangs_the_pipeline_or_ends_it_quietly(of_records, tokenizer, function, error, message):
    dataset = (
        of_records(TEXTS).with_tokenization(tokenizer).with_map(function).with_batching(4, 64).with_prefetch().build()
    )
    with pytest.raises(error, match=message):
        next(iter(dataset))


def test_a_filter_that_keeps_nothing_does_not_repeat_for_ever(dataset, tokenizer):
    builder = PipelineBuilder(headrace.discover(headrace.DataOptions(dataset_path=dataset))).with_filter(
        lambda _: False
    )
    with pytest.raises(DataError, match="nothing to train on"):
        [*itertools.islice(builder.with_tokenization(tokenizer).with_repeat().with_batching(4, 64).build(), 1)]
