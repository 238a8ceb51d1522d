"""The entry point of the installed command.

A user's own `cli.py`, `pipeline.py` or `episodes.py` may come first on `sys.path`. Importing this module binds those
names to the modules beside it, in this process and in the workers that it spawns.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

TOP_LEVEL_NAMES = ("cli", "episodes", "fewshard", "fsl_train", "pipeline")
INSTALL_DIRECTORY = str(Path(__file__).resolve().parent)


class _InstalledModuleFinder:
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [INSTALL_DIRECTORY]) if name in TOP_LEVEL_NAMES else None


sys.meta_path.insert(0, _InstalledModuleFinder())


def main() -> None:
    """Run the command in `sys.argv`."""
    import cli

    cli.main()
