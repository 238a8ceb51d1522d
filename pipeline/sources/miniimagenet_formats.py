"""Reads miniImageNet's multi-image files: two families of pickles, and Hugging Face's parquet files."""

import io
import json
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.sources.archives import SourceFile, Spool
from pipeline.sources.safe_pickle import load_restricted_pickle
from pipeline.utils.errors import FewshardError

WNID_PATTERN = re.compile(r"n\d{8}")  # a WordNet id, which names an ImageNet class
PARQUET_BATCH_ROWS = 64


def extract_pickle_images(file: SourceFile, spool: Spool, wnids: Sequence[str]) -> Iterator[tuple[str, SourceFile]]:
    """Copy the images of `file` to `spool`, and yield each with its class, which must be in `wnids`.

    `file` is a cache pickle (Ren et al.) or a category-split pickle (Gidaris and Komodakis).
    """
    with file.open() as stream:
        content = load_restricted_pickle(stream, file.path, Path(spool.path).parent)
    try:
        for wnid, index, image in _iterate_pickle_images(content, wnids, file.size):
            yield wnid, spool.add_file(f"{file.path}/{wnid}/{index:04d}", io.BytesIO(_encode_ppm(image)))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise FewshardError(f"{file.path} is not a miniImageNet cache or category-split pickle ({error!r}).") from None


def _iterate_pickle_images(
    content: dict[str, Any], wnids: Sequence[str], file_size: int
) -> Iterator[tuple[str, int, np.ndarray]]:
    """Validate each image in `content`, and yield its class, its index in that class and its pixels."""
    images = content["image_data" if "image_data" in content else "data"]
    total_values = 0
    max_value = 0
    for wnid, rows in _group_rows_by_class(content).items():
        if wnid not in wnids:
            raise ValueError(f"{wnid!r} is not one of its classes")
        for index, row in enumerate(rows):
            image = images[operator.index(row)]
            _, _, channels = image.shape
            max_value = max(max_value, image.max())
            if channels != 3 or not 0 <= image.min() <= max_value <= 255:
                raise ValueError("its images are not RGB with values from 0 to 255")
            total_values += image.size
            if total_values > file_size:
                raise ValueError("it lists more images than it contains")
            yield wnid, index, image
    if max_value <= 1:
        raise ValueError("its values do not range from 0 to 255")


def _group_rows_by_class(content: dict[str, Any]) -> dict[str, list[int]]:
    if "class_dict" in content:
        return content["class_dict"]
    class_names = content.get("label2catname") or {label: name for name, label in content["catname2label"].items()}
    rows_by_class = defaultdict(list)
    for row, label in enumerate(content["labels"]):
        rows_by_class[class_names[operator.index(label)]].append(row)
    return rows_by_class


def _encode_ppm(image: np.ndarray) -> bytes:
    height, width, _ = image.shape
    return f"P6 {width} {height} 255\n".encode() + image.astype(np.uint8).tobytes()


def extract_parquet_images(file: SourceFile, spool: Spool, wnids: Sequence[str]) -> Iterator[tuple[str, SourceFile]]:
    """Copy the images of `file` to `spool`, and yield each with its class, which must be in `wnids`.

    A row's label indexes the class names in the file's schema or, if it has none, `wnids`.
    """
    try:
        import pyarrow.parquet
    except ImportError:
        raise FewshardError(f"Reading {file.path} needs pyarrow: pip install pyarrow.") from None
    try:
        with file.open() as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            class_names = _read_class_names(table.schema_arrow.metadata or {}, wnids)
            batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=["image", "label"], use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for index, row in enumerate(rows):
                wnid = class_names[row["label"]]
                name = (row["image"].get("path") or "").rpartition("/")[2]
                wnid_prefix = WNID_PATTERN.match(name)
                if wnid not in wnids or (wnid_prefix and wnid_prefix[0] != wnid):
                    raise ValueError(f"row {index}, {name!r}, is labelled {wnid!r}")
                if not wnid_prefix:
                    name = f"{file.name}-{index:08d}"
                yield wnid, spool.add_file(f"{file.path}/{name}", io.BytesIO(row["image"]["bytes"]))
    except (pyarrow.ArrowException, KeyError, TypeError, ValueError, AttributeError) as error:
        raise FewshardError(
            f"{file.path} is not a valid parquet file of miniImageNet's images and labels ({error!r}). "
            "Download it again."
        ) from None


def _read_class_names(schema_metadata: dict[bytes, bytes], default_names: Sequence[str]) -> dict[int, str]:
    """Return the class names by label. In a list, a negative label would be a valid index."""
    dataset_info = json.loads(schema_metadata.get(b"huggingface", "{}")).get("info", {})
    label_feature = dataset_info.get("features", {}).get("label", {})
    return dict(enumerate(label_feature.get("names", default_names)))
