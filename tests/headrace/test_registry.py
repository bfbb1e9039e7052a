import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace import storage
from headrace.datasets.gate import Gate
from headrace.errors import HeadraceError, SettingsError
from headrace.registry import Candidate, Lineage, Registry
from headrace.run_folder import PROGRESS_FILE, RunFolder
from tasks.retraining.verdict import GateJudge
from tpu_jobs import document_scores
from tpu_jobs.document_scores import SCORE

GATE = Gate(digest="a", documents=100)
LINEAGE = Lineage(data="d", data_fingerprint="", tokenizer_fingerprint="", code_version="", parent="", settings={})


def candidate(name, score, gate=GATE):
    return Candidate(run_name=name, step=5, lineage=LINEAGE, gate=gate, gate_bits_per_byte=score)


@pytest.fixture
def registry(tmp_path):
    return Registry(str(tmp_path), "m")


def decision(registry, entry, tolerance=0.01):
    """Every document has the same score."""
    score, gates = entry.gate_bits_per_byte, {"eval": entry.gate}
    scores = {"eval": np.array([(0, at, 1, 1, score) for at in range(100)], SCORE)} if score else {}
    if score:
        document_scores.save(scores["eval"], registry.scores_path(entry, entry.gate))
    return registry.submit(entry, GateJudge(registry, entry, gates, scores, tolerance), gates).find(entry.id).decision


def decisions(registry, **scores):
    return [decision(registry, candidate(name, score)) for name, score in scores.items()]


def test_tolerance_is_measured_from_the_best_score_so_it_never_adds_up(registry, tmp_path):
    assert decisions(registry, a=2.0, b=2.019, c=2.03, d=None) == ["promoted", "promoted", "rejected", "undecided"]
    assert registry.read().champion.run_name == "b" and len(registry.read().candidates) == 4
    assert [RunFolder(f"{tmp_path}/{name}").pinned_steps() for name in "abc"] == [{5}, {5}, set()]


def test_submitting_again_changes_nothing(registry):
    decisions(registry, a=2.0, b=1.99)
    before = registry.read()
    assert decisions(registry, a=2.0) == ["promoted"] and registry.read() == before


def test_scores_that_cannot_be_compared_promote_nothing(registry):
    registry.promote(candidate("by-hand", None, None))
    assert decisions(registry, a=9.0) == ["undecided"] and registry.read().gate_sets == {}
    assert registry.promote(candidate("a", None, None)).gate_sets == {"eval": GATE}
    assert decision(registry, candidate("b", 1.0, Gate(digest="b", documents=1))) == "undecided"
    assert decision(registry, candidate("c", 1.0).replace(scoring="without EOS")) == "undecided"
    registry.promote(candidate("unscored", None, None))
    assert decisions(registry, d=8.0) == ["undecided"]


def test_a_run_promoted_by_hand_before_it_was_judged_gets_its_score(registry):
    registry.promote(candidate("a", None, None))
    assert decisions(registry, a=2.0, b=3.0) == ["promoted", "rejected"] and registry.read().gate_sets == {"eval": GATE}


def test_rolling_back_withdraws_later_scores_and_children(registry, tmp_path):
    with pytest.raises(SettingsError, match="no earlier champion"):
        registry.roll_back()
    decisions(registry, a=2.0, leaked=0.1, c=1.9)
    with pytest.raises(SettingsError, match="a/checkpoints/5.* is gone"):
        registry.roll_back()
    storage.write(f"{tmp_path}/a/checkpoints/5/{PROGRESS_FILE}", b"")
    assert registry.roll_back().champion.run_name == "a"
    child = candidate("child", 0.1).replace(lineage=LINEAGE.replace(parent=f"{tmp_path}/leaked/checkpoints/5"))
    assert decision(registry, child) == "undecided" and decisions(registry, d=1.95) == ["promoted"]
    assert registry.promote(candidate("c", None, None)).champion.gate_bits_per_byte == 1.9
    assert registry.promote(candidate("a", None, None)).promotions == ("a/checkpoints/5",)


@pytest.mark.parametrize("in_bucket", [False, True])
def test_promotions_at_once_lose_nothing(tmp_path, emulator, in_bucket):
    registry = Registry(emulator.root if in_bucket else str(tmp_path), "m")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda at: decision(registry, candidate(f"r{at}", 2 - at / 10), 0), range(6)))
    records = registry.read()
    promoted = [records.find(id).gate_bits_per_byte for id in records.promotions]
    assert len(records.candidates) == 6 and records.champion.run_name == "r5" and promoted == sorted(promoted)[::-1]


def test_a_write_between_reading_and_writing_fails_the_precondition(emulator):
    path, seen = f"{emulator.root}/file", []
    storage.write(path, b"a")

    def change(content):
        if not seen:
            storage.write(path, b"ab")
        seen.append(content)
        return content + b"c"

    storage.update(path, change)
    assert seen == [b"a", b"ab"] and storage.read(path) == b"abc"


@pytest.mark.parametrize(("content", "words"), [("", "damaged"), (json.dumps({"format_version": 2}), "Upgrade")])
def test_a_registry_that_cannot_be_read_is_not_overwritten(registry, content, words):
    storage.write(path := f"{registry.folder}/registry.json", content.encode())
    with pytest.raises(HeadraceError, match=words):
        decisions(registry, a=2.0)
    assert storage.read(path).decode() == content
