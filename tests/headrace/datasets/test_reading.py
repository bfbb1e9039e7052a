import subprocess
import sys

import pytest
import tensorflow as tf

import headrace
from tests.support import corpus


def values(feature):
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def by_tensorflow(path, message):
    return [message.FromString(record) for record in tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator()]


def check_examples(path):
    expected = [
        {k: values(v) for k, v in each.features.feature.items()} for each in by_tensorflow(path, tf.train.Example)
    ]
    assert list(headrace.read_examples(path)) == expected
    return len(expected)


def check_sequence_examples(path):
    expected = [
        (
            {name: values(feature) for name, feature in each.context.feature.items()},
            {name: [*map(values, steps.feature)] for name, steps in each.feature_lists.feature_list.items()},
        )
        for each in by_tensorflow(path, tf.train.SequenceExample)
    ]
    assert list(headrace.read_sequence_examples(path)) == expected
    return len(expected)


def test_all_kinds_of_feature_read_as_in_tensorflow(tmp_path):
    features = {
        "bytes": {"bytes_list": {"value": [b"\xff", b""]}},
        "floats": {"float_list": {"value": [0.1, -3e30]}},
        "ints": {"int64_list": {"value": [-(2**63), 2**63 - 1]}},
        "empty": {},
    }
    lists = {"steps": {"feature": list(features.values())}, "none": {}}
    plain = tf.train.Example(features={"feature": features})
    sequence = tf.train.SequenceExample(context={"feature": features}, feature_lists={"feature_list": lists})
    assert check_examples(corpus.write_payloads(tmp_path / "a", [plain.SerializeToString(), b""], "GZIP")) == 2
    assert check_sequence_examples(corpus.write_payloads(tmp_path / "b", [sequence.SerializeToString()], "GZIP")) == 1


def test_public_files_read_as_in_tensorflow(real_data):
    assert check_examples(real_data / "tfx/penguin-examples.gz") == 234
    assert check_sequence_examples(real_data / "tfx/sequence-examples.gz") == 4500


def test_damage_raises_after_the_records_before_it(tmp_path):
    path = corpus.write_shard(tmp_path / "a", ["one", "two", "three"])
    corpus.flip(path, (offset := corpus.record_offsets(path)[1]) + 14)
    records = headrace.read_examples(path)
    assert next(records) == {"text": [b"one"]}
    with pytest.raises(headrace.DataError, match=f"a, offset {offset}"):
        next(records)


def test_reading_imports_neither_tensorflow_nor_jax(tmp_path):
    script = "import sys, headrace; print(*headrace.read_examples(sys.argv[1]), {'tensorflow', 'jax'} & {*sys.modules})"
    output = subprocess.check_output(
        [sys.executable, "-c", script, corpus.write_shard(tmp_path / "a", ["one"])], text=True
    )
    assert output == "{'text': [b'one']} set()\n"
