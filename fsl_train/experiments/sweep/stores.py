"""Matches the data that a cell specifies to the closest available store."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import PositiveInt

from pipeline.locate import STORES_DIRECTORY, list_local_stores, open_full_store
from pipeline.store import Store
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError

PREPARE_OPTIONS = ("size", "resample", "fit", "crop", "class_split")


class StoreSpec(BaseConfig):
    """The `store` table of a cell: a dataset, and any options of `prepare` that it must have."""

    dataset: str
    size: PositiveInt | None = None
    resample: str | None = None
    fit: str | None = None
    crop: str | None = None
    class_split: str | None = None
    source_side: PositiveInt | None = None  # a minimum, which distinguishes full-size files from downscaled copies

    def list_differences(self, store: Store) -> list[str]:
        """Return a phrase for each difference between `store` and this specification."""
        actual = store.get_variant() | store.preprocessing.to_dict()
        expected = self.to_dict()
        differences = [
            f"{key} is {actual[key]}, not {expected[key]}"
            for key in PREPARE_OPTIONS
            if key in expected and expected[key] != actual[key]
        ]
        if actual["source_side"] < (self.source_side or 0):
            differences.append(f"its images are copies of about {actual['source_side']} px, not the full-size files")
        if actual.get("partial"):
            differences.append(f"it is partial ({actual['partial']})")
        return differences

    def format_prepare_command(self) -> str:
        """Return the shell command that creates a matching store."""
        options = {key: str(getattr(self, key)) for key in PREPARE_OPTIONS if getattr(self, key) is not None}
        name = "-".join([self.dataset, *options.values()])
        if self.source_side:
            name += "-full"
            options["source"] = "FULL_SIZE_FILES"
        arguments = ["fewshard", "prepare", self.dataset]
        for key, value in options.items():
            arguments += [f"--{key.replace('_', '-')}", value]
        return shlex.join([*arguments, "--out", str(STORES_DIRECTORY / name)])


class StoreCatalog:
    """The stores that a sweep may use: those at `paths` or, if there are none, those under stores/."""

    def __init__(self, paths: Sequence[str | Path]) -> None:
        self._open_store = cache(open_full_store)
        self._explicit_stores = [self._open_store(path) for path in paths]
        self._stores = self._explicit_stores or self._open_local_stores()
        self.prepare_commands: list[str] = []  # one for each specification that had no exact match

    def find_store(self, spec: StoreSpec | str | None) -> tuple[Store, list[str]]:
        """Return the store for `spec`, which may be a path or None for the only store, and how it differs."""
        if isinstance(spec, StoreSpec):
            return self._find_closest_store(spec)
        if spec is not None or not self._explicit_stores:
            return self._open_store(spec), []
        if len(self._explicit_stores) > 1:
            raise FewshardError("The cell names no store, and several were given. Give one, or set store in the grid.")
        return self._explicit_stores[0], []

    def _open_local_stores(self) -> list[Store]:
        stores = []
        for path in list_local_stores():
            with suppress(FewshardError):  # a corrupt store that no cell needs must not stop the sweep
                stores.append(self._open_store(path))
        return stores

    def _find_closest_store(self, spec: StoreSpec) -> tuple[Store, list[str]]:
        candidates = [store for store in self._stores if store.manifest.source.dataset == spec.dataset]
        closest = min(
            candidates,
            key=lambda store: (bool(store.manifest.source.partial), len(spec.list_differences(store))),
            default=None,
        )
        command = spec.format_prepare_command()
        if (closest is None or spec.list_differences(closest)) and command not in self.prepare_commands:
            self.prepare_commands.append(command)
        if closest is None:
            raise FewshardError(f"There is no {spec.dataset} store. Make one with: {command}")
        return closest, spec.list_differences(closest)
