"""All that a resumed run needs besides the weights and the optimiser."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

# The keys of last.pt, where they differ from the attributes.
_SAVED_KEYS = {"best_metric": "best_merit", "decay_count": "plateaus", "last_decay_step": "last_cut"}
_ATTRIBUTES = {key: attribute for attribute, key in _SAVED_KEYS.items()}


@dataclass
class StageState:
    """The progress of the current stage."""

    index: int = 0
    step: int = 0
    steps: int = 0  # its full length
    best_metric: float = -math.inf
    best_step: int = 0
    decay_count: int = 0  # of a plateau schedule
    last_decay_step: int = 0


@dataclass
class TrainerState:
    """The progress of the run."""

    stage: StageState = field(default_factory=StageState)
    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    validation_seconds: float = 0.0
    best_metric: float = -math.inf
    best: dict[str, float] | None = None  # the validation that selected best.pt
    metrics_size: int = 0  # bytes of metrics.jsonl
    finished: bool = False

    def state_dict(self) -> dict[str, Any]:
        """Return the state under the keys of last.pt."""
        return asdict(self, dict_factory=lambda items: _rename_keys(dict(items), _SAVED_KEYS))

    @classmethod
    def from_state_dict(cls, saved: dict[str, Any]) -> Self:
        """Return the state that `state_dict` wrote as `saved`."""
        stage = StageState(**_rename_keys(saved["stage"], _ATTRIBUTES))
        return cls(**_rename_keys(saved | {"stage": stage}, _ATTRIBUTES))


def _rename_keys(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}
