"""Runs easyfsl's ProtoNet as its notebooks do, and prints the measurement as JSON."""

import argparse
import copy
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from easyfsl.datasets import EasySet, FeaturesDataset, FewShotDataset
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate, predict_embeddings
from torch import nn
from torch.utils.data import DataLoader, Sampler
from torchvision import transforms

from fsl_train.models.backbones import BACKBONES
from fsl_train.models.backbones.base import Variant
from fsl_train.runtime.allocator import HeapTrimmer, configure_allocator
from fsl_train.runtime.device import has_native_bf16
from tests.references.backbones import build_reference_backbone

WARMUP_EPISODES = 2
PREFETCHED_EPISODES_PER_WORKER = 2
TEST_EPISODES = 600
CURVE_POINT_COUNT = 5

# easyfsl 1.5.0 passes an argument that torch's Sampler no longer takes.
Sampler.__init__ = lambda self, data_source=None: None


class PeerBenchmark:
    """easyfsl's model and loops, configured by the command-line `options`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device = torch.device(options.device)
        self.memory_format = torch.channels_last if options.tuned else torch.preserve_format
        if options.tuned:
            configure_allocator(keep_freed_memory=True)
        backbone = build_reference_backbone(BACKBONES[options.backbone](options.channels, Variant()))
        self.model = PrototypicalNetworks(nn.Sequential(backbone, nn.Flatten()))
        self.model.to(self.device, memory_format=self.memory_format)
        self.model.train(options.workload in ("train", "curve"))

    def measure_episode_rate(self) -> float:
        """Return the episodes a second of the workload, after warm-up."""
        steps = self._run_episodes()
        warmup_count = WARMUP_EPISODES
        if self.options.workload == "load":
            warmup_count += PREFETCHED_EPISODES_PER_WORKER * self.options.workers
        for _ in range(warmup_count):
            next(steps)
        start_time = time.perf_counter()
        for episode_count, _ in enumerate(steps, 1):
            seconds = time.perf_counter() - start_time
            if seconds > self.options.seconds:
                return episode_count / seconds
        raise AssertionError("The sampler is exhausted.")

    def measure_accuracy(self, backbone: nn.Module, specification_path: Path, shape: list[int]) -> float:
        """Return the accuracy of `backbone` on episodes of `shape` from the EasySet at `specification_path`.

        Every image is embedded once, as in easyfsl's notebook on inference.
        """
        dataset = self._open_dataset(specification_path, training=False)
        batches = DataLoader(dataset, 32, num_workers=self.options.workers)
        trim_heap = HeapTrimmer()

        def embed_batch(batch: torch.Tensor) -> torch.Tensor:
            trim_heap()  # or the kept embeddings would pin gigabytes of freed heap
            return backbone.eval()(batch.to(memory_format=self.memory_format)).float()

        with self._use_autocast():
            embeddings = predict_embeddings(batches, embed_batch, self.options.device)
        episodes = self._build_episode_loader(FeaturesDataset.from_dataframe(embeddings), shape, TEST_EPISODES, 0)
        return 100 * evaluate(PrototypicalNetworks(), episodes, self.options.device, use_tqdm=False)

    def measure_learning_curve(self) -> list[tuple[float, float]]:
        """Return pairs of training seconds and validation accuracy. The seconds exclude validation."""
        interval_seconds = self.options.seconds / CURVE_POINT_COUNT
        snapshots: list[tuple[float, nn.Module]] = []
        start_time = time.perf_counter()
        for _ in self._run_episodes():
            seconds = time.perf_counter() - start_time
            if seconds > (len(snapshots) + 1) * interval_seconds:
                snapshots.append((seconds, copy.deepcopy(self.model.backbone)))
                if len(snapshots) == CURVE_POINT_COUNT:
                    break
        return [
            (seconds, self.measure_accuracy(backbone, self.options.val, self.options.val_shape))
            for seconds, backbone in snapshots
        ]

    def _run_episodes(self) -> Iterator[None]:
        """Run the workload, and yield after each episode."""
        options = self.options
        optimizer = torch.optim.Adam(self.model.parameters())
        dataset = self._open_dataset(options.specification, training=options.workload != "test")
        episodes = self._build_episode_loader(dataset, options.shape, 10**9, options.workers)
        for support, support_labels, query, query_labels, _ in episodes:
            if options.workload != "load":
                with torch.set_grad_enabled(self.model.training), self._use_autocast():
                    self.model.process_support_set(self._move_images(support), support_labels.to(self.device))
                    scores = self.model(self._move_images(query))
                    loss = nn.functional.cross_entropy(scores, query_labels.to(self.device))
                if self.model.training:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                loss.item()
            yield

    def _open_dataset(self, specification_path: Path, training: bool) -> EasySet:
        size = self.options.size
        transform = None
        if self.options.channels == 1:
            transform = transforms.Compose([transforms.Grayscale(), transforms.Resize(size), transforms.ToTensor()])
        return EasySet(specification_path, size, transform, training=training)

    def _build_episode_loader(
        self, dataset: FewShotDataset, shape: list[int], episode_count: int, worker_count: int
    ) -> DataLoader:
        sampler = TaskSampler(dataset, *shape, n_tasks=episode_count)
        return DataLoader(
            dataset,
            batch_sampler=sampler,
            num_workers=worker_count,
            pin_memory=self.device.type != "cpu",
            collate_fn=sampler.episodic_collate_fn,
        )

    def _move_images(self, images: torch.Tensor) -> torch.Tensor:
        return images.to(self.device, memory_format=self.memory_format)

    def _use_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.options.tuned and has_native_bf16(self.device))


def main() -> None:
    """Run the workload in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["train", "test", "load", "test-once", "curve"])
    parser.add_argument("specification", type=Path, help="an EasySet specification")
    parser.add_argument("--shape", type=int, nargs=3, required=True)
    for name in ("size", "channels", "workers", "seconds"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--val", type=Path, help="for curve: the specification of the validation classes")
    parser.add_argument("--val-shape", type=int, nargs=3)
    parser.add_argument("--backbone", default="conv4")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tuned", action="store_true", help="fewshard's allocator setting, channels-last, native bf16")
    options = parser.parse_args()
    benchmark = PeerBenchmark(options)
    result: object
    match options.workload:
        case "curve":
            result = benchmark.measure_learning_curve()
        case "test-once":
            result = benchmark.measure_accuracy(benchmark.model.backbone, options.specification, options.shape)
        case _:
            result = benchmark.measure_episode_rate()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
