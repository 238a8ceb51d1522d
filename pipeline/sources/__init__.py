"""The registry of dataset sources. A source only lists its samples: a split, a class and an image file for each."""

from pipeline.sources.base import DatasetSource
from pipeline.sources.cub import Cub
from pipeline.sources.image_folder import ImageFolder
from pipeline.sources.miniimagenet import MiniImageNet
from pipeline.sources.omniglot import Omniglot

DATASETS: dict[str, DatasetSource] = {
    dataset.name: dataset for dataset in (Omniglot(), MiniImageNet(), Cub(), ImageFolder())
}
