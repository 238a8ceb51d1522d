"""Loads the tar shards through webdataset, and decodes them with Pillow on background threads."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import webdataset as wds
from PIL import Image
from webdataset.tariterators import group_by_keys, tar_file_expander

from episodes.cropping.pyramid import pack_pyramid
from episodes.cropping.resize import resize_image_crops
from episodes.loaders.base import LoadJob
from episodes.loaders.tar import EncodedImages, TarLoader
from pipeline.images.codec import decode_pixels
from pipeline.images.formats import open_image
from pipeline.utils.concurrency import get_core_count, map_ahead

MAX_THREADS = 8  # each thread keeps two decoded steps in memory


class WebDatasetLoader(TarLoader):
    """Decodes and resizes on the CPU, and augments with torch on the loader's device."""

    library = "webdataset"

    def _open_files(self) -> None:
        super()._open_files()
        self._thread_count = min(get_core_count(), MAX_THREADS)
        self.description = "webdataset, decoding on the CPU"

    def _read_episode_shard(
        self, tar_path: Path, index_path: Path, episode_count: int, image_count: int
    ) -> Iterator[EncodedImages]:
        with tar_path.open("rb") as stream:  # webdataset would expand braces in a path, or run it as a `pipe:`
            for sample in group_by_keys(tar_file_expander([{"url": tar_path.name, "stream": stream}])):
                yield [np.frombuffer(data, np.uint8) for name, data in sample.items() if name.endswith(("jpg", "png"))]

    def _decode_all(self, jobs: Iterable[LoadJob], max_job_images: int, resize: bool) -> Iterator[bytes]:
        def decode_job(job: LoadJob) -> bytes:
            if resize:
                return self._fetch_job(job).tobytes()
            return b"".join(pack_pyramid(self._decode_image(encoded_image)) for encoded_image in job.encoded_images)

        return map_ahead(decode_job, jobs)

    def _fetch_job(self, job: LoadJob) -> np.ndarray:
        if job.decoded_images:
            return super()._fetch_job(job)
        if job.augmentation.source_boxes is not None:
            images = map(self._decode_image, job.encoded_images)
            return resize_image_crops(images, job.augmentation.source_boxes, self.preprocessing)
        pipeline = wds.DataPipeline(
            lambda: job.encoded_images,
            wds.map(lambda encoded_image: (decode_pixels(encoded_image.tobytes(), self.preprocessing),)),
            wds.batched(len(job.rows)),
        )
        [(pixels,)] = pipeline
        return pixels

    def _decode_image(self, encoded_image: np.ndarray) -> Image.Image:
        image = open_image(encoded_image.tobytes())
        mode = "L" if self.preprocessing.channels == 1 else "RGB"
        return image if image.mode == mode else image.convert(mode)
