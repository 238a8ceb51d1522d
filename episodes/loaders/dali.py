"""Loads the tar shards through a DALI pipeline that decodes, resizes, augments and normalises."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import nvidia.dali
import torch
from nvidia.dali import Pipeline, fn
from torch import Tensor

from episodes.augmentation.transforms import copy_to_device
from episodes.cropping.pyramid import pack_pyramid
from episodes.cropping.resize import resize_image_crops
from episodes.cuda_runtime import GPU_LOCK
from episodes.episode_shards import get_image_member_name
from episodes.loaders.base import GPU_JOB_PIXELS, FetchFunction, LoadJob
from episodes.loaders.dali_pipeline import (
    LazyPipeline,
    Node,
    create_augmentation_inputs,
    create_resize_inputs,
)
from episodes.loaders.tar import EncodedImages, TarLoader
from pipeline.images.codec import to_pil_image
from pipeline.utils.concurrency import map_ahead

CROP_CHUNK_IMAGES = 8  # one thread's task, while source crops are streamed


class DaliLoader(TarLoader):
    """Decodes, resizes and augments with DALI on the loader's device."""

    library = "dali"

    def _open_files(self) -> None:
        super()._open_files()
        self._gpu_index: int | None = None
        self.description = "dali, decoding on the CPU"
        if self.device.type == "cuda":
            self._gpu_index = torch.cuda.current_device() if self.device.index is None else self.device.index
            self.description = "dali, decoding on the GPU"
            # Images are decoded at their source size before they are resized, so large sources need smaller jobs.
            mean_source_pixels = self.store.source_sizes[self._row_mask].prod(1).mean()
            self._max_job_pixels = int(GPU_JOB_PIXELS * min(1, self.preprocessing.size**2 / mean_source_pixels))
        self._layouts = self._compute_layouts()

    def _compute_layouts(self) -> np.ndarray | None:
        """Return each row's flattened `ResizeLayout`, as [rows, 8], or None if no image needs resizing."""
        size = self.preprocessing.size
        source_sizes = self.store.source_sizes
        if self.preprocessing.resize == size and (source_sizes[self._row_mask] == size).all():
            return None
        unique_sizes, size_indices = np.unique(source_sizes, axis=0, return_inverse=True)
        layouts = [self.preprocessing.compute_layout(width, height) for width, height in unique_sizes.tolist()]
        return np.array([np.hstack(layout) for layout in layouts])[size_indices.ravel()]

    def _read_episode_shard(
        self, tar_path: Path, index_path: Path, episode_count: int, image_count: int
    ) -> Iterator[EncodedImages]:
        member_patterns = [
            f"{get_image_member_name(index, 'jpg')};{get_image_member_name(index, 'png')}"
            for index in range(image_count)
        ]
        pipeline = Pipeline(batch_size=1, num_threads=1, device_id=None)
        with pipeline:
            outputs: Node = fn.readers.webdataset(
                paths=[str(tar_path)],
                index_paths=[str(index_path)],
                ext=member_patterns,
                missing_component_behavior="error",
            )
            pipeline.set_outputs(*outputs)
        for _ in range(episode_count):
            yield [np.array(output[0]) for output in pipeline.run()]

    def _describe_decoder(self) -> str:
        return f"DALI {nvidia.dali.__version__} on {self.device.type}, {super()._describe_decoder()}"

    def _decode_all(self, jobs: Iterable[LoadJob], max_job_images: int, resize: bool) -> Iterator[bytes]:
        pipeline = LazyPipeline(self.preprocessing, max_job_images, self._gpu_index, normalize=False)

        def decode_job(job: LoadJob) -> list[np.ndarray]:
            inputs = {"encoded_images": job.encoded_images} | (self._create_resize_inputs(job) if resize else {})
            with GPU_LOCK:
                return [np.array(image) for image in pipeline.run(inputs).as_cpu()]

        def pack_images(images: list[np.ndarray]) -> bytes:
            return b"".join(image.tobytes() if resize else pack_pyramid(to_pil_image(image)) for image in images)

        return map_ahead(pack_images, map(decode_job, jobs))

    def _create_fetch_function(self, max_job_images: int) -> FetchFunction:
        pipeline = LazyPipeline(self.preprocessing, max_job_images, self._gpu_index, normalize=True)
        decoder = LazyPipeline(self.preprocessing, max_job_images, self._gpu_index, normalize=False)

        def run_on_gpu(job: LoadJob) -> Tensor:
            # The copy lets DALI's output be released here, and not on some thread during a graph's capture.
            with GPU_LOCK, torch.cuda.stream(self._stream):
                images = self._run_pipeline(pipeline, decoder, job).clone()
                self._stream.synchronize()
            return images

        def run_on_cpu(job: LoadJob) -> Callable[[], Tensor] | Tensor:
            # DALI and the crop kernel each use every core, so with nothing to decode they take turns with the step.
            run = partial(self._run_pipeline, pipeline, decoder, job)
            return run if job.decoded_images else run()

        return run_on_cpu if self._gpu_index is None else run_on_gpu

    def _finish_images(self, job: LoadJob, fetched: Any) -> Tensor:
        images = fetched() if callable(fetched) else fetched
        if images.is_cuda:
            images.record_stream(torch.cuda.current_stream(self.device))
        return images.permute(0, 3, 1, 2)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        torch.cuda.synchronize(self.device)  # the decoded images were uploaded on another stream
        return torch.cuda.Stream(self.device)

    def _run_pipeline(self, pipeline: LazyPipeline, decoder: LazyPipeline, job: LoadJob) -> Tensor:
        inputs: dict[str, Any]
        if job.decoded_images or job.augmentation.source_boxes is not None:
            pixels = self._read_pixels(decoder, job)
            if pixels.is_cuda:
                self._stream.synchronize()  # DALI reads them on a stream of its own
            inputs = {"pixels": pixels if pixels.is_cuda else pixels.numpy()}  # a CPU tensor would make DALI start CUDA
        else:
            inputs = {"encoded_images": job.encoded_images} | self._create_resize_inputs(job)
        inputs |= create_augmentation_inputs(job.augmentation, self.preprocessing.channels)
        return torch.from_dlpack(pipeline.run(inputs).as_tensor())

    def _read_pixels(self, decoder: LazyPipeline, job: LoadJob) -> Tensor:
        if job.decoded_images:
            return job.decoded_images.finish_images(self._fetch_job(job))
        # DALI's own resize would make a streamed crop differ from the same crop of the decoded images.
        boxes = job.augmentation.source_boxes
        assert boxes is not None
        images = [np.array(image) for image in decoder.run({"encoded_images": job.encoded_images}).as_cpu()]

        def resize_chunk(start: int) -> np.ndarray:
            chunk = slice(start, start + CROP_CHUNK_IMAGES)
            return resize_image_crops(map(to_pil_image, images[chunk]), boxes[chunk], self.preprocessing)

        chunks = list(map_ahead(resize_chunk, range(0, len(images), CROP_CHUNK_IMAGES)))
        return copy_to_device(np.concatenate(chunks), self.device)

    def _create_resize_inputs(self, job: LoadJob) -> dict[str, Any]:
        if self._layouts is None:
            return {}
        return create_resize_inputs(self._layouts[job.rows], self.store.source_sizes[job.rows, 1], self.preprocessing)
