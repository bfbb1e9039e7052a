"""What is particular to S3."""

import os
import subprocess
import sys

import pytest

import headrace
from headrace import HeadraceError, SettingsError, TransientError, storage
from headrace.formats import format_for
from headrace.storage import s3 as client
from headrace.storage.scratch import temporary_folder
from tests.support import corpus
from tests.support.in_process import headrace_in_process
from tests.support.proxy import spoil
from tests.support.s3 import reconnect

pytestmark = pytest.mark.drill
on_moto = pytest.mark.parametrize("s3", ["moto"], indirect=True)  # MinIO would miss a header that was signed


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


@on_moto
@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
def test_a_server_that_ignores_a_condition_is_refused_and_may_still_hold_the_data(s3, header, micro):
    s3.ignored = (header,)
    for write in (lambda path: storage.create(path, b"x"), lambda path: storage.update(path, lambda _: b"x")):
        with pytest.raises(SettingsError, match=f"ignores conditional writes .{header.replace('-', '')}."):
            write(f"{s3.root}/file")
    checks = headrace_in_process("doctor", "tiny", **micro | {"base_output_directory": s3.root}).json["checks"]
    assert ["ignores conditional" in each["fix"] for each in checks if not each["ok"]] == [True]
    assert not any(storage.list_folder(s3.root))
    s3.upload(micro["dataset_path"], f"{s3.root}/data")
    headrace_in_process("validate", "tiny", **micro | {"dataset_path": f"{s3.root}/data"}).ok()


@on_moto
def test_doctor_passes_a_sound_bucket_and_tells_of_versioning(s3, micro):
    s3.client.create_bucket(Bucket="versioned")
    s3.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    for folder, notes in ((s3.root, []), ("s3://versioned/runs", ["versioning"])):
        found = headrace_in_process("doctor", "tiny", **micro | {"base_output_directory": folder}).ok()
        assert [each["name"] for each in found["notes"]] == notes


@pytest.mark.parametrize(
    ("variable", "value", "kind", "words"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong", HeadraceError, "No valid AWS credentials"),
        ("AWS_ACCESS_KEY_ID", "", HeadraceError, "No valid AWS credentials"),
        ("AWS_PROFILE", "absent", SettingsError, "profile .absent. could not be found"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:9", SettingsError, "Invalid endpoint"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:9", TransientError, "Could not connect"),
    ],
)
def test_a_wrong_variable_gives_a_short_message(s3, monkeypatch, no_pauses, variable, value, kind, words):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "/nonexistent")
    monkeypatch.setenv(variable, value)
    reconnect()
    with pytest.raises(HeadraceError, match=words) as refusal:
        storage.list_folder(s3.root)
    assert type(refusal.value) is kind


def test_a_profile_gives_the_keys_and_the_endpoint(s3, monkeypatch, tmp_path):
    lines = (f"{name.lower().replace('aws_endpoint', 'endpoint')} = {value}" for name, value in s3.environment.items())
    (tmp_path / "config").write_text("\n".join(["[profile team]", *lines]))
    for name in s3.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    reconnect()
    assert client._client().meta.endpoint_url == s3.url  # before anything is sent
    assert storage.create(f"{s3.root}/file", b"x")


def test_retries_are_bounded_unless_a_job_waits_out_the_outage(s3, no_pauses, monkeypatch):
    s3.fault = lambda *request: 503
    with pytest.raises(TransientError, match="SlowDown"):
        storage.list_folder(s3.root)
    assert len(s3.requests) == 6
    monkeypatch.setattr(storage, "_outage_seconds", 0.0)
    storage.wait_out_outages(60)
    s3.fault = lambda *request: 503 if len(s3.requests) < 15 else None
    assert storage.create(f"{s3.root}/file", b"x")


def test_a_bad_request_that_names_no_error_is_sent_again_and_a_lasting_one_is_no_outage(s3, tmp_path):
    storage.write(local := str(tmp_path / "file"), b"abc")
    hits = s3.fail_once(400, lambda method, *_: method == "PUT")
    storage.publish(local, path := f"{s3.root}/file")
    assert hits and storage.read(path) == b"abc"
    s3.fault = lambda *request: 400
    s3.requests.clear()
    with pytest.raises(HeadraceError, match="Bad Request") as refusal:
        storage.read(path)
    assert not isinstance(refusal.value, TransientError) and len(s3.requests) == 3


