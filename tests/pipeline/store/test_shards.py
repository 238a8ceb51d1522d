"""Tests of the shards' tar headers, against `tarfile`."""

import tarfile

import pytest

from pipeline.store.shards import build_tar_header


@pytest.mark.parametrize("name", ["000000123.png", "a" * 100])
@pytest.mark.parametrize("size", [0, 1, 513, 8**11 - 1])
def test_header_matches_tarfile(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    assert build_tar_header(name, size) == member.tobuf(tarfile.USTAR_FORMAT)


@pytest.mark.parametrize(("name", "size"), [("a" * 101, 0), ("a", 8**11)])
def test_header_rejects_field_overflow(name, size):
    with pytest.raises(ValueError, match="cannot represent"):
        build_tar_header(name, size)
