"""WebDataset tar shards, each with the index that DALI reads."""

import tarfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pipeline.store.manifest import Shard
from pipeline.utils.errors import FewshardError

SHARD_BYTES = 256 * 2**20
# Its time and owner are zero, so the bytes are reproducible.
EMPTY_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
SIZE_FIELD = slice(124, 135)  # 11 octal digits
CHECKSUM_FIELD = slice(148, 154)  # 6 octal digits: the sum of the header's bytes
BASE_CHECKSUM = int(EMPTY_HEADER[CHECKSUM_FIELD], 8) - sum(EMPTY_HEADER[SIZE_FIELD])


class ShardWriter:
    """Writes samples in order to shards named `prefix` in the store `directory`. Each ends at `SHARD_BYTES`."""

    def __init__(self, directory: Path, prefix: str) -> None:
        self.directory = directory
        self.prefix = prefix
        self.shards: list[Shard] = []
        self._file: BinaryIO | None = None
        self._index_lines: list[str] = []
        self._offset = 0  # tell() would release the GIL to a decoding thread at every sample
        (directory / "shards").mkdir(exist_ok=True)

    def add(self, key: str, members: dict[str, bytes]) -> None:
        """Append the sample `key`, whose `members` map file extensions to contents."""
        if self._file is None:
            self._file = (self.directory / self._get_shard_path()).open("wb", buffering=2**20)
        entries = []
        blocks: list[bytes | bytearray] = []
        for extension, data in members.items():
            name = f"{key}.{extension}"
            padding = bytes(-len(data) % tarfile.BLOCKSIZE)
            blocks += [build_tar_header(name, len(data)), data, padding]
            entries.append(f"{extension} {self._offset + tarfile.BLOCKSIZE} {len(data)} {name}")
            self._offset += tarfile.BLOCKSIZE + len(data) + len(padding)
        self._file.writelines(blocks)
        self._index_lines.append(" ".join(entries))
        if self._offset >= SHARD_BYTES:
            self.close()

    def close(self) -> None:
        """Finish the current shard, if there is one, and write its index. A later `add` starts a new shard."""
        if self._file is None:
            return
        with self._file:
            self._file.write(bytes(2 * tarfile.BLOCKSIZE))
        shard = Shard(path=self._get_shard_path(), samples=len(self._index_lines))
        index_text = "\n".join([f"v1.2 {shard.samples}", *self._index_lines, ""])
        (self.directory / shard.index).write_text(index_text, newline="\n")
        self.shards.append(shard)
        self._file = None
        self._index_lines = []
        self._offset = 0

    def _get_shard_path(self) -> str:
        return f"shards/{self.prefix}-{len(self.shards):06d}.tar"


def build_tar_header(name: str, size: int) -> bytearray:
    """Return the USTAR header of the file `name` of `size` bytes, as `tarfile` does at many times the cost."""
    name_field = name.encode()
    if len(name_field) > tarfile.LENGTH_NAME or size >= 8**11:
        raise ValueError(f"A tar header cannot represent the name {name!r} with a size of {size:,} bytes.")
    size_field = b"%011o" % size
    header = bytearray(EMPTY_HEADER)
    header[: len(name_field)] = name_field
    header[SIZE_FIELD] = size_field
    header[CHECKSUM_FIELD] = b"%06o" % (BASE_CHECKSUM + sum(name_field + size_field))
    return header


def read_index(path: Path, sample_count: int, tar_bytes: int) -> list[tuple[str, int, int]]:
    """Return the extension, offset and size of each sample's first member, its image, from the index file `path`.

    Raise unless the index has `sample_count` entries, all within a shard of `tar_bytes`.
    """
    with suppress(ValueError):
        lines = (line.split(" ", 3) for line in path.read_text().splitlines()[1:])
        entries = [(extension, int(offset), int(size)) for extension, offset, size, _ in lines]
        is_in_bounds = all(0 <= offset < offset + size <= tar_bytes for _, offset, size in entries)
        if len(entries) == sample_count and is_in_bounds:
            return entries
    raise FewshardError(f"{path} is not a valid index of its shard. Prepare the store again.")
