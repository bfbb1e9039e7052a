import errno
import io
from unittest import mock

import pytest

from headrace import SettingsError, storage


def test_a_path_says_what_its_storage_can_do():
    assert storage.is_local("/data/a") and not storage.is_local("gs://b/a")
    assert (storage.threads_for("/data/a", 8), storage.threads_for("gs://b/a", 8)) == (1, 8)
    assert storage.backend_of("gs://b/a").stamp_is_checksum and not storage.backend_of("/data/a").stamp_is_checksum
    with pytest.raises(SettingsError, match="only local paths, gs:// and s3:// are supported"):
        storage.absolute("ftp://b/a")


@pytest.mark.parametrize(
    ("path", "parents", "bucket", "link"),
    [
        ("/a/b c/d", ["/a/b c", "/a"], "", "file:///a/b%20c/d"),
        ("gs://a/b c/d", ["gs://a/b c", "gs://a"], "gs://a", "https://storage.cloud.google.com/a/b%20c/d"),
        ("s3://a/b c/d", ["s3://a/b c", "s3://a"], "s3://a", "s3://a/b%20c/d"),
        ("gs://a", [], "gs://a", "https://storage.cloud.google.com/a"),
    ],
)
def test_the_parts_of_a_path(path, parents, bucket, link):
    assert ([*storage.parents(path)], storage.bucket_of(path), storage.link_to(path)) == (parents, bucket, link)


def test_a_file_that_goes_stale_on_nfs_is_opened_again(tmp_path):
    storage.write(path := str(tmp_path / "heartbeat"), b"new")
    with mock.patch("builtins.open", side_effect=[OSError(errno.ESTALE, "Stale file handle"), io.BytesIO(b"new")]):
        assert storage.read(path) == b"new"
