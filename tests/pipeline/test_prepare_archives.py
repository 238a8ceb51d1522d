"""Tests of `prepare` on truncated, unsafe and oversized archives and files."""

import gzip
import io
import shutil
import struct
import sys
import tarfile
import zlib
from pathlib import Path

import pytest

from pipeline.prepare import prepare
from pipeline.sources import archives
from pipeline.utils.errors import FewshardError
from tests.helpers import layouts
from tests.helpers.layouts import write_archive
from tests.helpers.subprocesses import run_python

ARCHIVE_SUFFIXES = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst"]


@pytest.mark.parametrize("suffix", ARCHIVE_SUFFIXES)
def test_prepare_rejects_truncated_archive(pets, suffix):
    path = write_archive(pets, Path(f"pets.{suffix}"))
    data = path.read_bytes()
    lengths = [0, len(data) // 2]
    if suffix == "tar":
        with tarfile.open(path) as tar:
            member_offset = tar.getmembers()[6].offset
        lengths += [member_offset, member_offset + 100]
    else:
        lengths.append(len(data) - 4)
    for length in lengths:
        path.write_bytes(data[:length])
        with pytest.raises(FewshardError, match="corrupt or truncated"):
            prepare("folder", [path])


def test_members_are_not_extracted_by_name_and_links_are_not_followed(pets, tmp_path):
    path = write_archive(pets, Path("pets.tar"))
    data = (pets / "val/eel/0.png").read_bytes()
    with tarfile.open(path, "a") as tar:
        member = tarfile.TarInfo("../../../train/ant/escaped.png")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    assert "escaped.png" in prepare("folder", [path]).origins
    assert not list(tmp_path.rglob("escaped.png"))

    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("pets/val/eel/link.png")
        link.type = tarfile.SYMTYPE
        link.linkname = str(tmp_path / pets / "val/eel/0.png")
        tar.addfile(link)
    with pytest.raises(FewshardError, match=r"link\.png: empty, or a link"):
        prepare("folder", [path], Path("other"))


def test_prepare_rejects_excessive_compression_ratio(pets, monkeypatch):
    monkeypatch.setattr(archives, "MIN_EXPANSION_LIMIT_BYTES", 0)
    (pets / "val/eel/zeros.png").write_bytes(bytes(2**23))
    with pytest.raises(FewshardError, match="over 200 times its size"):
        prepare("folder", [write_archive(pets, Path("pets.zip"))])


def test_prepare_rejects_excessive_nesting():
    directory = layouts.write_cub(Path("cub"))
    for depth in range(archives.MAX_NESTING + 1):
        directory = write_archive(directory, Path(f"level{depth}/cub.tar")).parent
    with pytest.raises(FewshardError, match="inside 4 archives"):
        prepare("cub", [directory])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_DATA")
def test_oversized_input_is_rejected_in_seconds_under_a_memory_limit(pets):
    header = b"IHDR" + struct.pack(">IIBBBBB", 18_000, 18_000, 8, 2, 0, 0, 0)
    png_path = pets / "val/eel/0.png"
    data = png_path.read_bytes()
    png_path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with (pets / "val/eel/1.png").open("r+b") as sparse_file:
        sparse_file.truncate(2**32)
    member = tarfile.TarInfo("cat/zeros.png")
    member.size = 2**32
    Path("zeros.tgz").write_bytes(gzip.compress(member.tobuf()) + gzip.compress(bytes(2**22)) * 2**10)
    script = """
import psutil, pytest, resource, time
from pipeline.prepare import prepare
from pipeline.utils.errors import FewshardError

limit = psutil.Process().memory_info().data + 2**28
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for source, message in {"pets": "(?s)160,000,000 pixels.*648 bytes", "zeros.tgz": "200 times"}.items():
    start_time = time.process_time()
    with pytest.raises(FewshardError, match=message):
        prepare("folder", source, threads=1)
    assert time.process_time() - start_time < 3
"""
    assert run_python(script) == 0


@pytest.mark.parametrize("suffix", ARCHIVE_SUFFIXES)
def test_archive_is_not_extracted_onto_a_full_disk(pets, suffix, monkeypatch, capsys):
    path = write_archive(pets, Path(f"pets.{suffix}"))
    usage = shutil.disk_usage(".")._replace(free=path.stat().st_size - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(FewshardError, match="Free some space"):
        prepare("folder", [path])
    assert ("Reading" in capsys.readouterr().err) == (suffix == "tar")  # which is read in place
