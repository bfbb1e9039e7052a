"""The models of earlier releases kept no ledger. They are audited as far as their records go, and can forget."""

import pytest

from headrace import storage
from tests.releases.story import ROOT
from tests.support.in_process import headrace_in_process

LAST_ARCHIVE = 2
pytestmark = [pytest.mark.drill, pytest.mark.usefixtures("release_in_bucket")]
RUNS, DATA = f"{ROOT}/runs", f"{ROOT}/data/corpus/1.0.0/*-train.*"


def audit(model, *flags):
    return headrace_in_process("audit", model, *flags).ok()


@pytest.mark.parametrize("name", ["default@champion", "whole"])
def test_a_model_is_audited_and_says_where_its_records_end(name):
    found = audit(f"{RUNS}/{name}", "--find", DATA)
    assert len(found["files"]) == 2 and all(each["sha256"] for each in found["files"]) and not found["gaps"]
    assert 0 < found["documents"] == found["found"] <= found["searched"] == 80
    storage.remove(f"{ROOT}/data")
    found = audit(f"{RUNS}/{name}")
    assert len(found["files"]) == 2 and "kept no ledger and its data has changed or gone" in found["gaps"][0]


def test_a_model_forgets_and_asks_what_to_do_where_nothing_tells():
    files = storage.list_folder(f"{ROOT}/data/corpus/1.0.0").files
    first, second = (each.path for each in files if "-train." in each.name)
    (candidate,) = audit(f"{RUNS}/default@champion")["nights"]
    storage.remove(second)
    flags = "forget", "--files", first, f"base_output_directory={RUNS}"
    if not storage.list_folder(f"{RUNS}/.registry/default/hashes").files:
        headrace_in_process(*flags).refused(2, candidate["run_name"], "--unknown")
    done = headrace_in_process(*flags, "--unknown", "withdraw").ok()
    assert (done["withdrawn"], done["champion"]) == ([candidate["run_name"]], None)
    assert not any(storage.list_folder(f"{RUNS}/{candidate['run_name']}"))
