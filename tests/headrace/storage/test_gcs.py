"""What is particular to Cloud Storage."""

import os
import subprocess
import sys

import pytest

import headrace
from headrace import HeadraceError, storage
from tests.support import bucket, corpus

TEXTS = corpus.documents(1200)


def is_download(method, path, byte_range):
    return "alt=media" in path and "-train." in path


@pytest.fixture
def upload(emulator, tmp_path):
    def upload(file_format="tfrecord", compression="", shards=2):
        corpus.write_dataset(
            tmp_path / "up/corpus/1.0.0", {"train": TEXTS}, shards, file_format, compression=compression
        )
        emulator.upload(tmp_path / "up", f"{emulator.root}/my [data]")
        return headrace.discover(headrace.DataOptions(dataset_path=f"{emulator.root}/my [data]/"))

    return upload


def test_discovery_only_lists_and_sees_a_new_shard(emulator, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE_SIZE", 10)
    options = headrace.DataOptions(dataset_path=emulator.root)
    for count in (25, 26):
        for at in range(count):
            emulator.put(f"{emulator.root}/x/1.0.0/x-train.tfrecord-{at:05d}", b"x")
        emulator.requests.clear()
        assert len(headrace.discover(options).train.shards) == count
        assert len(emulator.requests) == 2 + 3  # two folders above, and three pages


def test_quick_validation_downloads_only_the_ends(emulator, upload, cache_dir):
    manifest = upload(shards=1)
    assert headrace.validate(manifest, headrace.CheckOptions(validation="quick"), cache_dir=cache_dir).ok
    ranges = [
        byte_range[6:].split("-")
        for request in emulator.requests
        if is_download(*request)
        for byte_range in request[2:]
    ]
    assert sum(int(stop) - int(start) for start, stop in ranges) < manifest.train.shards[0].file.size / 3


@pytest.mark.parametrize(
    ("status", "message"), [(401, "gcloud auth application-default login"), (403, "No permission.*objectViewer")]
)
def test_missing_credentials_or_permission_give_a_short_message(emulator, status, message):
    emulator.fault = lambda *request: status
    with pytest.raises(HeadraceError, match=message) as refusal:
        headrace.discover(headrace.DataOptions(dataset_path=emulator.root))
    assert type(refusal.value) is HeadraceError and len(emulator.requests) == 1


def test_lasting_failure_is_transient_after_bounded_retries(emulator, monkeypatch):
    import asyncio

    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))
    emulator.fault = lambda *request: 503
    with pytest.raises(headrace.TransientError):
        storage.list_folder(emulator.root)
    assert len(emulator.requests) == 6


@pytest.mark.parametrize("module", ["headrace", "flows.cli", "tpu_jobs.trainer"])
def test_each_process_turns_off_gcsfs_s_experiments_and_tensorflow_s_paths_itself(module):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("GCSFS_", "EPATH_"))}
    check = f"import {module}, gcsfs; from etils.epath import gpath; print(gcsfs.GCSFileSystem, gpath._epath_use_tf())"
    done = subprocess.run([sys.executable, "-c", check], env=plain, capture_output=True, text=True)
    assert done.stdout == "<class 'gcsfs.core.GCSFileSystem'> False\n", done.stderr


def test_an_update_gives_up_on_a_file_that_never_matches_its_checksum(emulator):
    storage.write(path := f"{emulator.root}/file", b"abc")
    emulator.fault = lambda method, url, byte_range: (lambda content: content[::-1]) if "alt=media" in url else None
    with pytest.raises(headrace.TransientError, match="do not match their checksum"):
        storage.update(path, lambda content: content)
    assert sum("alt=media" in url for _, url, _ in emulator.requests) == 3


def test_orbax_s_paths_see_what_others_wrote_since_they_listed_a_folder(emulator):
    from etils import epath

    storage.write(f"{emulator.root}/step/first/0", b"a")
    folder = epath.Path(f"{emulator.root}/step")
    assert [each.name for each in folder.iterdir()] == ["first"]
    storage.write(f"{emulator.root}/step/second/0", b"b")
    assert [each.name for each in folder.iterdir()] == ["first", "second"] and (folder / "second").exists()
