"""The schema of manifest.json, which describes a store's contents and records each file's checksum."""

import hashlib
import json
import math
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from pipeline.images.preprocessing import Preprocessing
from pipeline.utils.checksums import FileChecksum, compute_json_digest
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import write_text_atomically

FORMAT_VERSION = 2  # it adds `fit = "pad"` and the decoding keys. A store that has neither is written as version 1.
MANIFEST_FILE = "manifest.json"
ARRAYS_DIRECTORY = "images.zarr"
ORIGINS_FILE = "origins.json"
DIGESTS_FILE = "digests.bin"
EPISODE_FILE = "episodes.npz"

ImageKind = Literal["photos", "drawings"]
SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = get_args(SplitName)
# No component may start with a dot, so no path can point outside the store.
StorePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class SourceMetadata(BaseConfig):
    """The dataset that a store was prepared from, and which variant of it."""

    dataset: str  # omniglot, miniimagenet, cub or folder
    name: str
    kind: ImageKind
    terms: str
    class_split: str
    crop: Literal["none", "box"] = "none"
    form: str | None = None  # the distribution format, if a dataset's formats can contain different images
    partial: str | None = None  # how much of its standard contents an incomplete benchmark has

    @property
    def is_benchmark(self) -> bool:
        """Whether the dataset is a published benchmark, and not a user's own images."""
        return self.dataset != "folder"


class ImageClass(BaseConfig):
    """A class and its number of images."""

    name: str
    images: PositiveInt
    digest: str  # of its shard samples, so that it is recognised under another name or size


class Shard(BaseConfig):
    """A tar file and its number of samples."""

    path: StorePath
    samples: PositiveInt

    @property
    def index(self) -> str:
        """The path of the shard's index file."""
        return self.path.removesuffix(".tar") + ".idx"


class Split(BaseConfig):
    """The classes and shards of one split, in row order."""

    classes: list[ImageClass] = Field(default_factory=list)
    shards: list[Shard] = Field(default_factory=list)

    @property
    def images(self) -> int:
        """The number of images in all classes."""
        return sum(image_class.images for image_class in self.classes)


class FileRecord(BaseConfig):
    """The size and digest of one file of a store."""

    size: NonNegativeInt
    sha256: str

    @property
    def checksum(self) -> FileChecksum:
        """The size and digest as a `FileChecksum`."""
        return FileChecksum(self.size, self.sha256)


class SkippedFile(BaseConfig):
    """A source file that could not be decoded, and the cause."""

    path: str
    cause: str


class Manifest(BaseConfig):
    """The content of manifest.json, without its checksum."""

    format_version: int
    fingerprint: str
    source: SourceMetadata
    source_side: int  # the median of the shard samples' shorter sides
    preprocessing: Preprocessing
    chunk_rows: PositiveInt
    splits: dict[SplitName, Split]
    files: dict[StorePath, FileRecord]
    skipped: list[SkippedFile] | None = None  # unreadable images
    episodes: list[Shard] | None = None  # only for episode shards, which replace the pixel array and the splits' shards

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Check the files against the classes, since a manifest is untrusted and readers size their arrays by it."""
        if set(self.splits) != set(SPLITS) or MANIFEST_FILE in self.files:
            raise ValueError(f"it must describe {', '.join(SPLITS)}, and may not list itself")
        if not self.episodes:
            for split in self.splits.values():
                if split.images != sum(shard.samples for shard in split.shards):
                    raise ValueError("its shards and its classes have different numbers of images")
        for name, size in self._compute_required_files().items():
            if name not in self.files or size not in (None, self.files[name].size):
                raise ValueError(f"{name} is not listed with the size that its classes require")
        return self

    def _compute_required_files(self) -> dict[str, int | None]:
        """Return the size in bytes of each file that must be listed, or None if any size is valid."""
        row_count = sum(split.images for split in self.splits.values())
        sizes: dict[str, int | None] = {self.sizes_path: 8 * row_count}  # two int32 per row
        if DIGESTS_FILE in self.files:
            sizes[DIGESTS_FILE] = 8 * row_count  # one int64 per row
        if self.episodes:
            sizes[EPISODE_FILE] = None
            shards = self.episodes
        else:
            # The cap bounds the work for a huge row count, and still includes a chunk that is not listed.
            chunk_count = min(math.ceil(row_count / self.chunk_rows), len(self.files) + 1)
            chunk_bytes = self.chunk_rows * self.preprocessing.row_bytes
            sizes |= {get_chunk_path(index): chunk_bytes for index in range(chunk_count)}
            shards = [shard for split in self.splits.values() for shard in split.shards]
        for shard in shards:
            sizes |= dict.fromkeys([shard.path, shard.index])
        return sizes

    @property
    def sizes_path(self) -> str:
        """The path of the file with each shard sample's width and height."""
        return "source_sizes.bin" if self.episodes else f"{ARRAYS_DIRECTORY}/source_sizes/c/0/0"

    def count_bytes(self, names: Iterable[str]) -> int:
        """Return the total size of the files `names`, ignoring those that are not listed."""
        return sum(self.files[name].size for name in names if name in self.files)

    def write(self, directory: Path) -> None:
        """Write manifest.json, with its checksum, into `directory`."""
        fields = self.to_dict()
        text = json.dumps({**fields, "checksum": compute_json_digest(fields)}, indent=1)
        write_text_atomically(directory / MANIFEST_FILE, text + "\n")

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        """Read and validate the manifest of the store in `directory`."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise FewshardError(
                f"{directory} is not a store: it has no {MANIFEST_FILE}. Create one with `prepare` or `pull`."
            )
        return cls.from_bytes(path.read_bytes(), path)

    @classmethod
    def from_bytes(cls, data: bytes, path: Path | str) -> Manifest:
        """Parse `data` and validate its checksum, version and fields. `path` names it in error messages."""
        try:
            fields = json.loads(data)
            checksum = fields.pop("checksum")
            version = fields["format_version"]
            is_valid = checksum == compute_json_digest(fields)
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            is_valid = False
        if not is_valid:
            raise FewshardError(
                f"{path} is corrupt, edited or not a store's manifest. Pull or prepare the store again."
            )
        check_version(path, version, FORMAT_VERSION)
        return cls.parse(fields, str(path))


def check_version(path: Path | str, version: Any, max_version: int) -> None:
    """Raise unless the format `version` of the file `path` is from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise FewshardError(
            f"{path} has format version {version}, and this fewshard reads up to {max_version}. Upgrade it."
        )


def compute_image_digest(shard_sample: Buffer) -> int:
    """Return the first 64 bits of the SHA-256 of `shard_sample`, which identify an image under any name or size."""
    return int.from_bytes(hashlib.sha256(shard_sample).digest()[:8], "little", signed=True)


def get_chunk_path(chunk_index: int) -> str:
    """Return the path in a store of chunk `chunk_index` of the pixel array."""
    return f"{ARRAYS_DIRECTORY}/images/c/{chunk_index}/0/0/0"
