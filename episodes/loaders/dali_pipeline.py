"""Builds the DALI graph that decodes, resizes, augments and normalises, and the named arrays that are its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from episodes.draws import LUMA_WEIGHTS, AugmentationParameters
from pipeline.images.preprocessing import Preprocessing
from pipeline.utils.concurrency import get_core_count

type Node = Any  # a DALI graph node

NEAREST_TIE_OFFSET = 1e-3  # in pixels; keeps float32 rounding from choosing between two equally near pixels
MAX_FILTER_RADIUS = 3  # Lanczos's, in output pixels
RINGING_FILTERS = ("bicubic", "lanczos")
INTERPOLATION_TYPES = {
    "nearest": types.INTERP_NN,
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
}


def create_augmentation_inputs(augmentation: AugmentationParameters, channels: int) -> dict[str, np.ndarray]:
    """Convert `augmentation`, for images of `channels` channels, to the arrays that DALI's operators take."""
    inputs = {}
    if augmentation.boxes is not None:
        inputs["box_start"] = augmentation.boxes[:, :2]
        inputs["box_end"] = augmentation.boxes[:, 2:]
    if augmentation.offsets is not None:
        inputs["offset"] = augmentation.offsets
    if augmentation.flips is not None:
        inputs["flip"] = augmentation.flips.astype(np.int32)
    if augmentation.matrices is not None:
        inputs["matrix"] = augmentation.matrices
    if augmentation.factors is not None:
        inputs["brightness"] = augmentation.factors[:, 0]
        inputs["contrast"] = augmentation.factors[:, 1]
        if channels == 3:
            # DALI's saturation operator uses another grey axis, so the blend with luma is passed as a colour matrix.
            saturation = augmentation.factors[:, 2, None, None]
            inputs["saturation"] = (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS).astype(np.float32)
    return inputs


def create_resize_inputs(
    layouts: np.ndarray, source_heights: np.ndarray, preprocessing: Preprocessing
) -> dict[str, np.ndarray]:
    """Return the arrays that resize and pad images of `source_heights` [N] as `preprocessing` specifies.

    `layouts` [N, 8] holds each image's flattened `ResizeLayout`. A ringing filter gets a horizontal pass before the
    final one, and any other filter gets only the final pass.
    """
    tie_offset = NEAREST_TIE_OFFSET if preprocessing.resample == "nearest" else 0
    left, top, right, bottom = layouts.T[:4] + tie_offset
    width, height = layouts.T[6:]
    # Each pass has the start and end of its source region and its output size, all as (y, x).
    if preprocessing.resample in RINGING_FILTERS:
        # The horizontal pass skips the rows that are outside the support of the final pass's filter.
        filter_radius = MAX_FILTER_RADIUS * np.maximum(1, (bottom - top) / height) + 1
        start_row = np.floor(top - filter_radius).clip(0)
        end_row = np.minimum(np.ceil(bottom + filter_radius), source_heights)
        coordinates = {
            "horizontal_start": (start_row, left),
            "horizontal_end": (end_row, right),
            "horizontal_size": (end_row - start_row, width),
            "final_start": (top - start_row, np.zeros(len(layouts))),
            "final_end": (bottom - start_row, width),
            "final_size": (height, width),
        }
    else:
        coordinates = {"final_start": (top, left), "final_end": (bottom, right), "final_size": (height, width)}
    inputs: dict[str, np.ndarray] = {
        name: np.stack(pair, axis=1).astype(np.float32) for name, pair in coordinates.items()
    }
    if preprocessing.fit == "pad":
        inputs["padding"] = -layouts[:, 4:6].astype(np.int32)
    return inputs


