import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace import DataError, HeadraceError, SettingsError, storage
from headrace.storage.appending import GrowingFile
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


def all_texts(manifest, cache_dir):
    from headrace.cache import Cache
    from headrace.datasets.blocks import block_sources, laid_out

    (source,) = block_sources(laid_out(manifest.train, Cache(cache_dir)), False)
    return [text.decode() for part in source.read(range(len(source))) for text in part.columns[0]]


@pytest.mark.parametrize(
    ("file_format", "compression"), [("tfrecord", ""), ("tfrecord", "GZIP"), ("arrayrecord", ""), ("parquet", "")]
)
def test_data_and_cache_work_in_a_bucket_with_no_request_for_each_record(emulator, upload, file_format, compression):
    cache = f"{emulator.root}/cache"
    manifest = headrace.validate(upload(file_format, compression), cache_dir=cache).require_ok()
    assert headrace.validate(upload(file_format, compression), cache_dir=cache).shards_read == 0
    emulator.requests.clear()
    assert all_texts(manifest, cache) == TEXTS
    assert len(emulator.requests) < len(TEXTS) / 10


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


def spoil(content):
    return content[:3000] + bytes(byte ^ 0xFF for byte in content[3000:3010]) + content[3010:]


@pytest.mark.parametrize("fault", [503, "reset", spoil, lambda content: content[:-1]])
@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_one_bad_answer_changes_nothing(emulator, upload, cache_dir, fault, file_format):
    manifest = headrace.validate(upload(file_format), cache_dir=cache_dir).require_ok()
    hits = emulator.fail_once(fault, is_download)
    assert all_texts(manifest, cache_dir) == TEXTS and hits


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


def test_a_replaced_object_is_refused(emulator, upload, cache_dir):
    manifest = headrace.validate(upload(), cache_dir=cache_dir).require_ok()
    first, second = (shard.file for shard in manifest.train.shards)
    emulator.put(second.path, storage.read(first.path))
    with pytest.raises(DataError, match=f"{second.name} was changed"):
        all_texts(manifest, cache_dir)


def test_a_bucket_that_does_not_exist_is_a_wrong_setting(emulator):
    with pytest.raises(SettingsError, match="does not exist"):
        headrace.discover(headrace.DataOptions(dataset_path="gs://absent/data"))
    with pytest.raises(SettingsError, match="does not exist"):
        storage.write("gs://absent/file", b"x")


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_creating_appending_and_removing(emulator, tmp_path, place):
    root = emulator.root if place == "bucket" else str(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda at: storage.create(f"{root}/a/lock", bytes([at])), range(6)))
    assert sum(won) == 1 and storage.read(f"{root}/a/lock") == bytes([won.index(True)])
    log = GrowingFile(f"{root}/a/b/log", [b"one "])
    log.append(b"two")
    log.close()
    assert storage.read_from(f"{root}/a/b/log", 4) == b"two"
    storage.remove(f"{root}/a")
    assert not any(storage.list_folder(root))


def test_an_update_gives_up_on_a_file_that_never_matches_its_checksum(emulator):
    storage.write(path := f"{emulator.root}/file", b"abc")
    emulator.fault = lambda method, url, byte_range: (lambda content: content[::-1]) if "alt=media" in url else None
    with pytest.raises(headrace.TransientError, match="do not match their checksum"):
        storage.update(path, lambda content: content)
    assert sum("alt=media" in url for _, url, _ in emulator.requests) == 3
