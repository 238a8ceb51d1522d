"""Applies augmentation parameters to a batch on its device, without synchronising with that device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from episodes.draws import LUMA_WEIGHTS, AugmentationParameters
from pipeline.images.preprocessing import Preprocessing

CHUNK_VALUES_PER_THREAD = 2**19  # multi-pass operations process this many values at a time, to stay in the CPU cache


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. A copy to a GPU is asynchronous, and on the CPU memory is shared."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Augmenter:
    """Augments and normalises batches of images of `preprocessing` on `device`."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self._size = preprocessing.size
        self._device = device
        self.use_numba = device.type == "cpu"
        mean = torch.tensor(preprocessing.mean)
        std = torch.tensor(preprocessing.std)
        # Constants span a full row of pixels, since an innermost loop over three channels does not vectorise.
        self._scale = (1 / (255 * std)).repeat(self._size, 1).to(device)
        self._bias = (-mean / std).repeat(self._size, 1).to(device)
        self._fill_color = torch.tensor(preprocessing.fill_color, dtype=torch.uint8, device=device)
        self._fill_row = self._fill_color.float().repeat(self._size, 1)
        self._luma_weights = torch.tensor(LUMA_WEIGHTS if preprocessing.channels == 3 else [1.0], device=device)
        self._pixel_indices = torch.arange(self._size, device=device)
        y, x = torch.meshgrid(self._pixel_indices + 0.5, self._pixel_indices + 0.5, indexing="ij")
        self._pixel_centers = torch.stack([x, y, torch.ones_like(x)], dim=-1).flatten(0, 1)

    def __call__(self, pixels: Tensor, parameters: AugmentationParameters) -> Tensor:
        """Apply `parameters` to uint8 `pixels` [N, H, W, C], and return normalised float32 [N, C, H, W].

        The result is channels-last. `parameters.source_boxes` is ignored, since the decoder applies it.
        """
        images = torch.empty(pixels.shape, dtype=torch.float32, device=self._device)
        chunk_size = self._get_chunk_size(pixels, parameters)
        for start in range(0, len(pixels), chunk_size):
            chunk = slice(start, start + chunk_size)
            augmented = self._augment_images(pixels[chunk], parameters[chunk])
            output = images[chunk]
            if not (augmented.is_floating_point() and augmented.is_contiguous()):
                augmented = output.copy_(augmented)
            torch.addcmul(self._bias, augmented, self._scale, out=output)
        return images.permute(0, 3, 1, 2)

    def _get_chunk_size(self, pixels: Tensor, parameters: AugmentationParameters) -> int:
        is_multi_pass = parameters.boxes is not None or parameters.factors is not None
        if self._device.type == "cpu" and is_multi_pass:
            return max(1, CHUNK_VALUES_PER_THREAD * torch.get_num_threads() // pixels.shape[1:].numel())
        return max(1, len(pixels))

    def _augment_images(self, pixels: Tensor, parameters: AugmentationParameters) -> Tensor:
        if parameters.offsets is not None:
            pixels = self._translate_images(pixels, parameters.offsets)
        if parameters.boxes is not None:
            resize_crops = self._resize_crops_with_numba if self.use_numba else self._resize_crops_with_torch
            pixels = resize_crops(pixels, parameters.boxes, parameters.flips)
        elif parameters.flips is not None:
            # Numba is slow to import, so a flip uses it only beside the jitter, which needs it anyway.
            uses_numba = self.use_numba and parameters.factors is not None
            pixels = (self._flip_images_with_numba if uses_numba else self._flip_images)(pixels, parameters.flips)
        if parameters.matrices is not None:
            pixels = self._warp_images(pixels.float(), parameters.matrices)
        if parameters.factors is not None:
            jitter_colors = self._jitter_colors_with_numba if self.use_numba else self._jitter_colors_with_torch
            pixels = jitter_colors(pixels.float(), parameters.factors)
        return pixels

    def _translate_images(self, pixels: Tensor, offsets: np.ndarray) -> Tensor:
        image_count, size, _, channels = pixels.shape
        padding = int(np.abs(offsets).max())
        padded_size = size + 2 * padding
        padded = self._fill_color.repeat(padded_size, padded_size, 1).expand(image_count, -1, -1, -1).clone()
        padded[:, padding : padding + size, padding : padding + size] = pixels
        left, top = (offsets + padding).T
        crop_starts = (np.arange(image_count) * padded_size + top) * padded_size + left
        row_starts = copy_to_device(crop_starts, self._device)[:, None] + self._pixel_indices * padded_size
        # Each output row is contiguous in `padded`, so the crop gathers rows rather than pixels.
        sliding_rows = padded.view(-1).unfold(0, size * channels, channels)
        return sliding_rows.index_select(0, row_starts.view(-1)).view_as(pixels)

    def _flip_images(self, pixels: Tensor, flips: np.ndarray) -> Tensor:
        indices = copy_to_device(np.flatnonzero(flips), self._device)
        flipped = pixels.index_select(0, indices).permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)
        return pixels.index_copy(0, indices, flipped)

    def _flip_images_with_numba(self, pixels: Tensor, flips: np.ndarray) -> Tensor:
        from episodes.augmentation.cpu_kernels import flip_images
        from episodes.numba_runtime import launch_kernel

        output = pixels.new_empty(pixels.shape, dtype=torch.float32)
        launch_kernel(flip_images, pixels.flatten(2), flips, output.flatten(2))
        return output

    def _resize_crops_with_numba(self, pixels: Tensor, boxes: np.ndarray, flips: np.ndarray | None) -> Tensor:
        from episodes.augmentation.cpu_kernels import resize_crops
        from episodes.numba_runtime import launch_kernel

        if flips is None:
            flips = np.zeros(len(boxes), bool)
        output = pixels.new_empty(pixels.shape, dtype=torch.float32)
        launch_kernel(resize_crops, pixels.flatten(2), boxes, flips, output.flatten(2))
        return output

    def _resize_crops_with_torch(self, pixels: Tensor, boxes: np.ndarray, flips: np.ndarray | None) -> Tensor:
        starts, ends = copy_to_device(boxes, self._device).float()[..., None].chunk(2, dim=1)
        positions = starts + (self._pixel_indices + 0.5) * (ends - starts) / self._size
        positions = positions.clamp(starts + 0.5, ends - 0.5)
        x, y = (positions * (2 / self._size) - 1).unbind(1)
        if flips is not None:
            x = torch.where(copy_to_device(flips, self._device)[:, None], x.flip(1), x)
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
        return _sample_grid(pixels.float(), grid)

    def _warp_images(self, pixels: Tensor, matrices: np.ndarray) -> Tensor:
        grid_matrices = matrices * np.float32(2 / self._size) - np.array([0, 0, 1], np.float32)  # map to [-1, 1]
        grid = self._pixel_centers @ copy_to_device(grid_matrices, self._device).mT
        # grid_sample pads with zeros, so the fill colour is subtracted before it and added back after it.
        warped = _sample_grid(pixels.sub_(self._fill_row), grid.unflatten(1, (self._size, self._size)))
        return warped.add_(self._fill_row)

    def _jitter_colors_with_numba(self, pixels: Tensor, factors: np.ndarray) -> Tensor:
        from episodes.augmentation.cpu_kernels import jitter_colors
        from episodes.numba_runtime import launch_kernel

        pixels = pixels.contiguous()
        launch_kernel(jitter_colors, pixels.flatten(2), factors, self._luma_weights.repeat(self._size))
        return pixels

    def _jitter_colors_with_torch(self, pixels: Tensor, factors: np.ndarray) -> Tensor:
        brightness, contrast, saturation = copy_to_device(factors, self._device).T[..., None, None]
        planes = pixels.permute(0, 3, 1, 2).contiguous().flatten(2)
        planes.mul_(brightness).clamp_(max=255)
        mean_luma = (planes.mean(2) * self._luma_weights).sum(1)[:, None, None]
        planes.lerp_(mean_luma, 1 - contrast).clamp_(0, 255)
        if planes.shape[1] == 3:
            planes.lerp_(self._luma_weights[None] @ planes, 1 - saturation).clamp_(0, 255)
        return planes.mT.unflatten(1, (self._size, self._size))


def _sample_grid(pixels: Tensor, grid: Tensor) -> Tensor:
    """Interpolate `pixels` [N, H, W, C] bilinearly at the coordinates in `grid` [N, H, W, 2]."""
    return F.grid_sample(pixels.permute(0, 3, 1, 2), grid, align_corners=False).permute(0, 2, 3, 1)
