"""Tests of the documentation's examples and links."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import cli
import fewshard
from fsl_train.experiments.sweep.grid import read_grid
from tests.helpers.examples import write_photos
from tests.helpers.loaders import needs_dali
from tests.helpers.stores import make_store

ROOT = Path(fewshard.__file__).parent
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMAND_PATTERN = re.compile(r"^(?:fewshard|python cli\.py|torchrun .* cli\.py) (.*)", re.MULTILINE)


def read_code_blocks(page, language=None):
    """Return the fenced code blocks of `page`: those in `language`, or all of them."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [code for block_language, code in blocks if language in (None, block_language)]


def run_code_blocks(blocks):
    """Run `blocks` as one script, with shorter loops, and return its global variables."""
    namespace = {"fewshard": fewshard}
    exec("\n".join(blocks).replace("steps=1000", "steps=3"), namespace)
    return namespace


def read_anchors(path):
    """Return the anchors that GitHub generates for the headings in `path`."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def miniimagenet(tmp_path):
    return make_store(tmp_path / "stores" / "miniimagenet", {split: [20] * 5 for split in ("train", "val", "test")})


def test_documented_commands_parse():
    commands = typer.main.get_group(cli.app).commands
    lines = [line for page in PAGES for code in read_code_blocks(page) for line in COMMAND_PATTERN.findall(code)]
    assert {line.split()[0] for line in lines} >= commands.keys() - {"demo", "recipes"}
    for line in lines:
        name, *arguments = shlex.split(re.sub(r"--plugin \S+", "", line), comments=True)  # parsing would load a plugin
        commands[name].make_context(name, arguments)  # raises on an unknown option, or a missing or mistyped value


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            assert anchor in read_anchors(target)


def test_python_api_examples_run(miniimagenet):
    namespace = run_code_blocks(read_code_blocks("docs/python.md", "python")[1:])
    assert namespace["result"].episodes == 600
    assert namespace["loss"].isfinite()


def test_loader_example_runs(miniimagenet):
    namespace = run_code_blocks(read_code_blocks("docs/episodes.md", "python"))
    assert namespace["batch"].query.shape == (4, 75, 3, 24, 24)


def test_third_party_reader_examples_run(miniimagenet):
    namespace = run_code_blocks(code for code in read_code_blocks("docs/store.md", "python") if "nvidia" not in code)
    assert namespace["label"] == 0
    assert namespace["names"][0] == "train0"


@needs_dali
def test_dali_reader_example_runs(miniimagenet):
    namespace = run_code_blocks(read_code_blocks("docs/store.md", "python"))
    assert len(namespace["images"]) == 32


def test_classifier_examples_run(store):
    shutil.copy(fewshard.train(store, steps=2, quiet=True).checkpoint, "best.pt")
    write_photos("examples", {"kite": 2, "robin": 3})
    for path, name in zip(write_photos("more", {"wren": 3}), ["wren-1.jpg", "wren-2.jpg", "new.jpg"], strict=True):
        shutil.copy(path, name)
    namespace = run_code_blocks(read_code_blocks("docs/predict.md", "python"))
    assert namespace["classifier"].classes == ["kite", "robin", "wren"]
    assert namespace["scores"].shape == (1, 3)
    assert namespace["classifier"].predict(["new.jpg"]) == namespace["labels"]


def test_grid_example_expands_to_cells():
    Path("grid.toml").write_text(read_code_blocks("docs/sweeps.md", "toml")[0])
    assert len(read_grid("grid.toml").expand_cells()) == 10
