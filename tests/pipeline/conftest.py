"""Fixtures that the tests of several pipeline modules share."""

import os
from pathlib import Path

import pytest

from tests.helpers.layouts import write_class_directories


@pytest.fixture
def pets():
    """A source directory with four classes of three images, in all three splits."""
    return write_class_directories(Path("pets"), ["train/cat", "train/dog", "val/eel", "test/fox"])


@pytest.fixture(scope="session")
def s3_server():
    from tests.helpers.s3_server import start_s3_server  # moto is slow to import

    with start_s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """The URL of an empty bucket. Its credentials come from a profile, as most users' do."""
    import boto3

    from tests.helpers.s3_server import SECRET

    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        f"[team]\naws_access_key_id = someone\naws_secret_access_key = {SECRET}\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3_server.port}")
    monkeypatch.setattr("pipeline.remote.s3.READ_BACK_SECONDS", 0)
    name = f"b{abs(hash(tmp_path))}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"