def test_a_conflict_is_tried_again_and_spoilt_bytes_are_noticed(s3):
    hits = s3.fail_once(409, lambda method, path, _: method == "PUT" and path.endswith("/file"))
    assert storage.create(path := f"{s3.root}/file", b"abc") and hits
    s3.fault = lambda method, *_: (lambda content: content[::-1]) if method == "GET" else None
    with pytest.raises(TransientError, match="do not match their checksum"):
        storage.read(path)


@pytest.mark.parametrize(("s3", "gives_its_crc32c"), [("minio", True), ("moto", False)], indirect=["s3"])
def test_an_etag_is_never_taken_for_a_checksum(s3, gives_its_crc32c, monkeypatch, tmp_path):
    storage.write(local := str(tmp_path / "file"), content := os.urandom(20 << 20))
    storage.write(f"{s3.root}/whole", content)
    monkeypatch.setattr(client, "_LARGEST_SINGLE_UPLOAD", 1 << 20)
    storage.write(f"{s3.root}/in-parts", content)
    in_parts, whole = storage.list_folder(s3.root).files
    assert in_parts.stamp != whole.stamp and storage.read(in_parts.path) == content
    s3.client.upload_file(local, "bucket", f"{s3.root.removeprefix('s3://bucket/')}/theirs")
    for file, is_kept in ((in_parts, True), (whole, gives_its_crc32c), (storage.stat(f"{s3.root}/theirs"), False)):
        s3.requests.clear()
        assert storage.checksum(file) == storage.checksum(storage.stat(local))
        assert ([method for method, *_ in s3.requests] == ["HEAD"]) == is_kept


def test_a_damaged_array_record_shard_is_reported_as_on_disk(s3, tmp_path, cache_dir):
    corpus.write_dataset(tmp_path / "data/corpus/1.0.0", {"train": corpus.documents(900)}, 3, "arrayrecord")
    _, second, third = sorted((tmp_path / "data").rglob("*.array_record-*"))
    second.write_bytes(second.read_bytes()[:3000] + b"\xff" * 9 + second.read_bytes()[3009:])
    third.write_bytes(third.read_bytes()[:-70_000])
    s3.upload(tmp_path / "data", s3.root)

    def problems(folder):
        report = headrace.validate(headrace.discover(headrace.DataOptions(dataset_path=folder)), cache_dir=cache_dir)
        return [str(each).replace(folder, "") for each in report.problems]

    assert problems(s3.root) == (local := problems(str(tmp_path / "data")))
    assert all(any(words in each for each in local) for words in ("does not match its checksum", "cut off"))


def test_one_bad_download_of_an_array_record_shard_is_no_damage_and_counting_reads_its_end(s3, tmp_path, cache_dir):
    corpus.write_shard(tmp_path / "data/a.array_record", [os.urandom(9000).hex() for _ in range(1500)], "arrayrecord")
    s3.upload(tmp_path / "data", s3.root)
    manifest = headrace.discover(headrace.DataOptions(dataset_path=s3.root))
    file, sent = manifest.train.shards[0].file, []
    s3.fault = lambda *request: lambda content: sent.append(len(content)) or content
    assert format_for("arrayrecord").count_records(file) == 1500 and sum(sent) < file.size / 2
    hits = s3.fail_once(spoil, lambda method, path, byte_range: byte_range and path.endswith("a.array_record"))
    assert headrace.validate(manifest, cache_dir=cache_dir).ok and hits


def test_tf_data_passes_on_that_a_shard_was_replaced(s3, micro):
    s3.upload(micro["dataset_path"], s3.root)
    settings = micro | {"dataset_path": s3.root, "dataset_type": "tfds"}
    headrace_in_process("validate", "tiny", **settings).ok()
    last = [file for file in storage.files_under(s3.root) if "-train." in file.name][-1]

    def replace_it(method, path, byte_range):
        if byte_range and last.path.endswith(path):
            s3.put(last.path, b"other")

    s3.fault = replace_it
    headrace_in_process("batches", "tiny", **settings, steps=-1).refused(3, f"{last.name} was changed")


def test_the_folder_of_a_killed_process_is_removed_by_the_next(tmp_path, monkeypatch):
    program = "import os; from headrace.storage.scratch import *\nwith temporary_folder(): os._exit(0)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (abandoned,) = tmp_path.iterdir()
    with temporary_folder() as own, temporary_folder():
        assert not abandoned.exists() and os.stat(own).st_mode & 0o777 == 0o700
    assert not [*tmp_path.iterdir()]
