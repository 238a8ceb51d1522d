"""Tests that zarr, WebDataset, DALI, tarfile and fewshard's own readers agree on a store's contents."""

import io
import tarfile

import numpy as np
import pytest
import zarr
from PIL import Image

from pipeline.store.manifest import SPLITS
from pipeline.store.readers import PixelReader, SampleReader
from tests.helpers.layouts import generate_photo


def read_zarr_arrays(store):
    group = zarr.open_group(store.path / "images.zarr", mode="r")
    return group["images"][:], group["labels"][:]


def list_shard_paths(store):
    return [store.path / shard.path for split in SPLITS for shard in store.manifest.splits[split].shards]


def resize_image(image, store):
    size = store.preprocessing.size
    return image.convert("RGB").resize((size, size), Image.Resampling.LANCZOS)


def test_zarr_reads_rows_by_split_then_class(store):
    images, labels = read_zarr_arrays(store)
    assert images.shape == (22, 16, 16, 3)
    assert images.dtype == np.uint8
    assert labels.tolist() == [0] * 5 + [1] * 4 + [2] * 4 + [3] * 4 + [4] * 5
    assert [store.get_rows(split) for split in SPLITS] == [range(9), range(9, 13), range(13, 22)]
    assert [store.get_labels(split) for split in SPLITS] == [range(2), range(2, 3), range(3, 5)]
    np.testing.assert_array_equal(images[9], resize_image(generate_photo("eel0", (20, 16)), store))
    assert store.origins[4] == "extra.jpg"
    assert store.source_sizes[4].tolist() == [30, 40]
    assert store.summarize()["splits"]["train"] == {"classes": 2, "images": 9, "smallest_class": 4, "largest_class": 5}


def test_webdataset_reads_samples_in_row_order(store):
    import webdataset

    shard_paths = list_shard_paths(store)
    assert len(shard_paths) > len(SPLITS)
    samples = list(webdataset.WebDataset([str(path) for path in shard_paths], shardshuffle=False))
    for row, (sample, expected_pixels, label) in enumerate(zip(samples, *read_zarr_arrays(store), strict=True)):
        assert int(sample["__key__"]) == row
        assert int(sample["cls"]) == label
        image = Image.open(io.BytesIO(sample.get("jpg") or sample["png"]))
        np.testing.assert_array_equal(resize_image(image, store), expected_pixels)


def test_dali_reads_shards_through_their_indexes(store):
    dali = pytest.importorskip("nvidia.dali")
    images, labels = read_zarr_arrays(store)
    shard_paths = list_shard_paths(store)

    @dali.pipeline_def(batch_size=len(images), num_threads=1, device_id=None)
    def build_pipeline():
        data, label = dali.fn.readers.webdataset(
            paths=[str(path) for path in shard_paths],
            index_paths=[str(path.with_suffix(".idx")) for path in shard_paths],
            ext=["jpg;png", "cls"],
            missing_component_behavior="error",
        )
        return dali.fn.decoders.image(data), label

    dali_images, dali_labels = build_pipeline().run()
    for row, expected_pixels in enumerate(images):
        assert int(dali_labels.at(row).tobytes()) == labels[row]
        image = resize_image(Image.fromarray(dali_images.at(row)), store)
        np.testing.assert_allclose(np.asarray(image, float), expected_pixels, atol=2)


def test_indexes_match_tarfile(store):
    for path in list_shard_paths(store):
        with tarfile.open(path) as tar:
            entries = [f"{member.name[-3:]} {member.offset_data} {member.size} {member.name}" for member in tar]
        header, *lines = path.with_suffix(".idx").read_text().splitlines()
        assert header == f"v1.2 {len(entries) // 2}"
        assert " ".join(lines) == " ".join(entries)


@pytest.mark.parametrize("splits", [["train"], ["val"], ["test"], ["test", "train"]])
def test_pixel_and_sample_readers_match_zarr(store, splits):
    rows = np.random.default_rng(0).choice([row for split in splits for row in store.get_rows(split)], 40)
    images, _ = read_zarr_arrays(store)
    np.testing.assert_array_equal(PixelReader(store, splits).read(rows), images[rows])
    samples = SampleReader(store, splits).read(rows)
    decoded_images = [resize_image(Image.open(io.BytesIO(data)), store) for _, data in samples]
    np.testing.assert_array_equal(decoded_images, images[rows])
    assert [extension for extension, _ in samples] == ["jpg" if row == 4 else "png" for row in rows]
