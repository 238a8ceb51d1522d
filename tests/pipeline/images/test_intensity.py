"""Tests of images with more than 8 bits, and of the intensity range that maps them to 8 bits."""

import io
import json
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import fewshard
from pipeline.images.codec import read_image
from pipeline.images.intensity import measure_range, select_range
from pipeline.store.manifest import SPLITS
from pipeline.store.readers import PixelReader
from pipeline.utils.errors import FewshardError
from tests.helpers.image_files import IMAGE_NAMES, PADDED_RGB, open_encoded_image
from tests.helpers.layouts import generate_photo

V1_FIXTURES = Path(__file__).parents[2] / "fixtures" / "v1"


def encode_tiff(values, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def encode_kelvin(values):
    return encode_tiff((280 + 40 * values).astype(np.float32))


def encode_10_bit_lzw(values):
    return encode_tiff(np.rint(values * 1023).astype(np.uint16), compression="lzw")


# The file suffix, the encoder of floats `x` from 0 to 1, and the expected intensity range.
ENCODINGS = {
    "12-bit PNG": ("png", lambda x: imagecodecs.png_encode(np.rint(x * 4095).astype(np.uint16)), (0, 4095)),
    "10-bit LZW": ("tif", encode_10_bit_lzw, (0, 1023)),
    "big-endian": ("tif", lambda x: encode_tiff(np.rint(x * 16383).astype(np.uint16), byteorder=">"), (0, 16383)),
    "full range": ("tif", lambda x: encode_tiff(np.rint(x * 65535).astype(np.uint16)), (0, 65535)),
    "thermal": ("tif", lambda x: encode_tiff(np.rint(29000 + x * 2000).astype(np.uint16)), (29000, 31000)),
    "signed": ("tif", lambda x: encode_tiff(np.rint(x * 3000 - 1000).astype(np.int16)), (-1000, 2000)),
    "kelvin": ("tif", encode_kelvin, (280, 320)),
    "float64": ("tif", encode_tiff, (0, 1)),
}


def write_source(directory, suffix, encode):
    """Write an image for each of `IMAGE_NAMES`, passing `encode` floats from 0 to 1. Return the 8-bit images."""
    images = np.stack([generate_photo(name, (24, 24)) for name in IMAGE_NAMES])
    images[:, 0, 0] = 0
    images[:, 0, 1] = 255
    for name, image in zip(IMAGE_NAMES, images, strict=True):
        path = Path(directory, f"{name}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(image / 255))
    return images.astype(int)


def read_sorted_pixels(store):
    """Return the pixels of `store` in the order of `IMAGE_NAMES`."""
    pixels = PixelReader(store, SPLITS).read(np.arange(len(store.origins)))
    class_names = [image_class.name for image_class in store.classes for _ in range(image_class.images)]
    return pixels[np.lexsort((store.origins, class_names))].astype(int)


@pytest.mark.parametrize("is_grey", [True, False])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_source_gets_one_intensity_range(encoding, is_grey):
    suffix, encode, expected_range = ENCODINGS[encoding]
    images = write_source("data", suffix, lambda values: encode(values[..., 0].copy() if is_grey else values))
    expected_pixels = images[..., :1] if is_grey else images
    store = fewshard.prepare("folder", "data", size=24)
    assert store.preprocessing.intensity_range == expected_range
    assert np.abs(read_sorted_pixels(store) - expected_pixels).max() <= 1


def test_float_tiff_with_planes_orientation_and_missing_values():
    pixels = np.array(generate_photo("planes", (8, 6)))
    values = (pixels / 255).astype(np.float32)
    values[0, 0] = np.nan
    values[0, 1] = -3.4e38
    pixels[0, :2] = 0
    orientation_tag = (274, "H", 1, 6)
    data = encode_tiff(values.transpose(2, 0, 1), planarconfig="separate", extratags=[orientation_tag])
    assert np.array_equal(open_encoded_image(read_image(data, PADDED_RGB).encoded), np.rot90(pixels, -1))
    assert 0 <= measure_range(values)[0] < 0.5


def test_multispectral_tiff_is_rejected():
    data = encode_tiff(np.zeros((8, 8, 13), np.uint16), photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match="13 bands"):
        read_image(data, PADDED_RGB)


def test_hot_pixel_does_not_set_the_range():
    values = np.random.default_rng(0).integers(0, 4096, (200, 200), np.uint16)
    values[5, 5] = 65535
    assert select_range([measure_range(values)]) == (0, 4095)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(-70_000, 70_000), st.integers(1, 70_000)), min_size=1), st.sampled_from([1, 1e-5])
)
def test_selected_range_contains_the_data_and_is_at_most_twice_as_wide(spans, unit):
    ranges = [(start * unit, (start + length) * unit) for start, length in spans]
    low, high = select_range(ranges)
    values = np.array(ranges)
    assert low <= values.min()
    assert values.max() <= high
    assert np.ptp(values) >= (high - low) / 2


def test_checkpoint_classifier_and_export_keep_the_range():
    write_source("data", "tif", encode_kelvin)
    write_source("narrow", "tif", lambda values: encode_kelvin(0.25 + values / 2))
    run = fewshard.train(fewshard.prepare("folder", "data", size=24), steps=1).run
    assert fewshard.Classifier(run).fit("narrow").preprocessing.intensity_range == (280, 320)
    with pytest.raises(FewshardError, match=r"--intensity-range 280\.0 320\.0"):
        fewshard.evaluate(run, fewshard.prepare("folder", "narrow"))
    assert fewshard.evaluate(run, fewshard.prepare("folder", "narrow", "same", intensity_range=(280, 320))).episodes

    write_source("bytes", "png", lambda values: imagecodecs.png_encode(np.rint(255 * values).astype(np.uint8)))
    run = fewshard.train(fewshard.prepare("folder", "bytes", size=24), steps=1).run
    classifier = fewshard.Classifier(run)
    expected = classifier.fit("narrow").fit("bytes").predict_proba("bytes/a/0.png")
    classifier.fit("data").save("saved.pt")
    assert fewshard.Classifier.load("saved.pt").predict_proba("data/a/0.tif") == pytest.approx(expected, abs=1e-4)
    Path("cold.tif").write_bytes(encode_tiff(np.eye(8)))
    with pytest.raises(FewshardError, match="one level in the intensity range 280 to 320"):
        classifier.predict("cold.tif")

    onnx = pytest.importorskip("onnx")
    model = onnx.load(fewshard.export("model.onnx", run, support="data").path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["preprocessing"])["intensity_range"] == [280, 320]


def test_version_1_model_keeps_its_preprocessing():
    write_source("data", "tif", encode_10_bit_lzw)
    fewshard.Classifier(V1_FIXTURES / "last.pt").fit("data").save("saved.pt")
    for path in ("saved.pt", V1_FIXTURES / "classifier.pt"):
        preprocessing = fewshard.Classifier.load(path).fit("data").preprocessing
        assert preprocessing.fit == "squash"
        assert preprocessing.color_profiles is False
        assert preprocessing.intensity_range is None
