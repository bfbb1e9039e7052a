import pathlib

import pytest

import headrace
from headrace.cache import Cache
from headrace.datasets.gate import Gate
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.pipeline.pretokenize import pretokenize
from tests.support import corpus


@pytest.mark.parametrize("file_format", corpus.FORMATS)
def test_training_leaves_out_and_counts_exactly_the_gate_s_documents(tmp_path, cache_dir, tokenizer_path, file_format):
    train, held_out = corpus.documents(200), corpus.documents(30, 1)
    splits = {"train": [*train, *held_out], "validation": [*held_out, "", held_out[0]]}
    corpus.write_dataset(tmp_path / "data", splits, file_format=file_format)
    found = headrace.discover(headrace.DataOptions(dataset_path=tmp_path / "data"))
    manifest = headrace.validate(found, cache_dir=cache_dir).require_ok()
    assert Gate.draw(manifest, 100, str(tmp_path)).documents == 30
    split = Gate.draw(manifest, 12, str(tmp_path)).split(str(tmp_path))
    pinned = corpus.texts_of(split, cache_dir)
    hashes = document_hashes(Documents([[text.encode() for text in pinned]], [0] * 12, []), False)
    manifest = manifest.replace(train=manifest.train.replace(withheld=tuple(hashes.tolist())))
    assert corpus.texts_of(manifest.train, cache_dir) == [text for text in splits["train"] if text not in pinned]

    builder = headrace.PipelineBuilder(manifest).with_tokenization(headrace.load_tokenizer(tokenizer_path))
    tallies = [step.tally for step in builder.with_shuffling().with_repeat(2).with_batching(8, 256).build_steps()]
    assert (sum(each.withheld_documents for each in tallies), sum(each.documents for each in tallies)) == (12, 2 * 218)
    given = headrace.train_tokenizer(
        manifest, headrace.TokenizerOptions(tokenizer_path=tokenizer_path), cache_dir=cache_dir
    )
    stored = pretokenize(manifest, given, Cache(cache_dir))
    assert (stored.tally.withheld_documents, stored.manifest.train.records) == (12, 218)


def test_a_changed_gate_set_is_refused(dataset, tmp_path, cache_dir):
    manifest = headrace.validate(
        headrace.discover(headrace.DataOptions(dataset_path=dataset)), cache_dir=cache_dir
    ).manifest
    gate = Gate.draw(manifest, 5, str(tmp_path))
    corpus.flip(next(pathlib.Path(tmp_path).glob("gate-*")), 40)
    with pytest.raises(headrace.DataError, match="gate set .* is damaged"):
        gate.split(str(tmp_path))
    assert Gate.draw(manifest.replace(eval=None), 5, str(tmp_path)) is None
