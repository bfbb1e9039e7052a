"""Amazon S3, and the servers that look like it. boto3 finds the credentials and the endpoint, and tries each request
six times."""

import base64
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import boto3
import botocore.config
import google_crc32c
import urllib3
from botocore import exceptions

from headrace import retries
from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.meter import note_share, share_listener
from headrace.parallel import IO_THREADS
from headrace.storage.backend import (
    S3,
    Advice,
    Change,
    File,
    Listing,
    NamedWrite,
    ReadRange,
    checksum_of,
    remove_objects,
    require_unchanged,
)
from headrace.storage.disk import Disk

_REQUEST_TIMEOUT_SECONDS = 120
_ATTEMPTS = 3
_LARGEST_SINGLE_UPLOAD = 256 << 20
_CHECKSUM_OF_PARTS = "headrace-checksum"  # in the metadata of a larger one
_OUTAGES = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.CredentialRetrievalError)
_BROKEN_OFF = (exceptions.ResponseStreamingError, exceptions.IncompleteReadError, urllib3.exceptions.HTTPError)
_PASSING = (
    "RequestTimeout",
    "BadDigest",
    "IncompleteBody",
    "NoSuchUpload",
    "OperationAborted",
    "KMS.ThrottlingException",
)
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_NO_CREDENTIALS = "No valid AWS credentials for {}. Log in with the AWS CLI, or set AWS_PROFILE or AWS_ACCESS_KEY_ID."
_UNMET = {"IfNoneMatch": "*", "IfMatch": f'"{"0" * 32}"'}  # by any object that is there
_CONNECTING = threading.Lock()


class _BadAnswer(TransientError): ...


class _LostRace(TransientError): ...


class _ConditionFailed(HeadraceError): ...


class _BareBadRequest(HeadraceError):
    """S3 names its errors, so this one may come from the way there, and not be given again."""


class _NoBucket(FileNotFoundError): ...


@functools.cache
def _connect() -> Any:
    options = botocore.config.Config(
        retries={"mode": "standard", "total_max_attempts": 6},
        read_timeout=_REQUEST_TIMEOUT_SECONDS,
        max_pool_connections=4 * IO_THREADS,
    )
    return boto3.Session().client("s3", config=options)


def _client() -> Any:
    with _CONNECTING:  # or each of many threads would make its own
        return _connect()


