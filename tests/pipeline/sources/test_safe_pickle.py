"""The restricted unpickler: what it loads, what it rejects, and its memory use."""

import io
import os
import pickle
import struct
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pipeline.sources.safe_pickle import load_restricted_pickle
from pipeline.utils.errors import FewshardError

PROTOCOLS = [2, 3, 4, 5]


def load_bytes(data):
    return load_restricted_pickle(io.BytesIO(data), "x.pkl")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    hnp.arrays(st.sampled_from(["u1", "?", "<i8", ">i2", "<f4", ">f8"]), hnp.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from(PROTOCOLS),
    st.booleans(),
)
def test_arrays_round_trip(array, protocol, is_fortran_order):
    array = array.T if is_fortran_order else array
    np.testing.assert_array_equal(load_bytes(pickle.dumps({"a": array}, protocol))["a"], array, strict=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_containers_scalars_and_byte_keys_are_converted(protocol):
    content = OrderedDict({b"class_dict": {b"n01": [0, np.int64(7)], "é猫": (1.5, None)}})
    assert load_bytes(pickle.dumps(content, protocol)) == {"class_dict": {"n01": [0, 7], "é猫": [1.5, None]}}


@pytest.mark.parametrize("repeat_count", [1, 5000])
def test_python_2_pickle_is_loaded(repeat_count):
    pixels = bytes(range(256)) * repeat_count
    length = struct.pack("<i", len(pixels))
    data = (
        b"\x80\x02}U\nimage_datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01J" + length + b"\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T" + length + pixels + b"tbs."
    )
    assert pickle.loads(data, encoding="bytes")[b"image_data"].tobytes() == pixels
    assert load_bytes(data)["image_data"].tobytes() == pixels


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_large_array_is_memory_mapped(protocol):
    array = np.random.default_rng(0).integers(0, 256, 2**24, np.uint8)
    stream = io.BytesIO(pickle.dumps([array, "after"], protocol))
    tracemalloc.start()
    loaded, trailing_text = load_restricted_pickle(stream, "x.pkl", Path())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(loaded, array)
    assert trailing_text == "after"
    assert peak_bytes < array.nbytes / 2
    assert not os.listdir()


@pytest.mark.parametrize("container_type", [list, tuple])
def test_shared_containers_are_unwrapped_once(container_type):
    nested = container_type()
    for _ in range(80):
        nested = container_type([nested, nested])
    loaded = load_bytes(pickle.dumps(nested))
    assert loaded[0] is loaded[1]


def test_shared_tuples_are_never_hashed():
    nesting_opcodes = pickle.DUP + pickle.TUPLE2
    with pytest.raises(FewshardError, match="unhashable"):
        load_bytes(b"\x80\x02})" + nesting_opcodes * 80 + b"Ns.")


class PickledCall:
    """Pickles as a call of `function` with `arguments`."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [0, *PROTOCOLS])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PickledCall(os.mkdir, "ran"), "references .*mkdir"),
        (PickledCall(exec, "open('ran', 'w')"), "references .*exec"),
        (PickledCall(np.save, "ran", 1), "references numpy.*save"),
        (np.array([{}, 1], object), "array of object"),
        (np.zeros(2, [("field", object)]), "array of"),
    ],
)
def test_load_rejects_code_and_object_arrays(content, message, protocol):
    with pytest.raises(FewshardError, match=message):
        load_bytes(pickle.dumps({"image_data": content}, protocol))
    assert not os.listdir()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_load_rejects_pickle_truncated_at_any_length(protocol):
    data = pickle.dumps({"a": np.arange(40)}, protocol)
    for length in range(len(data)):
        with pytest.raises(FewshardError, match=r"x\.pkl is not a valid pickle"):
            load_bytes(data[:length])


def test_error_identifies_html_page():
    with pytest.raises(FewshardError, match=r"HTML page.*Download it again"):
        load_restricted_pickle(io.BytesIO(b"\n<!DOCTYPE html><p>Quota exceeded"), "train.pkl")
