"""Seeded random datasets, batch shapes, hosts and workers."""

import collections
import dataclasses
import itertools
import json
import pickle
import random
import subprocess
import sys

import pytest
import sentencepiece

import headrace
from headrace.pipeline import windows
from headrace.pipeline.tally import Tally
from tests.support import corpus
from tests.support.batches import as_bytes, joined, pieces


@dataclasses.dataclass
class Case:
    texts: list
    manifest: headrace.Manifest
    tokenizer_path: str
    seed: int
    batch_size: int
    length: int
    lanes: int
    epochs: int
    pack: bool

    def builder(self, host=0, hosts=1, workers=0):
        builder = headrace.PipelineBuilder(self.manifest, host_index=host, host_count=hosts)
        builder = (
            builder.with_tokenization(headrace.load_tokenizer(self.tokenizer_path))
            .with_shift()
            .with_repeat(self.epochs)
        )
        builder = builder.with_batching(self.batch_size, self.length, pack=self.pack, lanes=self.lanes)
        return builder.with_shuffling(self.seed).with_prefetch(workers, workers=workers)


@pytest.fixture(params=range(12))
def case(request, tmp_path, tokenizer_path, cache_dir, monkeypatch):
    rng = random.Random(request.param)
    if request.param:  # many windows in an epoch, even on little data
        monkeypatch.setattr(windows, "_BLOCKS_IN_FLIGHT", 2)
        monkeypatch.setattr(windows, "_WINDOW_BYTES_PER_POSITION", 100)
    texts, patterns = [], []
    for source in range(rng.choice([1, 1, 2, 3]) if request.param else 2):
        mean_words = rng.choice([3, 40, 400])
        own = [*corpus.documents(rng.choice([1, 5, 12_000 // (mean_words + 20)]), source, mean_words), ""]
        cuts = [0, *sorted(rng.choices(range(len(own)), k=rng.choice([0, 2, 9]))), len(own)]
        file_format = rng.choice(["tfrecord", *corpus.FORMATS])
        for at, (start, stop) in enumerate(itertools.pairwise(cuts)):
            corpus.write_shard(tmp_path / f"source{source}-{at}", own[start:stop], file_format)
        texts += own
        patterns.append(f"{tmp_path}/source{source}-*,{rng.choice([0.2, 1, 3])}")
    manifest = headrace.discover(headrace.DataOptions(grain_train_files=";".join(patterns)))
    batch_size = rng.choice([8, 24])
    lanes = rng.choice([lanes for lanes in range(1, 25) if batch_size % lanes == 0])
    shape = batch_size, rng.choice([31, 128]), lanes, rng.choice([1, 2, 3]), rng.random() < 0.8
    return Case(
        texts, headrace.validate(manifest, cache_dir=cache_dir).require_ok(), tokenizer_path, request.param, *shape
    )


def test_every_pair_of_every_document_is_trained_on_once_an_epoch(case):
    reference, expected = sentencepiece.SentencePieceProcessor(case.tokenizer_path), collections.Counter()
    for ids in reference.encode(case.texts, add_bos=True, add_eos=True):
        for start in range(0, len(ids) - 1, case.length):  # only a document longer than a row is cut
            piece = ids[start : start + case.length + 1]
            expected[tuple(piece[:-1]), tuple(piece[1:])] += case.epochs
    steps = list(case.builder().build_steps())
    assert collections.Counter(pieces(step.batch for step in steps)) == expected
    assert steps[-1].tally.rows > 0
    total = Tally(*map(sum, zip(*(step.tally for step in steps))))
    assert total.tokens == sum(len(inputs) * count for (inputs, _), count in expected.items())
    assert (total.documents, total.text_bytes) == (
        case.epochs * len(case.texts),
        case.epochs * len("".join(case.texts).encode()),
    )


def test_any_hosts_and_workers_give_the_same_global_batches(case):
    expected = as_bytes(case.builder().build())
    for hosts, workers in [(1, 3), (2, 0), (4, 1), (8, 2), (5, 0)]:
        by_host = [case.builder(host, hosts, workers).build() for host in range(hosts)]
        assert as_bytes(joined(parts) for parts in zip(*by_host, strict=True)) == expected


def test_a_restore_at_any_step_on_another_count_continues_the_same(case):
    rng, expected = random.Random(case.seed), as_bytes(case.builder().build())
    for step in {0, len(expected), rng.randrange(len(expected))}:
        before, after = rng.sample([1, 2, 4, 8], 2)
        iterators = [iter(case.builder(host, before, rng.randrange(2)).build()) for host in range(before)]
        for iterator in iterators:
            collections.deque(itertools.islice(iterator, step), 0)
        states = json.loads(json.dumps([iterator.get_state() for iterator in iterators]))
        state = rng.choice([headrace.PipelineBuilder.merge_states(states), states[-1]])
        restored = [iter(case.builder(host, after, rng.randrange(2)).build()) for host in range(after)]
        for iterator in restored:
            iterator.set_state(state)
        assert as_bytes(joined(parts) for parts in zip(*restored, strict=True)) == expected[step:]


@pytest.mark.parametrize("case", [0], indirect=True)
def test_a_restore_in_a_new_process(case):
    steps = list(case.builder().build_steps())
    script = """if True:
        import pickle, sys
        from tests.headrace.pipeline.test_properties import Case
        fields, state = pickle.load(sys.stdin.buffer)
        hosts = [iter(Case(**fields).builder(host, 4, 2).build()) for host in range(4)]
        for host in hosts:
            host.set_state(state)
        pickle.dump(list(zip(*hosts)), sys.stdout.buffer)
    """
    middle = len(steps) // 2
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((vars(case), steps[middle].state))
    )
    assert as_bytes(map(joined, pickle.loads(output))) == as_bytes(step.batch for step in steps[middle + 1 :]) != []
