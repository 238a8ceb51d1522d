"""The parameters that convert an image to a network's input: its geometry, channels and normalisation."""

from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from pipeline.utils.config import BaseConfig

Resample = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Box = tuple[float, float, float, float]  # left, top, right, bottom

DECODING_KEYS = {"intensity_range", "color_profiles"}  # they affect only the conversion of a file to a shard sample
FIT_DESCRIPTIONS = {"squash": "squashed", "crop": "shorter side resized", "pad": "padded to a square"}


class ResizeLayout(NamedTuple):
    """The visible region of a source image, and its position and size in the network's square input."""

    source_box: Box
    left: int
    top: int
    width: int
    height: int


class Preprocessing(BaseConfig):
    """The conversion of an image to a network's input."""

    size: int = Field(ge=1, le=1024)
    resize: int = Field(ge=1, le=2048)  # the size before the centre crop to `size`
    fit: Literal["squash", "crop", "pad"] = "squash"  # resize both sides, the shorter one, or the longer one
    resample: Resample = "lanczos"
    channels: Literal[1, 3]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    intensity_range: tuple[float, float] | None = None  # the values that map to 0 and 255, in an image of over 8 bits
    color_profiles: bool | None = None  # convert an embedded profile's colours to sRGB

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) cannot be below size ({self.size})")
        if not len(self.mean) == len(self.std) == self.channels or not all(self.std):
            raise ValueError(f"mean and std need {self.channels} values each, and no std may be 0")
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise ValueError(f"intensity_range {self.intensity_range} must be strictly increasing")
        return self

    @property
    def row_bytes(self) -> int:
        """The size of one resized uint8 image, which is one row of a store's pixel array."""
        return self.size**2 * self.channels

    @property
    def fill_color(self) -> tuple[int, ...]:
        """The 8-bit colour nearest the mean. It fills padding, and what a crop or a warp samples outside the image."""
        return tuple(min(max(round(255 * mean), 0), 255) for mean in self.mean)

    def has_same_pixels(self, other: Preprocessing) -> bool:
        """Return whether `other` resizes every shard sample to the same uint8 pixels."""
        ignored_keys = {"mean", "std", *DECODING_KEYS}
        has_same_padding = self.fit != "pad" or self.fill_color == other.fill_color
        return has_same_padding and self.model_dump(exclude=ignored_keys) == other.model_dump(exclude=ignored_keys)

    def compute_layout(self, width: int, height: int) -> ResizeLayout:
        """Return the layout of a `width` x `height` image after the resize and the centre crop."""
        left, right, output_left, output_width = self._compute_axis_layout(width, height)
        top, bottom, output_top, output_height = self._compute_axis_layout(height, width)
        return ResizeLayout((left, top, right, bottom), output_left, output_top, output_width, output_height)

    def _compute_axis_layout(self, length: int, other_length: int) -> tuple[float, float, int, int]:
        """Return the start and end in the source, and the offset and length in the output, of an axis of `length`."""
        resized_length = self.resize
        if self.fit == "crop":
            resized_length = self.resize * length // min(length, other_length)
        elif self.fit == "pad":
            resized_length = max(1, round(self.resize * length / max(length, other_length)))
        output_length = min(resized_length, self.size)
        crop_start = round((resized_length - output_length) / 2)
        source_start = crop_start * length / resized_length
        source_end = (crop_start + output_length) * length / resized_length
        return source_start, source_end, (self.size - output_length) // 2, output_length

    def describe(self) -> str:
        """Return a one-line summary, such as "84 px RGB (squashed, lanczos)"."""
        details = FIT_DESCRIPTIONS[self.fit]
        if self.resize != self.size:
            details += f" to {self.resize}, centre crop"
        details += f", {self.resample}"
        if self.intensity_range:
            low, high = self.intensity_range
            details += f", intensities {low:g} to {high:g}"
        color_mode = "grey" if self.channels == 1 else "RGB"
        return f"{self.size} px {color_mode} ({details})"
