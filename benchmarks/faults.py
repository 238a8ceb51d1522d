"""Kills commands, corrupts files and breaks connections at random, and counts the trials. Each of them must pass."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.tools import TAR_LOADERS, format_markdown_table
from pipeline.sources.synthetic import draw_glyphs
from tests.helpers.faults import FaultHarness


def main() -> None:
    """Run the fault harness with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cub", type=Path, help="a copy of CUB to use; by default, generated glyphs")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--corruptions", type=int, default=200)
    parser.add_argument("--server-faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.cub:
            prepare_arguments = ["cub", "--source", str(options.cub.resolve())]
        else:
            draw_glyphs(Path(directory, "glyphs"))
            prepare_arguments = ["folder", "--source", "glyphs"]
        harness = FaultHarness(Path(directory), prepare_arguments, options.seed, TAR_LOADERS)
        trial_counts = Counter(harness.run_trials(options.kills, options.corruptions, options.server_faults))
    print(format_markdown_table(["fault", "trials, all of which passed"], trial_counts.items()))


if __name__ == "__main__":
    main()
