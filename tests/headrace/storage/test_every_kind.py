"""One suite for the disk, the Cloud Storage emulator and two S3 servers."""

import collections
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace import DataError, SettingsError, storage
from headrace.cache import Cache
from headrace.datasets.blocks import block_sources, laid_out
from headrace.storage.appending import GrowingFile
from tests.support import bucket, corpus
from tests.support.proxy import spoil

TEXTS = corpus.documents(1200)
BUCKETS = ["gcs", *(pytest.param(kind, marks=pytest.mark.drill) for kind in ("minio", "moto"))]
anywhere = pytest.mark.parametrize("store", ["disk", *BUCKETS], indirect=True)
in_buckets = pytest.mark.parametrize("store", BUCKETS, indirect=True)


class Disk:
    requests = ()

    def __init__(self, folder):
        self.root = str(folder)

    put = staticmethod(storage.write)

    def upload(self, folder, prefix):
        if not os.path.exists(prefix):  # on disk, a file that is written again has to be read again
            shutil.copytree(folder, prefix)


@pytest.fixture
def store(request, tmp_path, s3_servers, monkeypatch):
    if request.param == "disk":
        yield Disk(tmp_path / "store")
    elif request.param == "gcs":
        yield request.getfixturevalue("emulator")
    else:
        with s3_servers(request.param).in_use(monkeypatch) as server:
            yield server


@pytest.fixture
def upload(store, tmp_path):
    def upload(file_format="tfrecord", compression=""):
        if not (tmp_path / "up").exists():
            corpus.write_dataset(
                tmp_path / "up/corpus/1.0.0", {"train": TEXTS}, 2, file_format, compression=compression
            )
        store.upload(tmp_path / "up", f"{store.root}/my [data]")
        return headrace.discover(headrace.DataOptions(dataset_path=f"{store.root}/my [data]/"))

    return upload


def all_texts(manifest, cache_dir):
    (source,) = block_sources(laid_out(manifest.train, Cache(cache_dir)), False)
    return [text.decode() for part in source.read(range(len(source))) for text in part.columns[0]]


def is_download(method, path, byte_range):
    return byte_range and "-train." in path


def is_upload(method, path, byte_range):
    return method in ("PUT", "POST") and ".probe" not in path


def add_one(content):
    return str(int(content or 0) + 1).encode()


@anywhere
@pytest.mark.parametrize(
    ("file_format", "compression"), [("tfrecord", ""), ("tfrecord", "GZIP"), ("arrayrecord", ""), ("parquet", "")]
)
def test_data_and_cache_work_with_no_request_for_each_record(store, upload, file_format, compression):
    cache = f"{store.root}/cache"
    manifest = headrace.validate(upload(file_format, compression), cache_dir=cache).require_ok()
    assert headrace.validate(upload(file_format, compression), cache_dir=cache).shards_read == 0
    before = len(store.requests)
    assert all_texts(manifest, cache) == TEXTS
    assert len(store.requests) - before < len(TEXTS) / 10


@anywhere
def test_a_listing_is_whole_over_many_pages_and_never_stale(store, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE_SIZE", 10)
    names = [f"{at:04d}" for at in range(1003 if store.root.startswith("s3") else 23)]  # S3's pages hold 1,000
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda name: store.put(f"{store.root}/a/{name}", b"x"), [*names, "z/below"])]
    store.put(f"{store.root}/ab", b"beside")
    files, folders = storage.list_folder(f"{store.root}/a")
    assert ([file.name for file in files], folders) == (names, ["z"]) and files[0] == storage.stat(files[0].path)
    store.put(f"{store.root}/a/new", b"x")
    assert storage.list_folder(f"{store.root}/a").files[-1].name == "new"


@anywhere
@pytest.mark.parametrize("name", ["a b+c", "100%25 ü?#&=", "day=2024-01-01"])
def test_a_name_stays_as_it_is_and_a_checksum_is_the_same_everywhere(store, name):
    storage.write(path := f"{store.root}/{name}/{name}", b"123456789")
    store.put(f"{path}-theirs", b"123456789")
    ours, theirs = storage.list_folder(f"{store.root}/{name}").files
    assert (ours.path, storage.read(path), storage.list_folder(store.root).folders) == (path, b"123456789", [name])
    assert storage.checksum(ours) == storage.checksum(theirs) == "crc32c:4waSgw=="  # the check value, 0xE3069283
    assert [storage.read_from(path, at, 4) for at in (2, 7, 9, 20)] == [b"3456", b"89", b"", b""]
    assert abs(storage.written_at(ours) - time.time()) < 60


