"""Decoded images that a loader reads again and again, on the host or on its device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from episodes.augmentation.transforms import copy_to_device
from episodes.cropping.pyramid import PyramidLayout
from episodes.cropping.resize import resize_on_cpu, resize_with_triton
from episodes.cuda_runtime import is_triton_available
from pipeline.images.preprocessing import Preprocessing

MAX_GPU_FRACTION = 0.25  # of free GPU memory; the rest is for the training step
UPLOAD_CHUNK_BYTES = 64 * 2**20


class DecodedImages(ABC):
    """The images at `rows`, which ascend, for batches of `preprocessing` on `device`."""

    byte_count: int

    def __init__(self, rows: np.ndarray, preprocessing: Preprocessing, device: torch.device) -> None:
        self._rows = rows
        self._preprocessing = preprocessing
        self._device = device
        self._device_pixels: Tensor | None = None

    @property
    def is_uploaded(self) -> bool:
        return self._device_pixels is not None

    def fits_on_device(self) -> bool:
        """Return whether the images can stay on the GPU beside a training step."""
        return self.byte_count <= MAX_GPU_FRACTION * torch.cuda.mem_get_info(self._device)[0]

    def upload_pixels(self) -> None:
        """Copy the images to the device once, so that each step transfers only indices."""
        self._device_pixels = torch.empty(self.byte_count, dtype=torch.uint8, device=self._device)
        offset = 0
        for chunk in self._iterate_chunks():
            self._device_pixels[offset : offset + chunk.size] = torch.from_numpy(chunk.ravel())
            offset += chunk.size

    @abstractmethod
    def prefetch_images(self, rows: np.ndarray, boxes: np.ndarray | None) -> np.ndarray:
        """Do the work on `rows` and their source `boxes` that suits a background thread."""

    @abstractmethod
    def finish_images(self, prefetched: np.ndarray) -> Tensor:
        """Turn the result of `prefetch_images`, `prefetched`, into uint8 [n, size, size, C] on the device."""

    @abstractmethod
    def _iterate_chunks(self) -> Iterable[np.ndarray]:
        """Yield all the bytes in order, as writable arrays."""


class ResizedImages(DecodedImages):
    """Images at the preprocessing's size, which `read_rows` returns as uint8 [n, size, size, C]."""

    def __init__(
        self,
        read_rows: Callable[[np.ndarray], np.ndarray],
        rows: np.ndarray,
        preprocessing: Preprocessing,
        device: torch.device,
    ) -> None:
        super().__init__(rows, preprocessing, device)
        self._read_rows = read_rows
        self._shape = (len(rows), preprocessing.size, preprocessing.size, preprocessing.channels)
        self.byte_count = math.prod(self._shape)

    def prefetch_images(self, rows: np.ndarray, boxes: np.ndarray | None) -> np.ndarray:
        return self._rows.searchsorted(rows) if self.is_uploaded else self._read_rows(rows)

    def finish_images(self, prefetched: np.ndarray) -> Tensor:
        values = copy_to_device(prefetched, self._device)
        if self._device_pixels is None:
            return values
        return self._device_pixels.view(self._shape).index_select(0, values)

    def _iterate_chunks(self) -> Iterable[np.ndarray]:
        return map(self._read_rows, np.array_split(self._rows, 1 + self.byte_count // UPLOAD_CHUNK_BYTES))


class SourceImages(DecodedImages):
    """Images at source resolution, as the pyramids that `layout` locates in the flat `pixels`."""

    def __init__(
        self,
        pixels: np.ndarray,
        layout: PyramidLayout,
        rows: np.ndarray,
        preprocessing: Preprocessing,
        device: torch.device,
    ) -> None:
        super().__init__(rows, preprocessing, device)
        self._pixels = pixels
        self._layout = layout
        self.byte_count = layout.byte_count

    def fits_on_device(self) -> bool:
        return super().fits_on_device() and is_triton_available(self._device)

    def prefetch_images(self, rows: np.ndarray, boxes: np.ndarray | None) -> np.ndarray:
        assert boxes is not None
        return self._layout.locate_crops(self._rows.searchsorted(rows), boxes, self._preprocessing)

    def finish_images(self, prefetched: np.ndarray) -> Tensor:
        if self._device_pixels is not None:
            return resize_with_triton(self._device_pixels, prefetched, self._preprocessing)
        return copy_to_device(resize_on_cpu(self._pixels, prefetched, self._preprocessing, parallel=True), self._device)

    def _iterate_chunks(self) -> Iterable[np.ndarray]:
        return map(np.copy, np.array_split(self._pixels, 1 + self.byte_count // UPLOAD_CHUNK_BYTES))