def _place(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix(S3.prefix).partition("/")
    return {"Bucket": bucket, "Key": key}


def _file(path: str, size: int, etag: str) -> File:
    return File(path, size, "etag:" + etag.strip('"'))


def _stored_checksum(answer: dict[str, Any]) -> str | None:
    """Of an upload in parts, the server may keep only a checksum of their checksums, which ends with their count."""
    value = answer.get("ChecksumCRC32C", "-")
    if "-" not in value and answer.get("ChecksumType") != "COMPOSITE":
        return f"crc32c:{value}"
    return next((each for key, each in answer["Metadata"].items() if key.lower() == _CHECKSUM_OF_PARTS), None)


def _stating(checksum: str) -> dict[str, str]:
    """The server checks it and keeps it. AWS's own variable turns that off, for one that knows no checksums."""
    is_wanted = _client().meta.config.request_checksum_calculation == "when_supported"
    return {"ChecksumCRC32C": checksum.removeprefix("crc32c:")} if is_wanted else {}


def _crc32c(content: bytes) -> str:
    return f"crc32c:{base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode()}"


def _refusal(error: exceptions.ClientError, path: str) -> Exception:
    status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
    if status in (408, 429) or code in _PASSING or (status >= 500 and status != 501):
        return TransientError(f"S3 keeps failing for {path}: {error}")
    if status == 404:
        return (_NoBucket if code == "NoSuchBucket" else FileNotFoundError)(path)
    if status in (409, 412, 416):  # 409 is another writer's request that is under way
        return _ConditionFailed(f"S3 refused a condition for {path}: {error}")
    if code in _BAD_CREDENTIALS:
        return HeadraceError(_NO_CREDENTIALS.format(path))
    is_unexplained = code in ("AccessDenied", "400", "403")  # the answer to HEAD has no words
    advice = " Check that the AWS credentials are valid, and have the rights in docs/buckets.md." * is_unexplained
    kind = _BareBadRequest if code == "400" else HeadraceError
    return kind(f"S3 refused the request for {path}: {str(error).rstrip('.')}.{advice}")


@contextlib.contextmanager
def _translating_errors(path: str) -> Iterator[None]:
    """Turns the client's many errors into one of ours, which says whether a retry can help."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(error, path) from error
    except _BROKEN_OFF as error:
        raise _BadAnswer(f"S3 keeps breaking off its answer for {path}: {error}") from error
    except exceptions.FlexibleChecksumError as error:
        raise _BadAnswer(f"S3 keeps sending bytes of {path} that do not match their checksum.") from error
    except _OUTAGES as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise HeadraceError(f"{error} For a private authority's certificate, set AWS_CA_BUNDLE.") from error
        raise TransientError(f"S3 keeps failing for {path}: {error}") from error
    except (exceptions.NoCredentialsError, RuntimeError) as error:
        if "credentials" not in str(error):  # botocore has no class for those that have expired
            raise
        raise HeadraceError(_NO_CREDENTIALS.format(path)) from error
    except (exceptions.BotoCoreError, ValueError) as error:  # a profile, a login, an endpoint or a bucket's name
        raise SettingsError(f"Cannot use {path}: {error}") from error


@contextlib.contextmanager
def _writing_to(path: str) -> Iterator[None]:
    try:
        yield
    except _NoBucket as error:
        raise SettingsError(f"Cannot write {path}: the bucket does not exist.") from error


class S3Storage:
    def __init__(self) -> None:
        self._outage_seconds = 0.0
        self._probed: set[str] = set()

    def _ask(self, path: str, request: Callable[[Any], retries.Result]) -> retries.Result:
        @retries.rereading(_BareBadRequest, attempts=_ATTEMPTS).wraps
        def send() -> retries.Result:
            with _translating_errors(path):
                return request(_client())

        return retries.wait_out(send, self._outage_seconds) if self._outage_seconds else send()

    def list_folder(self, folder: str) -> Listing:
        bucket, name = _place(folder).values()
        listing, query = Listing([], []), {"Bucket": bucket, "Prefix": f"{name}/" if name else "", "Delimiter": "/"}
        with contextlib.suppress(FileNotFoundError):
            while True:
                page = self._ask(folder, lambda client: client.list_objects_v2(**query))
                items = (item for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
                listing.files.extend(_file(f"{S3.prefix}{bucket}/{x['Key']}", x["Size"], x["ETag"]) for x in items)
                listing.folders.extend(each["Prefix"].split("/")[-2] for each in page.get("CommonPrefixes", ()))
                if not page.get("IsTruncated"):
                    break
                query["ContinuationToken"] = page["NextContinuationToken"]
        return listing

    def _head(self, path: str, **more: str) -> dict[str, Any]:
        return dict(self._ask(path, lambda client: client.head_object(**_place(path), **more)))

    def stat(self, path: str) -> File | None:
        with contextlib.suppress(FileNotFoundError):
            if _place(path)["Key"]:
                found = self._head(path)
                return _file(path, found["ContentLength"], found["ETag"])
        return None

    def written_at(self, file: File) -> float:
        return float(self._head(file.path)["LastModified"].timestamp())

    def checksum(self, file: File) -> str:
        """An ETag is no checksum, so a file that was not uploaded with a CRC32C is read."""
        found = self._head(file.path, ChecksumMode="ENABLED")
        require_unchanged(file, _file(file.path, found["ContentLength"], found["ETag"]))
        return _stored_checksum(found) or checksum_of(self.range_reader(file), file.size, note_share)

    @retries.rereading(_BadAnswer, attempts=_ATTEMPTS).wraps
    def _get(self, path: str, **more: str) -> tuple[bytes, dict[str, Any]]:
        def download(client: Any) -> tuple[bytes, dict[str, Any]]:
            answer = client.get_object(**_place(path), **more)
            return answer["Body"].read(), answer

        content, answer = self._ask(path, download)
        if "Range" not in more and _stored_checksum(answer) not in (None, _crc32c(content)):
            raise _BadAnswer(f"S3 keeps sending bytes of {path} that do not match their checksum.")
        return content, answer

    def read(self, path: str) -> bytes:
        return self._get(path)[0]

    def read_from(self, path: str, offset: int, most: int | None) -> bytes:
        with contextlib.suppress(FileNotFoundError, _ConditionFailed):  # a range past the end is refused
            return self._get(path, Range=f"bytes={offset}-{offset + most - 1 if most else ''}")[0]
        return b""

    def range_reader(self, file: File) -> ReadRange:
        def read(offset: int, size: int) -> bytes:
            stop = min(offset + size, file.size)
            if stop <= offset:
                return b""
            with contextlib.suppress(FileNotFoundError, _ConditionFailed):
                content, answer = self._get(file.path, Range=f"bytes={offset}-{stop - 1}")
                if len(content) == stop - offset and _file(file.path, file.size, answer["ETag"]) == file:
                    return content
            require_unchanged(file, self.stat(file.path))
            raise _BadAnswer(f"S3 keeps sending the wrong range of {file.path}.")

        return retries.rereading(_BadAnswer, attempts=_ATTEMPTS).wraps(read)

    def publish(self, scratch: str, path: str) -> None:
        size, note, sent = os.path.getsize(scratch), share_listener(), [0]
        checksum = Disk().checksum(File(scratch, size, ""))

        def count(more: int) -> None:  # on boto3's own threads
            sent[0] += more
            note(sent[0] / size)

        def upload(client: Any) -> None:
            with open(scratch, "rb") as content:
                if size > _LARGEST_SINGLE_UPLOAD:
                    noted = {"Metadata": {_CHECKSUM_OF_PARTS: checksum}}
                    client.upload_fileobj(content, **_place(path), ExtraArgs=noted, Callback=count)
                else:
                    client.put_object(**_place(path), Body=content, **_stating(checksum))

        with _writing_to(path):
            self._ask(path, upload)

    def _put(self, path: str, content: bytes, **more: Any) -> bool:
        """False if a condition does not hold."""
        request, checksum = _place(path) | more, _crc32c(content)
        try:
            with _writing_to(path):
                self._ask(path, lambda client: client.put_object(**request, Body=content, **_stating(checksum)))
        except (_ConditionFailed, FileNotFoundError):  # If-Match on an object that is gone
            return False
        return True

    def _require_conditions(self, path: str) -> None:
        """Some servers take a condition and write anyway, and two nights would then both win."""
        bucket = _place(path)["Bucket"]
        if bucket in self._probed:
            return
        probe = f"{path.rpartition('/')[0]}/.probe-{os.urandom(4).hex()}"
        self._put(probe, b"probe")
        try:
            ignored = [name for name, value in _UNMET.items() if self._put(probe, b"probe", **{name: value})]
        finally:
            self._remove_object(probe)
        if ignored:
            raise SettingsError(
                f"The server of {S3.prefix}{bucket} ignores conditional writes ({', '.join(ignored)}), so two runs "
                "could write over each other. Upgrade it, or keep base_output_directory and cache_dir elsewhere."
            )
        self._probed.add(bucket)

    def _write_if(self, path: str, content: bytes, metadata: dict[str, str], **condition: str) -> bool:
        self._require_conditions(path)
        write = NamedWrite(metadata)
        if self._put(path, content, Metadata=write.metadata, **condition):
            return True
        with contextlib.suppress(FileNotFoundError):
            return write.is_in(self._head(path)["Metadata"])
        return False

    @retries.on_conflict(_LostRace).wraps
    def create(self, path: str, content: bytes) -> bool:
        if self.stat(path):
            return False
        if self._write_if(path, content, {}, IfNoneMatch="*"):
            return True
        raise _LostRace(f"{path} is changed by others so often that it could not be written.")

    @retries.on_conflict(_LostRace).wraps
    def update(self, path: str, change: Change) -> None:
        try:
            content, found = self._get(path)
        except FileNotFoundError:
            is_written = self._write_if(path, change(None), {}, IfNoneMatch="*")
        else:
            is_written = self._write_if(path, change(content), found["Metadata"], IfMatch=found["ETag"])
        if not is_written:
            raise _LostRace(f"{path} is changed by others so often that it could not be updated.")

    def remove(self, path: str) -> None:
        remove_objects(path, self.list_folder, self._remove_object)

    def _remove_object(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _place(path)["Key"]:
                self._ask(path, lambda client: client.delete_object(**_place(path)))

    def refuses_workload_identity(self, bucket: str) -> bool:
        return False

    def advice(self, bucket: str, zones: Collection[str]) -> list[Advice]:
        name = _place(bucket)["Bucket"]
        try:
            versioning = self._ask(bucket, lambda client: client.get_bucket_versioning(Bucket=name))
        except (HeadraceError, OSError):
            return [Advice("the bucket's versioning", "It could not be checked without s3:GetBucketVersioning.")]
        cost = "Each checkpoint and heartbeat that is removed is still kept and billed, and so is what `forget` erases."
        fix = "Add a lifecycle rule that expires noncurrent versions, or use a bucket without versioning."
        return [Advice("versioning", cost, fix)] if versioning.get("Status") == "Enabled" else []

    def wait_out_outages(self, seconds: float) -> None:
        self._outage_seconds = seconds
