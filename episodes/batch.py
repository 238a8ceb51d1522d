"""The tensors that a loader yields for one step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter

import torch.nn.functional as F
from torch import Tensor

from episodes.augmentation.transforms import copy_to_device
from episodes.sampler import EpisodeIndices


@dataclass(frozen=True, eq=False)
class Batch:
    """E episodes of n images, all on the loader's device: the supports class by class, then the shuffled queries.

    A whole-class batch has `way` and `shot` 0, so all its images are queries.
    """

    images: Tensor  # float32 [E, n, C, H, W], normalised, channels-last in memory
    labels: Tensor  # int64 [E, n]
    classes: Tensor  # int64 [E, way], the store's label for each of the episode's labels
    rows: Tensor  # int64 [E, n], rows of the store
    way: int
    shot: int
    features: Tensor | None = None  # [E, n, C, H, W], cached from a frozen backbone; `images` is then empty

    @classmethod
    def from_indices(cls, indices: EpisodeIndices, images: Tensor) -> Batch:
        """Return the batch of the episodes in `indices`, on the device of their `images`."""
        return cls(
            images=images,
            labels=copy_to_device(indices.labels, images.device),
            classes=copy_to_device(indices.classes, images.device),
            rows=copy_to_device(indices.rows, images.device),
            way=indices.way,
            shot=indices.shot,
        )

    @classmethod
    def from_features(cls, indices: EpisodeIndices, features: Tensor) -> Batch:
        """Return the batch of the episodes in `indices`, with their cached `features` in place of images."""
        no_images = features.new_empty(*features.shape[:2], 0, 0, 0)
        return replace(cls.from_indices(indices, no_images), features=features)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensor fields by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Return a batch with `function` applied to each tensor."""
        return replace(self, **{name: function(tensor) for name, tensor in self.tensors.items()})  # type: ignore[arg-type]

    def split(self, episode_count: int) -> list[Batch]:
        """Return consecutive batches of `episode_count` episodes, which share this batch's memory."""
        if episode_count >= len(self.labels):
            return [self]
        spans = (slice(start, start + episode_count) for start in range(0, len(self.labels), episode_count))
        return [self.map_tensors(itemgetter(span)) for span in spans]

    def halve_resolution(self) -> Batch:
        """Return the batch with images of half the size, in which each pixel is the mean of four."""
        # This equals avg_pool2d, which is three times slower on so few channels.
        halved = F.interpolate(self.images.flatten(0, 1), scale_factor=0.5, mode="bilinear")
        return replace(self, images=halved.unflatten(0, self.images.shape[:2]))

    @property
    def support(self) -> Tensor:
        """The support images, [E, way, shot, C, H, W]."""
        return self.images[:, : self.way * self.shot].unflatten(1, (self.way, self.shot))

    @property
    def support_labels(self) -> Tensor:
        """The support labels, [E, way, shot]."""
        return self.labels[:, : self.way * self.shot].unflatten(1, (self.way, self.shot))

    @property
    def query(self) -> Tensor:
        """The query images, [E, way * query, C, H, W]."""
        return self.images[:, self.way * self.shot :]

    @property
    def query_labels(self) -> Tensor:
        """The query labels, [E, way * query]."""
        return self.labels[:, self.way * self.shot :]
