"""The training loop."""

import copy
import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from episodes.batch import Batch
from episodes.draws import Augment
from episodes.loaders.base import Loader
from fsl_train.checkpoint import Checkpoint, get_split_identifiers
from fsl_train.evaluation.embeddings import load_cached_features, should_cache_features
from fsl_train.evaluation.leakage import get_trained_images
from fsl_train.recipes.schema import Stage
from fsl_train.runs import BEST_CHECKPOINT, LAST_CHECKPOINT, METRICS_FILE
from fsl_train.runtime.allocator import HeapTrimmer
from fsl_train.runtime.determinism import seed_torch
from fsl_train.runtime.distributed import RankLostError
from fsl_train.runtime.signals import defer_signals
from fsl_train.training.collapse import MAX_COLLAPSED_STEPS
from fsl_train.training.loggers import JsonlLogger, MetricLogger
from fsl_train.training.optimizers import compute_learning_rate
from fsl_train.training.plan import TrainingPlan
from fsl_train.training.state import StageState, TrainerState
from fsl_train.training.step import TrainStep
from pipeline.store.readers import read_image_digests
from pipeline.utils.console import logger, show_progress
from pipeline.utils.errors import FewshardError

LOG_INTERVAL = 10  # steps. The loop waits for the device only then.
SAVE_SECONDS = 20  # between saves of last.pt; a model whose save takes over a second waits that many times longer