@anywhere
def test_what_is_absent(store):
    path = f"{store.root}/absent"
    storage.remove(path)
    assert (storage.stat(path), storage.read_from(path, 0), storage.list_folder(path)) == (None, b"", ([], []))
    with pytest.raises(FileNotFoundError):
        storage.read(path)


@anywhere
def test_appending_and_removing(store):
    log = GrowingFile(f"{store.root}/a/b/log", [b"one "])
    log.append(b"two")
    log.close()
    assert storage.read_from(f"{store.root}/a/b/log", 4) == b"two"
    storage.write(f"{store.root}/ab", b"beside")
    storage.remove(f"{store.root}/a")
    assert [file.name for file in storage.files_under(store.root)] == ["ab"]


@anywhere
def test_of_racing_writers_one_creates_and_no_update_is_lost(store):
    with ThreadPoolExecutor(6) as pool:
        for lock in (f"{store.root}/lock-{turn}" for turn in range(5)):
            won = [*pool.map(lambda at, lock=lock: storage.create(lock, bytes([at])), range(6))]
            assert sum(won) == 1 and storage.read(lock) == bytes([won.index(True)])
        same = collections.Counter(pool.map(lambda _: storage.create(f"{store.root}/same", b"x"), range(6)))
        [*pool.map(lambda _: storage.update(f"{store.root}/count", add_one), range(18))]
    assert same[True] == 1 and storage.read(f"{store.root}/count") == b"18"


@anywhere
def test_a_replaced_file_is_refused(store, upload, cache_dir):
    manifest = headrace.validate(upload(), cache_dir=cache_dir).require_ok()
    first, second = (shard.file for shard in manifest.train.shards)
    store.put(second.path, storage.read(first.path))
    with pytest.raises(DataError, match=f"{second.name} was changed"):
        all_texts(manifest, cache_dir)


@in_buckets
@pytest.mark.parametrize("fault", [503, "reset", spoil, lambda content: content[:-1]])
@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_one_bad_answer_changes_nothing(store, upload, cache_dir, fault, file_format):
    manifest = headrace.validate(upload(file_format), cache_dir=cache_dir).require_ok()
    hits = store.fail_once(fault, is_download)
    assert all_texts(manifest, cache_dir) == TEXTS and hits


@in_buckets
@pytest.mark.drill
def test_every_kind_of_request_outlasts_throttling(store):
    seen = collections.Counter()
    store.fault = lambda method, path, byte_range: seen.update([method]) or (503 if seen[method] % 4 == 1 else None)
    storage.write(f"{store.root}/a/file", b"content")
    assert storage.create(f"{store.root}/a/count", b"1")
    storage.update(f"{store.root}/a/count", add_one)
    assert [storage.read(file.path) for file in storage.files_under(store.root)] == [b"2", b"content"]
    storage.remove(f"{store.root}/a")
    assert not any(storage.list_folder(store.root)) and len(seen) >= 3


@in_buckets
@pytest.mark.drill
def test_a_write_whose_answer_is_lost_counts_once_though_another_follows(store):
    hits = store.fail_once("lost", is_upload)
    assert storage.create(path := f"{store.root}/count", b"1") and hits
    hits, store.meanwhile = store.fail_once("lost", is_upload), lambda: storage.update(path, add_one)
    storage.update(path, add_one)
    assert json.loads(storage.read(path)) == 3 and hits


@in_buckets
def test_a_bucket_that_does_not_exist_is_a_wrong_setting(store):
    absent = store.root.replace("bucket", "absent")
    with pytest.raises(SettingsError, match="does not exist"):
        headrace.discover(headrace.DataOptions(dataset_path=f"{absent}/data"))
    for write in (storage.write, storage.create):
        with pytest.raises(SettingsError, match="does not exist"):
            write(f"{absent}/file", b"x")
