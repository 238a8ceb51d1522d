"""Tests of the S3 backend against a server on loopback."""

from pipeline.remote import open_remote


def test_s3_creates_a_file_only_once_and_serves_ranges(bucket):
    remote = open_remote(f"{bucket}/a")
    assert remote.create_file("file", b"0123456789")
    assert not remote.create_file("file", b"other")
    with remote.open("file", 4) as response:
        assert response.start == 4
        assert response.length == 6
        assert b"".join(response.blocks) == b"456789"