class Trainer:
    """Continues the run in `run_directory` from `checkpoint`, its last.pt. A new run's is at step 0."""

    def __init__(
        self, plan: TrainingPlan, run_directory: Path, checkpoint: Checkpoint, loggers: Sequence[MetricLogger] = ()
    ) -> None:
        assert checkpoint.training is not None
        saved = checkpoint.training
        self.plan = plan
        self.run_directory = run_directory
        self.checkpoint = checkpoint
        self.recipe = checkpoint.recipe
        self.device = plan.device_config.device
        self.model = checkpoint.build_model().to(self.device)
        self.state = TrainerState.from_state_dict(saved["position"]) if "position" in saved else TrainerState()
        self._is_main_process = plan.distributed.is_main_process
        self._stage_best_weights: dict[str, Tensor] | None = saved.get("stage_best")
        self._saved_step_state: dict[str, Any] | None = saved.get("stepper")
        self._pending_metrics: list[Tensor] = [values.to(self.device) for values in saved.get("unlogged", [])]
        self._trained_classes = set(checkpoint.trained_on)
        self._trained_images = get_trained_images(checkpoint)
        self._loggers: list[MetricLogger] = []
        if self._is_main_process:
            self._jsonl_logger = JsonlLogger(run_directory / METRICS_FILE, self.state.metrics_size)
            self._loggers = [self._jsonl_logger, *loggers]
        self._start_time = time.perf_counter() - self.state.seconds
        self._next_save_time = time.perf_counter() + SAVE_SECONDS

    def train(self) -> TrainerState:
        """Run the remaining stages, and return the final state."""
        with ExitStack() as stack:
            for metric_logger in self._loggers:
                stack.callback(metric_logger.close)
            self._stop_request = stack.enter_context(defer_signals())
            step_count = sum(self.recipe.get_max_steps())
            advance = stack.enter_context(show_progress("train", step_count, "steps", self.state.step))
            try:
                while not self.state.finished:
                    stage = self.recipe.stages[self.state.stage.index]
                    self._train_stage(stage, advance)
                    self._finish_stage(stage)
            except RankLostError:
                self._stop_request.raise_if_set()  # rank 0 has saved the run and exited
                raise
        return self.state

    def _train_stage(self, stage: Stage, advance: Callable[[float], None]) -> None:
        state = self.state
        stage_state = state.stage
        validator = self.plan.validator
        train_step = self._start_stage(stage)
        trim_heap = HeapTrimmer()
        end_step = stage_state.steps
        if self.recipe.stop_at:
            end_step = min(end_step, stage_state.step + self.recipe.stop_at - state.step)
        with closing(self._iterate_batches(stage, end_step, train_step.rank_slice)) as batches:
            while stage_state.step < end_step:
                request_time = time.perf_counter()
                batch = next(batches)
                state.data_seconds += time.perf_counter() - request_time
                if batch and stage_state.step < stage.half_size * stage_state.steps:
                    batch = batch.halve_resolution()

                seed_torch(self.checkpoint.seed, "step", state.step)  # for random layers, such as dropout
                lr = compute_learning_rate(stage, stage_state.step, stage_state.steps, stage_state.decay_count)
                metrics = train_step(batch, lr)
                self._pending_metrics.append(torch.stack(list(metrics.values())))
                stage_state.step += 1
                state.step += 1
                state.episodes += stage.episodes
                advance(1)
                if self.device.type == "cpu":
                    trim_heap()

                should_validate = validator is not None and validator.is_due(stage, stage_state.step, end_step)
                if should_validate or stage_state.step % LOG_INTERVAL == 0 or stage_state.step == end_step:
                    self._log_training(stage, train_step, list(metrics), lr)
                if should_validate:
                    self._validate_model(stage)
                    train_step.enter_training_mode()
                    if stage.patience and stage_state.step - stage_state.best_step >= stage.patience:
                        logger.info(f"Stage {stage.name} stops early: no improvement in {stage.patience:,} steps.")
                        return
                if stage_state.step < end_step and self._is_main_process:
                    self._save_if_due(train_step)

    def _start_stage(self, stage: Stage) -> TrainStep:
        if stage.steps != "best":
            self.state.stage.steps = stage.steps
        self._trained_classes |= get_split_identifiers(self.plan.store, stage.splits)
        if self._is_main_process:
            for split in stage.splits:
                self._trained_images = np.union1d(self._trained_images, read_image_digests(self.plan.store, split))
        seed_torch(self.checkpoint.seed, "stage", self.state.stage.index)
        train_step = self.plan.build_step(self.model, self.state.stage.index)
        if self.model.gradient_checkpointing:
            logger.info("Recomputing activations, to fit in memory.")
        if self._saved_step_state:
            train_step.load_state_dict(self._saved_step_state)
            self._saved_step_state = None
        return train_step

    def _iterate_batches(self, stage: Stage, end_step: int, rank_slice: slice) -> Generator[Batch | None]:
        steps = range(self.state.stage.step, end_step)
        if rank_slice.start == rank_slice.stop:
            return (None for _ in steps)
        sampler = self.plan.samplers[self.state.stage.index]
        loader = self.plan.open_loader(self.state.stage.index)
        world_size = self.plan.distributed.world_size
        if stage.episodes < world_size:
            logger.info(f"Only {stage.episodes} of the {world_size} ranks have work here: each takes whole episodes.")
        is_unaugmented = stage.augment == Augment() and not stage.half_size
        if is_unaugmented and should_cache_features(self.model, loader, end_step * stage.images_per_step):
            batches = self._iterate_feature_batches(stage, steps, rank_slice, loader)
        else:
            batches = loader.batches(sampler, steps.start * stage.episodes, len(steps), stage.episodes, rank_slice)
        logger.info(f"Stage {stage.name}: {end_step:,} steps of {stage.describe()}. Loader: {loader.description}.")
        return batches

    def _iterate_feature_batches(
        self, stage: Stage, steps: range, rank_slice: slice, loader: Loader
    ) -> Generator[Batch]:
        sampler = self.plan.samplers[self.state.stage.index]
        with show_progress("features", len(loader.rows), "images") as advance:
            get_features = load_cached_features(self.model, loader, self.plan.device_config, advance)
        step_indices = (sampler.sample_episodes(step * stage.episodes, stage.episodes)[rank_slice] for step in steps)
        return (Batch.from_features(indices, get_features(indices.rows)) for indices in step_indices)

    def _finish_stage(self, stage: Stage) -> None:
        state = self.state
        if not (self.plan.validator and stage.validates):
            state.best = None
            state.best_metric = -math.inf
            self._save_checkpoint(BEST_CHECKPOINT)
        next_index = state.stage.index + 1
        state.finished = next_index == len(self.recipe.stages) or state.step == self.recipe.stop_at
        best_path = self.run_directory / BEST_CHECKPOINT
        if not state.finished:
            next_stage = self.recipe.stages[next_index]
            if next_stage.start == "best" and self._stage_best_weights:
                self.model.load_state_dict(self._stage_best_weights)
            elif next_stage.start == "scratch":
                self.model.load_state_dict(self.plan.create_model().state_dict())
            if next_stage.fresh_best or self._uses_prototype_head(stage):
                state.best_metric = -math.inf
            state.stage = StageState(next_index, steps=state.stage.best_step)
        elif self._is_main_process and best_path.exists():
            Checkpoint.load(best_path).model_copy(update={"finished": True}).save(best_path)
        self._stage_best_weights = None
        state.seconds = self._get_elapsed_seconds()  # every rank returns it, though only rank 0 saves
        if self._is_main_process:
            self._save_last_checkpoint(None)

    def _log_training(self, stage: Stage, train_step: TrainStep, metric_names: list[str], lr: float) -> None:
        step_count = len(self._pending_metrics)
        means = dict(zip(metric_names, torch.stack(self._pending_metrics).cpu().mean(0).tolist(), strict=True))
        self._pending_metrics = []
        self._require_finite_loss(math.isfinite(means["loss"]))
        self._log_metrics(stage, "train", means | {"accuracy": 100 * means["accuracy"], "lr": lr})
        detector = train_step.collapse_detector
        if self.plan.distributed.run_and_broadcast(lambda: detector.has_collapsed(step_count, means["accuracy"])):
            raise FewshardError(
                f"Training has collapsed, and stopped at step {self.state.step:,}: for {MAX_COLLAPSED_STEPS} steps, "
                f"{self.recipe.method} gave every class nearly the same logit, and stayed at chance. A gate "
                f"has saturated or its units are dead. Lower the learning rate from {stage.lr:g} with --set lr=..., "
                "or use the method's own recipe."
            )

    def _validate_model(self, stage: Stage) -> None:
        start_time = time.perf_counter()
        state = self.state
        stage_state = state.stage
        validator = self.plan.validator
        assert validator is not None
        scores = self.plan.distributed.run_and_broadcast(
            lambda: validator(self.model, self._uses_prototype_head(stage))
        )
        self._require_finite_loss(math.isfinite(scores.loss))
        result = {"loss": scores.loss, "accuracy": scores.accuracy, "ci95": scores.ci95}
        self._log_metrics(stage, "val", result)

        metric = validator.get_selection_metric(scores)
        stalled_steps = stage_state.step - max(stage_state.best_step, stage_state.last_decay_step)
        if metric > stage_state.best_metric:
            stage_state.best_metric = metric
            stage_state.best_step = stage_state.step
            self._stage_best_weights = self._copy_weights()
        elif stage.schedule == "plateau" and stalled_steps > stage.period:
            stage_state.decay_count += 1
            stage_state.last_decay_step = stage_state.step
        is_best = metric > state.best_metric
        if is_best:
            state.best_metric = metric
            state.best = {"step": state.step, **result}
            self._save_checkpoint(BEST_CHECKPOINT)
        state.validation_seconds += time.perf_counter() - start_time
        logger.info(
            f"step {state.step:,}, {self._get_elapsed_seconds():,.0f} s: validation {scores.accuracy:.2f}% "
            f"± {scores.ci95:.2f}, loss {scores.loss:.3f}{' (best)' if is_best else ''}"
        )

    def _uses_prototype_head(self, stage: Stage) -> bool:
        return self.model.head.needs_episodes and not stage.is_episodic

    def _log_metrics(self, stage: Stage, split: str, metrics: dict[str, float]) -> None:
        seconds = round(self._get_elapsed_seconds(), 3)
        for metric_logger in self._loggers:
            metric_logger.log(
                {"stage": stage.name, "episodes": self.state.episodes, "seconds": seconds, "split": split, **metrics},
                self.state.step,
            )

    def _save_if_due(self, train_step: TrainStep) -> None:
        if self._stop_request or time.perf_counter() > self._next_save_time:
            self._save_last_checkpoint(train_step)
            if self._stop_request:
                command = f"fewshard train --resume --out {self.run_directory}"
                logger.info(f"Stopped at step {self.state.step:,}. Continue with: {command}")
                self._stop_request.raise_if_set()

    def _save_last_checkpoint(self, train_step: TrainStep | None) -> None:
        self.state.seconds = self._get_elapsed_seconds()
        self.state.metrics_size = self._jsonl_logger.size
        training = {
            **self.plan.get_run_options(),
            "position": self.state.state_dict(),
            "stepper": train_step.state_dict() if train_step else None,
            "stage_best": self._stage_best_weights,
            "unlogged": self._pending_metrics,
        }
        self._save_checkpoint(LAST_CHECKPOINT, training)
        save_seconds = self._get_elapsed_seconds() - self.state.seconds
        self._next_save_time = time.perf_counter() + SAVE_SECONDS * max(1, save_seconds)

    def _save_checkpoint(self, file_name: str, training: dict[str, Any] | None = None) -> None:
        if not self._is_main_process:
            return
        weights = self._copy_weights()
        tensors = [*weights.values(), *self._pending_metrics, self._probe_backbone()]
        self._require_finite_loss(all(tensor.isfinite().all() for tensor in tensors))
        changes = {
            "weights": weights,
            "step": self.state.step,
            "trained_on": sorted(self._trained_classes),
            "trained_images": torch.from_numpy(self._trained_images),
            "finished": self.state.finished,
            "training": training,
        }
        self.checkpoint = self.checkpoint.model_copy(update=changes)
        self.checkpoint.save(self.run_directory / file_name)

    @torch.no_grad()
    def _probe_backbone(self) -> Tensor:
        """Return a value that overflows if the weights are finite, but so large that the next loss will not be."""
        images = self.recipe.images
        blank = torch.ones(1, images.channels, images.size, images.size, device=self.device)
        return copy.deepcopy(self.model.backbone).eval()(blank).square().sum()

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}

    def _require_finite_loss(self, is_finite: bool) -> None:
        if not is_finite:
            raise FewshardError(
                f"The loss is no longer finite at step {self.state.step:,}, so training has stopped. The checkpoints "
                f"in {self.run_directory} are from before that. Try a lower learning rate, with --set lr=..."
            )

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time
