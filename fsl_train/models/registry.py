"""A registry that imports its built-in entries on first use, so that a command loads only the code that it runs."""

import pkgutil
from collections.abc import Iterator, Mapping


class Registry[T](Mapping[str, T]):
    """A mapping of names to the lazily imported entries in `built_in` and the plugin entries in `added`."""

    def __init__(self, built_in: dict[str, str]) -> None:
        self.built_in = built_in  # name -> "module:attribute"
        self.added: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        return self.added[name] if name in self.added else pkgutil.resolve_name(self.built_in[name])

    def __iter__(self) -> Iterator[str]:
        return iter([*self.built_in, *self.added])

    def __len__(self) -> int:
        return len(self.built_in) + len(self.added)
