"""A remote in S3-compatible storage, with the standard AWS settings for credentials, region and endpoint."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    EndpointConnectionError,
    HTTPClientError,
    IncompleteReadError,
)

from pipeline.remote import transfer
from pipeline.remote.base import (
    AccessDeniedError,
    MissingFileError,
    NotFoundError,
    PermanentTransferError,
    Response,
    RetryableTransferError,
    WritableRemote,
)
from pipeline.remote.transfer import BLOCK_BYTES, MB
from pipeline.utils.checksums import FileChecksum
from pipeline.utils.errors import FewshardError

MAX_CONNECTIONS = 64
READ_BACK_SECONDS = 1.0  # the delay after a write, during which a concurrent write can arrive


class _ConflictError(PermanentTransferError):
    """A conditional write failed because of another write."""


class _UnsupportedRequestError(PermanentTransferError):
    """The service does not implement a feature that the request uses."""


ERRORS_BY_STATUS = {
    403: AccessDeniedError,
    404: NotFoundError,
    409: _ConflictError,
    412: _ConflictError,
    501: _UnsupportedRequestError,
}


class S3Remote(WritableRemote):
    """The objects under `url`, which has the form s3://BUCKET/PATH."""

    def __init__(self, url: str) -> None:
        bucket_and_prefix = url.partition("://")[2].rstrip("/")
        self._bucket, _, self._prefix = bucket_and_prefix.partition("/")
        if not self._bucket or {"@", ":"} & set(self._bucket) or "?" in url:
            raise FewshardError("An S3 URL must be s3://BUCKET/PATH. Put credentials in the AWS settings instead.")
        self.location = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self._client = _create_client()

    @contextmanager
    def open(self, name: str, offset: int) -> Iterator[Response]:
        """Request the object `name` from byte `offset`."""
        range_arguments = {"Range": f"bytes={offset}-"} if offset else {}
        with _translate_errors():
            response = self._client.get_object(**self._get_object_arguments(name), **range_arguments)
        start = offset if "ContentRange" in response else 0
        with closing(response["Body"]) as body:
            yield Response(start, response["ContentLength"], _iterate_blocks(body))

    def is_empty(self) -> bool:
        """Return whether the prefix has no objects, except the marker that a web console creates for a directory."""
        prefix = f"{self._prefix}/".lstrip("/")
        with _translate_errors():
            response = self._client.list_objects_v2(Bucket=self._bucket, Prefix=prefix, MaxKeys=2)
        return all(entry["Key"] == prefix for entry in response.get("Contents", ()))

    def has_file(self, name: str, checksum: FileChecksum) -> bool:
        """Return whether the size and the recorded digest of the object `name` match `checksum`."""
        return self._get_checksum(name) == (checksum.size, checksum.digest)

    def upload_file(self, name: str, path: Path, checksum: FileChecksum, advance: Callable[[float], None]) -> None:
        """Upload `path` as `name`, record `checksum` in its metadata, and report megabytes to `advance`."""
        # The server verifies a checksum of each part as it arrives.
        with _translate_errors():
            self._client.upload_file(
                str(path),
                **self._get_object_arguments(name),
                ExtraArgs={"Metadata": {"sha256": checksum.digest}},
                Callback=lambda byte_count: advance(byte_count / MB),
            )

    def create_file(self, name: str, data: bytes) -> bool:
        """Write `data` to `name` unless it exists, and return whether this write took effect.

        Some services ignore If-None-Match and some reject it, so this also checks before and after the write.
        """
        start_time = time.monotonic()
        if self._get_checksum(name):
            return False
        digest = hashlib.sha256(data).hexdigest()
        request = {**self._get_object_arguments(name), "Body": data, "Metadata": {"sha256": digest}}
        try:
            with suppress(_ConflictError), _translate_errors():
                self._client.put_object(**request, IfNoneMatch="*")
        except _UnsupportedRequestError:
            with _translate_errors():
                self._client.put_object(**request)
        # Any other writer that found no object writes within about the same time, and the last write wins.
        time.sleep(READ_BACK_SECONDS + time.monotonic() - start_time)
        checksum = self._get_checksum(name)
        if checksum is None:
            raise PermanentTransferError("the object does not exist after it was written")
        return checksum == (len(data), digest)

    def delete_file(self, name: str) -> None:
        """Delete the object `name` if it exists."""
        with _translate_errors():
            self._client.delete_object(**self._get_object_arguments(name))

    def _get_checksum(self, name: str) -> tuple[int, str | None] | None:
        """Return the size and the recorded SHA-256 of `name`, or None if it does not exist."""
        with suppress(MissingFileError), _translate_errors():
            response = self._client.head_object(**self._get_object_arguments(name))
            metadata = {key.lower(): value for key, value in response["Metadata"].items()}
            return response["ContentLength"], metadata.get("sha256")
        return None

    def _get_object_arguments(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{name}".strip("/")}


def _create_client() -> Any:
    try:
        session = boto3.Session()
        config = Config(
            connect_timeout=transfer.TIMEOUT_SECONDS,
            read_timeout=transfer.TIMEOUT_SECONDS,
            retries={"mode": "standard", "total_max_attempts": transfer.MAX_ATTEMPTS},
            max_pool_connections=MAX_CONNECTIONS,
            signature_version=None if session.get_credentials() else UNSIGNED,  # sufficient for a public bucket
        )
        return session.client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise FewshardError(f"The AWS settings are invalid: {error}") from None


def _iterate_blocks(body: Any) -> Iterator[bytes]:
    with _translate_errors(connection_error_type=RetryableTransferError):
        yield from body.iter_chunks(BLOCK_BYTES)


@contextmanager
def _translate_errors(connection_error_type: type[Exception] = PermanentTransferError) -> Iterator[None]:
    """Convert boto3's exceptions to transfer errors, and a failed connection to `connection_error_type`.

    boto3 has already retried a failed request, but it does not retry an interrupted response body.
    """
    try:
        yield
    except (ClientError, Boto3Error) as error:
        response = getattr(error, "response", None) or getattr(error.__context__, "response", {})
        code = response.get("Error", {}).get("Code")  # the server's message may contain the access key
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        error_type = ERRORS_BY_STATUS.get(status, PermanentTransferError)
        raise error_type(f"S3 returned {code}") from None
    except EndpointConnectionError:
        raise PermanentTransferError("the S3 endpoint cannot be reached") from None
    except (HTTPClientError, IncompleteReadError) as error:
        raise connection_error_type(f"the connection failed ({type(error).__name__})") from None
    except BotoCoreError as error:
        raise PermanentTransferError(str(error)) from None
