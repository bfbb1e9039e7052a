import itertools

import pytest
import tensorflow as tf

import headrace
from headrace import PipelineBuilder, SettingsError, TfdsPipelineBuilder
from headrace.pipeline.tfds_builder import tf_dataset
from tests.support import corpus
from tests.support.batches import as_bytes, pieces


@pytest.fixture(scope="module")
def tokenizer(tokenizer_path):
    return headrace.load_tokenizer(tokenizer_path)


@pytest.fixture
def both(tmp_path, cache_dir):
    def both(records, columns=("text",), split="train", token_ids=False, **arguments):
        corpus.write_dataset(tmp_path / "data", {"train": records}, 3)
        options = headrace.DataOptions(
            dataset_path=tmp_path / "data",
            train_split=split,
            train_data_columns=columns,
            use_dpo=len(columns) > 1,
            tokenize_train_data=not token_ids,
        )
        manifest = headrace.validate(headrace.discover(options), cache_dir=cache_dir).require_ok()
        arguments["use_dpo"] = len(columns) > 1
        return PipelineBuilder(manifest, **arguments), TfdsPipelineBuilder(
            tf_dataset(manifest, manifest.train), columns, **arguments
        )

    return both


@pytest.mark.parametrize(("split", "truncate", "host"), [("train", False, 0), ("train[10%:-7]", True, 1)])
def test_unshuffled_and_unpacked_both_builders_give_equal_batches(both, tokenizer, split, truncate, host):
    batches = []
    for builder in both(corpus.documents(1500, mean_words=15), split=split, host_index=host, host_count=2):
        builder = builder.with_tokenization(tokenizer).with_repeat(2).with_shift().with_batching(6, 40, pack=False)
        batches.append(as_bytes((builder.with_truncation() if truncate else builder).with_prefetch().build()))
    assert batches[0] == batches[1] and len(batches[0]) > 400


def test_shuffled_and_packed_it_loses_nothing_and_restores(both):
    records = [{"ids": list(range(at % 37))} for at in range(2500)]
    ours, theirs = (
        builder.with_shuffling(3).with_repeat(2).with_shift().with_batching(16, 32).build()
        for builder in both(records, ("ids",), token_ids=True)
    )
    batches = list(theirs)
    assert sorted(pieces(batches)) == sorted(pieces(ours))
    first, second = iter(theirs), iter(theirs)
    list(itertools.islice(first, 120))
    second.set_state(first.get_state())
    assert as_bytes(second) == as_bytes(batches[120:]) != []


def test_preference_pairs_with_and_without_a_prompt_column(both):
    with_prompt = [{"p": [5, 6], "c": [7], "r": [8, 9]}] * 3
    without = [{"c": [5, 6, 7], "r": [5, 6, 8, 9]}] * 3
    for records in (with_prompt, without):
        for builder in both(records, tuple(records[0]), token_ids=True):
            (batch,) = builder.with_batching(4, 5).build()
            assert {name: array[0].tolist() for name, array in batch.items()} == {
                "chosen": [5, 6, 7, 0, 0],
                "chosen_segmentation": [1, 1, 1, 0, 0],
                "chosen_position": [0, 1, 2, 0, 0],
                "chosen_response": [0, 0, 1, 0, 0],
                "rejected": [5, 6, 8, 9, 0],
                "rejected_segmentation": [1, 1, 1, 1, 0],
                "rejected_position": [0, 1, 2, 3, 0],
                "rejected_response": [0, 0, 1, 1, 0],
            }
            assert not any(array[3].any() for array in batch.values())


def test_a_pair_gets_one_bos_and_one_eos_and_a_long_one_is_cut_only_on_request(both, tokenizer):
    record = {"prompt": "the name of the class " * 9, "chosen": "yes", "rejected": "no " * 40}
    prompt, chosen, rejected = map(tokenizer.encode, record.values())
    for builder in both([record] * 3, tuple(record)):
        builder = builder.with_tokenization(tokenizer)
        whole = next(iter(builder.with_batching(1, 200).build()))
        assert whole["chosen"][whole["chosen_segmentation"] > 0].tolist() == [1, *prompt, *chosen, 2]
        with pytest.raises(SettingsError, match="use_truncation=true"):
            next(iter(builder.with_batching(1, 21).build()))
        cut = next(iter(builder.with_truncation().with_batching(1, 21).build_steps()))
        assert cut.batch["rejected"].tolist() == [[1, *prompt[-10:], *rejected[:10]]]
        assert cut.tally.dropped_tokens == len(prompt) - 10 + len(rejected) + 1 - 10


def test_a_wrong_column_lists_those_found():
    with pytest.raises(SettingsError, match=r"body \(text\), label \(int32"):
        TfdsPipelineBuilder(tf.data.Dataset.from_tensor_slices({"body": ["a"], "label": [1]}))
