"""Determines which checkpoints are seeds of one training procedure, through every `--init` ancestor."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fsl_train.checkpoint import Checkpoint, ParentCheckpoint
from fsl_train.runs import LAST_CHECKPOINT
from pipeline.utils.checksums import compute_json_digest
from pipeline.utils.errors import FewshardError


def is_finished(checkpoint: Checkpoint, path: Path | None) -> bool:
    """Return False if the run that wrote `checkpoint` to `path` is known to have stopped short of its end."""
    if checkpoint.finished is not None:
        return checkpoint.finished
    # In version 1, only last.pt records it.
    last_checkpoint = checkpoint
    if checkpoint.training is None and path and path.with_name(LAST_CHECKPOINT).is_file():
        with suppress(FewshardError):
            last_checkpoint = Checkpoint.load(path.with_name(LAST_CHECKPOINT))
    is_same_run = last_checkpoint.recipe == checkpoint.recipe and last_checkpoint.seed == checkpoint.seed
    if last_checkpoint.training is None or not is_same_run:
        return True
    return last_checkpoint.training.get("position", {}).get("finished", False)


def describe_parent(checkpoint: Checkpoint, path: Path) -> ParentCheckpoint:
    """Return what a run that starts from `checkpoint`, at `path`, records about it."""
    procedure = _compute_procedure_digest(checkpoint, path, _find_parent(checkpoint))
    return ParentCheckpoint(procedure=procedure, seed=checkpoint.seed, weights=checkpoint.compute_weights_digest())


def group_seeds(checkpoints: Sequence[Checkpoint], paths: Sequence[Path]) -> list[list[int]]:
    """Return the indices of `checkpoints`, at `paths`, grouped into finished runs that differ only in their seed."""
    parents = list(map(_find_parent, checkpoints))
    indices_by_procedure = defaultdict(list)
    for index, (checkpoint, path, parent) in enumerate(zip(checkpoints, paths, parents, strict=True)):
        indices_by_procedure[_compute_procedure_digest(checkpoint, path, parent)].append(index)
    groups: dict[tuple[str, str | int | None, int], list[int]] = defaultdict(list)
    for procedure, indices in indices_by_procedure.items():
        # Either each seed repeats the entire procedure, pretraining included, or all start from the same weights.
        repeats_parent = all(_has_parent_seed(checkpoints[index], parents[index]) for index in indices)
        occurrences: dict[tuple[str | int | None, int], int] = defaultdict(int)
        for index in indices:
            parent = parents[index]
            seed = checkpoints[index].seed
            origin: str | int | None = None if parent is None or repeats_parent else parent.weights
            if not is_finished(checkpoints[index], paths[index]):
                origin = index  # an unfinished run forms its own group
            occurrences[origin, seed] += 1  # a repeated seed is not an independent sample
            groups[procedure, origin, occurrences[origin, seed]].append(index)
    return sorted(groups.values())


def _has_parent_seed(checkpoint: Checkpoint, parent: ParentCheckpoint | None) -> bool:
    return parent is not None and parent.seed == checkpoint.seed


def _find_parent(checkpoint: Checkpoint) -> ParentCheckpoint | None:
    if checkpoint.parent or checkpoint.init is None:
        return checkpoint.parent
    # Version 1 recorded only a path, whose file may be deleted, or replaced by a descendant.
    path = Path(checkpoint.init)
    with suppress(FewshardError, OSError):
        ancestor = Checkpoint.load(path)
        grandparent = ancestor.parent or _create_placeholder_parent(ancestor.init)
        return describe_parent(ancestor.model_copy(update={"parent": grandparent}), path)
    return _create_placeholder_parent(checkpoint.init)


def _create_placeholder_parent(path: str | None) -> ParentCheckpoint | None:
    return None if path is None else ParentCheckpoint(procedure=path, seed=0, weights=path)


def _compute_procedure_digest(checkpoint: Checkpoint, path: Path, parent: ParentCheckpoint | None) -> str:
    return compute_json_digest(
        {
            "recipe": checkpoint.recipe.model_dump(mode="json", exclude={"description"}, exclude_defaults=True),
            "store": checkpoint.store.fingerprint,
            "frozen": checkpoint.frozen,
            "parent": parent and parent.procedure,
            "is_last": checkpoint.training is not None,
            "stopped_at": None if is_finished(checkpoint, path) else checkpoint.step,
        }
    )
