"""The freeze command, which writes an episode file, or a directory of shards that also hold each episode's images."""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from episodes.episode_file import EpisodeFile, EpisodeFileHeader, decode_episode_file, encode_episode_file
from pipeline.locate import open_full_store
from pipeline.store import Store
from pipeline.store.manifest import DIGESTS_FILE, EPISODE_FILE, SPLITS, Manifest, Shard, Split
from pipeline.store.readers import SampleReader
from pipeline.store.shards import ShardWriter
from pipeline.store.writer import compute_file_records
from pipeline.utils.console import logger, show_progress, suppress_output
from pipeline.utils.filesystem import (
    create_directory_atomically,
    create_file_exclusively,
    require_disk_space,
    require_unused_path,
)

MAX_MEMBER_OVERHEAD_BYTES = 1080  # what a tar header, its padding and an index entry add to an image


@dataclass(frozen=True)
class FreezeResult:
    """What `freeze` wrote: its path, episode count and size, and the fingerprint of the store that it came from."""

    path: Path
    episodes: int
    bytes: int
    fingerprint: str


def get_image_member_name(image_index: int, extension: str) -> str:
    """Return the name, within an episode's tar sample, of image `image_index` with the file type `extension`."""
    return f"{image_index:04d}.{extension}"


def freeze(
    store: str | Path | Store | None = None,
    *,
    out: str | Path,
    split: str = "test",
    way: int = 5,
    shot: int = 5,
    query: int = 15,
    episodes: int = 600,
    seed: int = 0,
    with_images: bool = False,
    quiet: bool = False,
) -> FreezeResult:
    """Write the first `episodes` episodes of `split` of `store` to the file `out`.

    `way`, `shot`, `query` and `seed` select the episodes. With `with_images`, `out` is a directory of shards that
    needs no store. `quiet` suppresses messages and progress bars.
    """
    header_fields = EpisodeFileHeader.select_fields(locals())
    with suppress_output(quiet):
        return _write_episodes(open_full_store(store), Path(out), with_images, header_fields)


def _write_episodes(
    store: Store, output_path: Path, with_images: bool, header_fields: dict[str, object]
) -> FreezeResult:
    require_unused_path(output_path)
    header = EpisodeFileHeader.parse({"fingerprint": store.fingerprint, **header_fields}, "these options")
    episode_data = encode_episode_file(store, header)
    if with_images:
        byte_count = _write_shard_directory(store, episode_data, output_path)
    else:
        with create_file_exclusively(output_path) as file:
            byte_count = file.write(episode_data)
    return FreezeResult(output_path, header.episodes, byte_count, store.fingerprint)


def _write_shard_directory(store: Store, episode_data: bytes, output_directory: Path) -> int:
    """Write episode shards for the encoded episode file `episode_data`, and return their size in bytes."""
    episode_file = decode_episode_file(episode_data, str(output_directory))
    reader = SampleReader(store, [episode_file.header.split])
    required_bytes = int(reader.sizes[episode_file.rows].sum()) + MAX_MEMBER_OVERHEAD_BYTES * episode_file.rows.size
    logger.info(f"The shards will take about {required_bytes / 1e6:,.0f} MB.")
    require_disk_space(required_bytes, output_directory)
    with create_directory_atomically(output_directory) as (staging_directory, _):
        require_unused_path(output_directory)  # another process may have created it before the lock was acquired
        shards = _write_tar_shards(episode_file, reader, staging_directory)
        (staging_directory / EPISODE_FILE).write_bytes(episode_data)
        manifest = _write_metadata(store, shards, staging_directory)
    return manifest.count_bytes(manifest.files)


def _write_tar_shards(episode_file: EpisodeFile, reader: SampleReader, directory: Path) -> list[Shard]:
    """Write one tar sample per episode of `episode_file` into `directory`, with the images from `reader`."""
    header = episode_file.header
    with (
        closing(ShardWriter(directory, "episodes")) as writer,
        show_progress("freeze", header.episodes, "episodes") as advance,
    ):
        for episode_id, (rows, labels) in enumerate(zip(episode_file.rows, episode_file.labels, strict=True)):
            metadata = {"way": header.way, "shot": header.shot, "labels": labels.tolist(), "rows": rows.tolist()}
            members = {"json": json.dumps(metadata).encode()}
            for image_index, (extension, encoded_image) in enumerate(reader.read(rows)):
                members[get_image_member_name(image_index, extension)] = encoded_image.tobytes()
            writer.add(f"{episode_id:09d}", members)
            advance(1)
    return writer.shards


def _write_metadata(store: Store, shards: list[Shard], directory: Path) -> Manifest:
    """Copy the image sizes and digests of `store` into `directory`, then write and return a manifest of `shards`."""
    splits = {name: Split(classes=store.manifest.splits[name].classes) for name in SPLITS}
    manifest = store.manifest.model_copy(update={"splits": splits, "episodes": shards, "skipped": None})
    (directory / manifest.sizes_path).write_bytes(store.source_sizes.tobytes())
    if DIGESTS_FILE in store.manifest.files:
        [digests_path] = store.get_verified_paths([DIGESTS_FILE])
        (directory / DIGESTS_FILE).write_bytes(digests_path.read_bytes())
    manifest = manifest.replace(files=compute_file_records(directory))
    manifest.write(directory)
    return manifest
