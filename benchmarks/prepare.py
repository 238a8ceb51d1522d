"""Times `prepare` against sequential Pillow loops, and how it scales with the image count or the thread count."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.data import generate_photos
from benchmarks.tools import Measurement, describe_machine, format_markdown_table, measure_command, measure_process
from pipeline.utils.concurrency import get_core_count

THUMBNAIL_SIZE = (84, 84)
PHOTO_SIZE = (4000, 3000)
PILLOW_SCRIPT = """
import pathlib, sys
import numpy as np
from PIL import Image
with open(sys.argv[2], "wb") as file:
    for path in sorted(pathlib.Path(sys.argv[1]).glob("*/*.jpg")):
        file.write(np.asarray(Image.open(path).convert("RGB").resize((84, 84), Image.Resampling.LANCZOS)))
"""
OMNIGLOT_PILLOW_SCRIPT = """
import pathlib, sys
from PIL import Image
for path in sorted(pathlib.Path(sys.argv[1]).rglob("*.png")):
    image = Image.open(path).convert("L")
    for rotation in (0, 90, 180, 270):
        image.rotate(rotation).resize((28, 28), Image.Resampling.LANCZOS)
"""


def measure_prepare(source_directory: Path, output_directory: Path | None = None) -> Measurement:
    """Measure `prepare` on `source_directory`. The store is deleted afterwards, unless `output_directory` is set."""
    store_directory = output_directory.resolve() if output_directory else source_directory.with_name("store")
    measurement = measure_command("prepare", "folder", source=source_directory, out=store_directory, fit="squash")
    if not output_directory:
        shutil.rmtree(store_directory)
    return measurement


def compare_on_omniglot(source_directory: Path, scratch_directory: Path) -> None:
    """Print the times of a Pillow loop and of `prepare` at several thread counts, on Omniglot in `source_directory`."""
    for path in source_directory.rglob("*.png"):
        path.read_bytes()  # so that the first case does not pay for a cold page cache
    pillow = measure_process([sys.executable, "-c", OMNIGLOT_PILLOW_SCRIPT, source_directory])
    cases = {"Pillow loop: decode, rotate and resize": pillow}
    store_directory = scratch_directory / "store"
    for thread_count in sorted({1, min(2, get_core_count()), get_core_count()}):
        cases[f"prepare omniglot --threads {thread_count}"] = measure_command(
            "prepare", "omniglot", source=source_directory, out=store_directory, threads=thread_count
        )
        shutil.rmtree(store_directory)
    rows = ([name, f"{case.seconds:,.1f}", f"{case.seconds / pillow.seconds:.2f}"] for name, case in cases.items())
    print(f"{describe_machine()}\n\n{format_markdown_table(['case', 'seconds', 'ratio to the loop'], rows)}")


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60_000, help="the smaller set; the larger has ten times as many")
    parser.add_argument("--photos", type=int, default=300, help="12-megapixel photographs")
    parser.add_argument("--scratch", type=Path, help="a directory for the files, which take 20 GB by default")
    parser.add_argument("--keep", type=Path, help="save the larger store here, for benchmarks.scale")
    parser.add_argument("--omniglot", type=Path, help="time Omniglot in this directory, in place of generated images")
    options = parser.parse_args()
    if options.omniglot:
        if not options.omniglot.is_dir():
            parser.error(f"--omniglot must be a directory, and {options.omniglot} is not")
        with tempfile.TemporaryDirectory(dir=options.scratch) as directory:
            compare_on_omniglot(options.omniglot.resolve(), Path(directory).resolve())
        return
    if min(options.images, options.photos) < 3:
        parser.error("--images and --photos must be 3 or more")
    large_count = 10 * options.images
    with tempfile.TemporaryDirectory(dir=options.scratch) as directory:
        scratch_directory = Path(directory).resolve()
        small = measure_prepare(generate_photos(scratch_directory / "small", options.images, THUMBNAIL_SIZE))
        large = measure_prepare(generate_photos(scratch_directory / "large", large_count, THUMBNAIL_SIZE), options.keep)
        photo_directory = generate_photos(scratch_directory / "photos", options.photos, PHOTO_SIZE)
        pillow = measure_process([sys.executable, "-c", PILLOW_SCRIPT, photo_directory, scratch_directory / "rows"])
        photos = measure_prepare(photo_directory)
    cases = {
        f"prepare, {options.images:,} images of 84 px": small,
        f"prepare, {large_count:,} images of 84 px": large,
        f"Pillow loop, {options.photos:,} photographs": pillow,
        f"prepare, {options.photos:,} photographs": photos,
    }
    rows = ([name, f"{case.seconds:,.1f}", f"{case.peak_mb:,.0f}"] for name, case in cases.items())
    print(f"{describe_machine()}\n\n{format_markdown_table(['case', 'seconds', 'peak MB'], rows)}\n")
    print(f"Ten times the images take {large.seconds / small.seconds:.1f}x the time.")
    speedup = pillow.seconds / photos.seconds
    print(f"On photographs, prepare is {speedup:.1f}x as fast as the loop, which writes no shards.")


if __name__ == "__main__":
    main()