@dataclass
class LazyPipeline:
    """A pipeline for up to `max_batch_size` images of `preprocessing`, on GPU `gpu_index` or else the CPU.

    It has an operator only for the operations whose inputs are in its first run. Unless it is to `normalize`, its
    output is uint8.
    """

    preprocessing: Preprocessing
    max_batch_size: int
    gpu_index: int | None
    normalize: bool
    _pipeline: Pipeline | None = None

    def run(self, inputs: dict[str, Any]) -> Any:
        """Return the batch of HWC images for `inputs`, which include "encoded_images" or resized "pixels"."""
        self._pipeline = self._pipeline or self._build_pipeline(list(inputs))
        arrays = {name: np.ascontiguousarray(value) for name, value in inputs.items() if isinstance(value, np.ndarray)}
        return self._pipeline.run(**inputs | arrays)[0]

    def _build_pipeline(self, input_names: Sequence[str]) -> Pipeline:
        preprocessing = self.preprocessing
        is_gpu = self.gpu_index is not None
        # The loader already prefetches. The dynamic executor never reuses an output that torch still references.
        pipeline = Pipeline(
            self.max_batch_size, get_core_count(), self.gpu_index, prefetch_queue_depth=1, exec_dynamic=True
        )
        with pipeline:
            inputs = {name: fn.external_source(name=name) for name in input_names if name != "pixels"}
            if "pixels" in input_names:
                images = fn.external_source(name="pixels", device="gpu" if is_gpu else "cpu", layout="HWC")
            else:
                images = _decode_images(inputs, preprocessing, decoder_device="mixed" if is_gpu else "cpu")
            images = _augment_images(images, inputs, preprocessing)
            if self.normalize:
                mean = [255 * value for value in preprocessing.mean]
                std = [255 * value for value in preprocessing.std]
                images = _normalize_images(images, mean, std)
            pipeline.set_outputs(images)
        pipeline.build()
        return pipeline


def _decode_images(inputs: dict[str, Node], preprocessing: Preprocessing, decoder_device: str) -> Node:
    """Add the operators that decode the images and resize them."""
    decoder_options: dict[str, Any] = {
        "device": decoder_device,
        "output_type": types.GRAY if preprocessing.channels == 1 else types.RGB,
        "jpeg_fancy_upsampling": True,  # matches Pillow
    }
    resample = preprocessing.resample
    resize = partial(fn.resize, interp_type=INTERPOLATION_TYPES[resample], antialias=resample != "nearest")
    images = fn.decoders.image(inputs["encoded_images"], **decoder_options)
    # Pillow clamps to 8 bits between its two passes. In one pass, ringing at sharp edges differs by 30 levels.
    for name in ("horizontal", "final"):
        if f"{name}_size" in inputs:
            images = resize(
                images, size=inputs[f"{name}_size"], roi_start=inputs[f"{name}_start"], roi_end=inputs[f"{name}_end"]
            )
    return images


def _augment_images(images: Node, inputs: dict[str, Node], preprocessing: Preprocessing) -> Node:
    """Add the operators that pad `images` to a square and augment them."""
    output_shape = [preprocessing.size] * 2
    fill_color = [float(value) for value in preprocessing.fill_color]
    crop_with_padding = partial(
        fn.slice, shape=output_shape, axis_names="WH", out_of_bounds_policy="pad", fill_values=fill_color
    )
    if "padding" in inputs:
        images = crop_with_padding(images, start=inputs["padding"])
    if "box_start" in inputs:
        crops = fn.slice(images, start=inputs["box_start"], end=inputs["box_end"], axis_names="WH")
        images = fn.resize(crops, size=output_shape, interp_type=types.INTERP_LINEAR, antialias=False)
    if "offset" in inputs:
        images = crop_with_padding(images, start=inputs["offset"])
    if "flip" in inputs:
        images = fn.flip(images, horizontal=inputs["flip"])
    if "matrix" in inputs:
        # warp_affine fills all channels with one value, so the fill colour is subtracted before it and added back.
        warped = fn.warp_affine(_normalize_images(images, fill_color), matrix=inputs["matrix"], fill_value=0)
        images = _normalize_images(warped, [-value for value in fill_color])
    if "brightness" in inputs:
        images = _jitter_colors(images, inputs)
    return images


def _jitter_colors(images: Node, inputs: dict[str, Node]) -> Node:
    """Add brightness, contrast and saturation operators. Each rounds to 8 bits, which also clamps its output.

    DALI's color_twist is not used, since its contrast pivots on a fixed mid-grey rather than on the mean luma.
    """
    is_rgb = "saturation" in inputs
    images = fn.brightness(images, brightness=inputs["brightness"], dtype=types.UINT8)
    channel_means = fn.reductions.mean(images, axes=[0, 1]).cpu()
    if is_rgb:
        channel_means = channel_means * np.array(LUMA_WEIGHTS, np.float32)
    mean_luma = fn.reductions.sum(channel_means)
    images = fn.contrast(images, contrast=inputs["contrast"], contrast_center=mean_luma)
    if is_rgb:
        images = fn.coord_transform(images, M=inputs["saturation"], dtype=types.UINT8)
    return images


def _normalize_images(images: Node, mean: list[float], std: list[float] | float = 1.0) -> Node:
    return fn.crop_mirror_normalize(images, mean=mean, std=std, output_layout="HWC", dtype=types.FLOAT)
