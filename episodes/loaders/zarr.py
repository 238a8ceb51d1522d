"""Loads a store's resized pixels: from GPU memory if they fit in it, and otherwise memory-mapped."""

from episodes.loaders.base import Loader
from episodes.loaders.decoded import ResizedImages
from pipeline.store.readers import PixelReader


class ZarrLoader(Loader):
    """Reads the pixel array without decoding, and augments with torch on the loader's device."""

    def _open_files(self) -> None:
        reader = PixelReader(self.store, self.splits)
        images = ResizedImages(reader.read, self.rows, self.preprocessing, self.device)
        self.description = f"zarr, {self._use_decoded_images(images, 'memory-mapped')}"
