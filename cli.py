"""The command line: parse, call one function, print. Heavy imports happen inside the commands."""

import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fewshard
from pipeline.utils.errors import get_error_message
from pipeline.utils.text import escape_controls

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
StorePath = Annotated[str | None, Argument(help="A path or URL. Default: the only store under stores/.")]
StoreOption = Annotated[str | None, Option(help="A path or URL. Default: the only store under stores/.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Shot = Annotated[int | None, Option(help="Support images a class.")]
Query = Annotated[int | None, Option(help="Query images a class.")]
Way = Annotated[int | None, Option(help="Classes an episode. The shape defaults to the checkpoint's.")]
CheckpointStore = Annotated[str | None, Option(help="A path or URL. Default: the checkpoint's.")]
Split = Annotated[str | None, Option(help="test, which is the default, val or train.")]
Episodes = Annotated[int | None, Option(help="How many episodes.")]
EpisodeSeed = Annotated[int | None, Option(help="Selects the episodes. Default: 0.")]
Frozen = Annotated[str | None, Option(help="Use the episodes that `freeze` wrote to this path or URL.")]
CheckpointOption = Annotated[
    str | None, Option("--ckpt", help="A file, a run, or a bare name such as best.pt in the newest run.")
]
PretrainedBackbone = Annotated[str | None, Option(metavar="timm/NAME", help="A pretrained model, in place of --ckpt.")]
Unknown = Annotated[
    float | None, Option(metavar="RATE", help='Answer "none of these", wrongly for this fraction of known images.')
]
SharedNames = Annotated[
    bool, Option("--allow-shared-names", help="Accept classes that share only a name with training classes.")
]
KeepDuplicates = Annotated[bool, Option("--keep-duplicates", help="Count near-copies as distinct examples.")]
LabelsFrom = Annotated[
    str | None, Option(metavar="FILE,...", help="Take labels and splits only from these files, or from: directories.")
]
Columns = Annotated[str | None, Option(metavar="PATH,LABEL", help="For a table: its headings; a third names splits.")]
ClassSplit = Annotated[str | None, Option(help="pool or separate: whether one name in two splits is one class.")]
SkipUnlabelled = Annotated[bool, Option("--skip-unlabelled", help="Continue without images that are in no class.")]
SUPPORT_HELP = "Your examples: one directory a class, or a file of labels."
LOADER_HELP = "auto, zarr, webdataset or dali."
UTF8_BOM = "\ufeff"  # Excel reads a CSV file without one in the locale's encoding


def load_plugins(files: list[Path] | None) -> list[Path] | None:
    """Load the plugin `files` while the options are parsed, before a command looks up any name."""
    for file in files or ():
        fewshard.load_plugin(file)
    return files


Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", help="A Python file that registers your own methods or backbones.", callback=load_plugins),
]


def show_version(requested: bool) -> None:
    """Print the version and exit, if `requested`."""
    if requested:
        from importlib.metadata import version

        print(f"fewshard {version('fewshard')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _: Annotated[bool, Option("--version", help="Print the version.", callback=show_version, is_eager=True)] = False,
) -> None:
    """Few-shot image classification: prepare a store, train on it, and test on episodes."""


def get_arguments(parameters: dict[str, Any], *excluded: str) -> dict[str, Any]:
    """Return a command's `parameters` as keywords of its function, without those `excluded`, unset or only ours."""
    return {
        name: value
        for name, value in parameters.items()
        if value is not None and value is not False and name not in ("as_json", "plugins", *excluded)
    }


def reject_unused_options(arguments: dict[str, Any], names: Iterable[str], condition: str) -> None:
    """Raise if `arguments` has one of `names`, which have no effect under `condition`."""
    for name in names:
        if name in arguments:
            raise fewshard.FewshardError(f"--{name.replace('_', '-')} has no effect {condition}. Leave it out.")


@contextmanager
def open_result_file(path: Path | None) -> Iterator[Callable[[str], object]]:
    """Claim `path` before the work, and yield the function that writes text to it."""
    from pipeline.utils.filesystem import create_file_exclusively

    with create_file_exclusively(path) if path else io.BytesIO() as file:
        yield lambda text: file.write(text.encode(errors="backslashreplace"))


def show_result(fields: dict[str, Any], as_json: bool, *lines: str) -> None:
    """Print `fields` if `as_json` is set, and otherwise `lines`."""
    print(json.dumps(fields, default=str) if as_json else escape_controls("\n".join(lines)))


def show_names(descriptions: dict[str, str], as_json: bool) -> None:
    """Print names beside their `descriptions`."""
    width = max(map(len, descriptions)) + 2
    show_result(descriptions, as_json, *(f"{name:<{width}}{text}" for name, text in descriptions.items()))


def show_store(store: Any, as_json: bool, **extra: Any) -> None:
    """Print the summary of `store`, and any `extra` fields."""
    summary = store.summarize()
    source = store.manifest.source
    splits = []
    for name, split in summary["splits"].items():
        sizes = f", {split['smallest_class']} to {split['largest_class']} a class" if split["classes"] else ""
        splits.append(f"  {name:<5} {split['classes']:>7,} classes {split['images']:>9,} images{sizes}")
    show_result(
        summary | extra,
        as_json,
        f"Store: {store.path} ({summary['bytes'] / 1e6:,.0f} MB)",
        f"Source: {source.name}{f' ({source.form})' if source.form else ''}, {source.class_split} split, "
        f"crop {source.crop}, about {summary['source_side']} px",
        *([f"This copy is partial: {source.partial}."] if source.partial else []),
        f"Pixels: {store.preprocessing.describe()}",
        *splits,
        f"Fingerprint: {store.fingerprint}",
        "Audit:",
        *(f"  {line}" for line in store.format_audit()),
        *(f"{name.capitalize()}: {value}" for name, value in extra.items()),
    )


def show_transfer(result: Any, as_json: bool) -> None:
    """Print the `result` of `push` or `pull`."""
    copied = f"Copied {result.files:,} files ({result.bytes / 1e6:,.0f} MB)" if result.files else "Nothing to copy"
    fingerprint = [f"Fingerprint: {result.fingerprint}"] if result.fingerprint else []
    show_result(asdict(result), as_json, f"{copied} from {result.source} to {result.target}", *fingerprint)


def show_accuracy(result: Any, as_json: bool, **extra: Any) -> None:
    """Print the `result` of `evaluate`, and any `extra` fields."""
    fields = asdict(result)
    del fields["accuracies"]
    show_result(
        fields | extra,
        as_json,
        f"Accuracy: {result.accuracy:.2f}% ± {result.ci95:.2f} (95% interval)",
        f"Protocol: {result.episodes:,} {result.split} episodes, {result.way}-way {result.shot}-shot "
        f"{result.query}-query, seed {result.seed}, {'transductive' if result.transductive else 'inductive'}, "
        f"{result.precision}",
        f"Store: {result.store}, fingerprint {result.fingerprint}",
        *result.notes,
        f"Each episode's accuracy: {result.saved}",
        *(f"{name.capitalize()}: {value}" for name, value in extra.items()),
    )


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="Default: a new directory under demo/.")] = None, as_json: Json = False
) -> None:
    """Draw a small dataset, then prepare, train and test on it. Needs no download."""
    from fsl_train.experiments.demo import run_demo

    result, image_path = run_demo(out)
    show_accuracy(result, as_json, picture=image_path)


@app.command()
def prepare(
    dataset: Annotated[str, Argument(help="omniglot, miniimagenet, cub or folder.")],
    sources: Annotated[list[Path] | None, Argument(help="Added to --source, so that --source *.tar.gz works.")] = None,
    source: Annotated[
        list[Path] | None,
        Option(help="Directories, archives or label files. Default: data/, then a download."),
    ] = None,
    out: Annotated[Path | None, Option(help="Default: stores/<dataset>.")] = None,
    size: Annotated[int | None, Option(help="Side in pixels. Default: 84, or 28 for drawings.")] = None,
    resample: Annotated[str, Option(help="lanczos, bicubic, bilinear or nearest.")] = "lanczos",
    fit: Annotated[
        str | None, Option(help="pad, squash or crop to a square. Default: pad for folder, else squash.")
    ] = None,
    crop: Annotated[str | None, Option(help="For cub: none, or box for the bird's bounding box.")] = None,
    kind: Annotated[str | None, Option(help="For folder: photos or drawings.")] = None,
    class_split: Annotated[
        str | None, Option(help="For cub: closerlook, feat or learn2learn. For folder: pool or separate.")
    ] = None,
    split_seed: Annotated[int | None, Option(help="For folder: selects the classes' splits. Default: 0.")] = None,
    columns: Columns = None,
    labels_from: LabelsFrom = None,
    skip_unlabelled: SkipUnlabelled = False,
    intensity_range: Annotated[
        tuple[float, float] | None,
        Option(metavar="LOW HIGH", help="For folder: the values that become 0 and 255, in images of over 8 bits."),
    ] = None,
    keep_duplicates: Annotated[bool, Option("--keep-duplicates", help="For folder: keep copies of an image.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Skip unreadable images, and record them.")] = False,
    threads: Annotated[int | None, Option(help="Default: one a core.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the store at --out.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the labels and splits that it finds.")] = False,
    as_json: Json = False,
) -> None:
    """Turn a dataset into a store of zarr pixels and tar shards, and audit it."""
    result = fewshard.prepare(
        **get_arguments(locals(), "source", "sources"), source=[*(source or ()), *(sources or ())]
    )
    if dry_run:
        return show_result(asdict(result), as_json, result.text)
    show_store(result, as_json)


@app.command()
def info(
    store: StorePath = None,
    episode: Annotated[bool, Option("--episode", help="Also draw one episode as the model sees it.")] = False,
    split: Annotated[str | None, Option(help="The episode's: train, which is augmented, val or test.")] = None,
    recipe: Annotated[str | None, Option(help="Gives the episode its shape and augmentation.")] = None,
    seed: Annotated[int | None, Option(help="Selects the episode.")] = None,
    out: Annotated[Path | None, Option(help="The image's PNG file. Default: episode.png.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a store holds, and its audit."""
    arguments = get_arguments(locals(), "store", "episode")
    if not episode:
        reject_unused_options(arguments, arguments, "without --episode")
    opened = fewshard.open_store(store)
    extra = {"episode": fewshard.draw_episode(opened, **arguments)} if episode else {}
    show_store(opened, as_json, **extra)


@app.command()
def verify(store: StorePath = None, as_json: Json = False) -> None:
    """Check every file of a store against its manifest."""
    opened = fewshard.open_store(store)
    opened.verify()
    fields = {"store": opened.path, "fingerprint": opened.fingerprint, "files": len(opened.manifest.files)}
    show_result(fields, as_json, f"{opened.path} is valid: {fields['files']} files, fingerprint {opened.fingerprint}")


@app.command()
def push(
    store: Annotated[str, Argument(help="A store, a directory of episode shards or an episode file.")],
    url: Annotated[str, Argument(help="Its address: a shared directory, or s3://BUCKET/PATH.")],
    as_json: Json = False,
) -> None:
    """Publish a store. Run it again to resume."""
    show_transfer(fewshard.push(store, url), as_json)


@app.command()
def pull(
    url: Annotated[str, Argument(help="A shared directory, s3://BUCKET/PATH or https://HOST/PATH.")],
    out: Annotated[Path | None, Option(help="Default: stores/<its name>.")] = None,
    as_json: Json = False,
) -> None:
    """Copy a published store. Run it again to resume, or to repair the copy."""
    show_transfer(fewshard.pull(url, out), as_json)


@app.command()
def freeze(
    out: Annotated[Path, Option(help="The episode file or, with --with-images, a directory.")],
    store: StoreOption = None,
    split: Annotated[str, Option(help="test, val or train.")] = "test",
    way: Annotated[int, Option(help="Classes an episode.")] = 5,
    shot: Annotated[int, Option(help="Support images a class.")] = 5,
    query: Annotated[int, Option(help="Query images a class.")] = 15,
    episodes: Annotated[int, Option(help="How many episodes.")] = 600,
    seed: Annotated[int, Option(help="Selects the episodes.")] = 0,
    with_images: Annotated[bool, Option("--with-images", help="Write shards that need no store.")] = False,
    as_json: Json = False,
) -> None:
    """Save a fixed series of episodes, for `eval --frozen` and `train --frozen`."""
    result = fewshard.freeze(**get_arguments(locals()))
    show_result(
        asdict(result), as_json, f"Froze {result.episodes:,} episodes in {result.path} ({result.bytes / 1e6:,.2f} MB)."
    )


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="Print this recipe as editable TOML.")] = None, as_json: Json = False
) -> None:
    """List the named recipes, or print one."""
    from fsl_train.recipes.loading import describe_recipes, format_recipe, read_recipe

    if name is None:
        show_names(describe_recipes(), as_json)
    else:
        show_result(read_recipe(name), as_json, format_recipe(name))


@app.command()
def train(
    store: StoreOption = None,
    recipe: Annotated[str | None, Option(help="A name from `recipes`, or a TOML file.")] = None,
    method: Annotated[str | None, Option(help="Without --recipe, this also picks the method's own recipe.")] = None,
    backbone: Annotated[str | None, Option(help="Such as conv4, or timm/NAME. Default: the recipe's.")] = None,
    way: Annotated[int | None, Option(help="Classes a training episode.")] = None,
    shot: Shot = None,
    query: Query = None,
    episodes: Annotated[int | None, Option(help="Episodes a step.")] = None,
    steps: Annotated[int | None, Option(help="The run's total.")] = None,
    test_way: Annotated[int | None, Option(help="Classes an episode in validation and eval.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set any recipe field.")] = None,
    loader: Annotated[str | None, Option(help=LOADER_HELP)] = None,
    init: Annotated[str | None, Option(metavar="CKPT", help="Start from this checkpoint's weights.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    out: Annotated[Path | None, Option(help="Default: a new directory under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run at --out, or the newest one.")] = False,
    frozen: Annotated[list[str] | None, Option(help="Frozen train episodes. Give it again for val episodes.")] = None,
    repeat: Annotated[bool, Option("--repeat", help="Reuse the frozen episodes when they run out.")] = False,
    allow_shared_names: SharedNames = False,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Train a model on a store's train classes, selecting on its val classes."""
    arguments = get_arguments(locals(), "settings")
    from fsl_train.recipes.overrides import parse_settings

    result = fewshard.train(**arguments, settings=parse_settings(settings or ()))
    if os.environ.get("RANK", "0") != "0":  # under torchrun
        return
    best = result.validation
    show_result(
        asdict(result),
        as_json,
        f"Trained {result.steps:,} steps in {result.seconds:,.1f} s: {result.data_share:.0%} waiting for data, "
        f"{result.validation_share:.0%} validating.",
        *([f"Best validation: {best['accuracy']:.2f}% ± {best['ci95']:.2f}, at step {best['step']:,}"] if best else []),
        f"Checkpoint: {result.checkpoint}",
    )


@app.command("eval")
def evaluate(
    checkpoint: CheckpointOption = None,
    backbone: PretrainedBackbone = None,
    store: CheckpointStore = None,
    support: Annotated[
        Path | None, Option(help=f"{SUPPORT_HELP} Tests on these, leave-one-out, with no store.")
    ] = None,
    queries: Annotated[Path | None, Option(help="With --support: labelled images to test on instead.")] = None,
    split: Split = None,
    way: Way = None,
    shot: Shot = None,
    query: Query = None,
    episodes: Episodes = None,
    seed: EpisodeSeed = None,
    frozen: Frozen = None,
    allow_shared_names: SharedNames = False,
    labels_from: LabelsFrom = None,
    columns: Columns = None,
    class_split: ClassSplit = None,
    skip_unlabelled: SkipUnlabelled = False,
    keep_duplicates: KeepDuplicates = False,
    loader: Annotated[str, Option(help=LOADER_HELP)] = "auto",
    device: Device = "auto",
    plugins: Plugins = None,
    precision: Annotated[str | None, Option(help="auto, bf16 or fp32. Default: the recipe's.")] = None,
    out: Annotated[Path | None, Option(help="The result's file. Default: beside the checkpoint.")] = None,
    as_json: Json = False,
) -> None:
    """Test a model on episodes of classes that it has not seen, or on your own labelled images."""
    arguments = get_arguments(locals())
    episode_options = signature(fewshard.evaluate).parameters.keys()
    support_options = signature(fewshard.evaluate_support).parameters.keys()
    if support is None:
        reject_unused_options(arguments, sorted(support_options - episode_options), "without --support")
        return show_accuracy(fewshard.evaluate(**arguments), as_json)
    if loader == "auto":
        del arguments["loader"]
    arguments.pop("out", None)
    reject_unused_options(arguments, sorted(episode_options - support_options), "with --support")
    with open_result_file(out) as write_text:
        result = fewshard.evaluate_support(**arguments)
        write_text(json.dumps(asdict(result)))
    show_result(asdict(result), as_json, result.text)


@app.command()
def predict(
    images: Annotated[list[Path], Argument(help="Files, or directories of them.")],
    support: Annotated[Path, Option(help=SUPPORT_HELP)],
    checkpoint: CheckpointOption = None,
    backbone: PretrainedBackbone = None,
    top: Annotated[int, Option(help="How many classes to list for each image.")] = 3,
    unknown: Unknown = None,
    labels_from: LabelsFrom = None,
    columns: Columns = None,
    class_split: ClassSplit = None,
    skip_unlabelled: SkipUnlabelled = False,
    keep_duplicates: KeepDuplicates = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    out: Annotated[Path | None, Option(help="Also save the result: JSON if it ends in .json, or else CSV.")] = None,
    picture: Annotated[
        Path | None, Option(help="Save a PNG of the first images beside their nearest examples.")
    ] = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Label images from a few examples a class. With no --ckpt, it uses a pretrained backbone."""
    arguments = get_arguments(locals(), "as_csv", "out")
    if as_csv and as_json:
        raise fewshard.FewshardError("--csv has no effect with --json. Leave it out.")
    with open_result_file(out) as write_text:
        result = fewshard.predict(**arguments)
        write_text(json.dumps(asdict(result)) if out and out.suffix.lower() == ".json" else f"{UTF8_BOM}{result.csv}")
    show_result(asdict(result), as_json, result.csv.rstrip() if as_csv else result.text)
    for line in result.notes:
        print(escape_controls(line), file=sys.stderr)


@app.command()
def export(
    out: Annotated[Path, Option(help="The ONNX file.")],
    checkpoint: CheckpointOption = None,
    backbone: PretrainedBackbone = None,
    support: Annotated[Path | None, Option(help=f"{SUPPORT_HELP} Makes it a finished classifier.")] = None,
    unknown: Unknown = None,
    labels_from: LabelsFrom = None,
    columns: Columns = None,
    class_split: ClassSplit = None,
    skip_unlabelled: SkipUnlabelled = False,
    keep_duplicates: KeepDuplicates = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Write the embedding network, or a classifier, as ONNX."""
    result = fewshard.export(**get_arguments(locals()))
    interface = f"Input: pixels, uint8 [{', '.join(map(str, result.input))}]. Outputs: {', '.join(result.outputs)}."
    show_result(asdict(result), as_json, f"Saved: {result.path}", interface, *result.notes)


@app.command()
def compare(
    checkpoints: Annotated[list[str], Argument(help="Checkpoints or runs. Seeds of one recipe form one group.")],
    store: CheckpointStore = None,
    split: Split = None,
    way: Way = None,
    shot: Shot = None,
    query: Query = None,
    episodes: Episodes = None,
    seed: EpisodeSeed = None,
    frozen: Frozen = None,
    allow_shared_names: SharedNames = False,
    out: Annotated[Path | None, Option(help="Save every class's accuracies as CSV.")] = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Test checkpoints on the same episodes, and say whether their differences are real."""
    arguments = get_arguments(locals(), "out")
    with open_result_file(out) as write_text:
        result = fewshard.compare(**arguments)
        write_text(f"{UTF8_BOM}{result.csv}")
    show_result(asdict(result), as_json, result.text)


@app.command()
def report(
    runs: Annotated[list[str], Argument(help="The directories of runs.")],
    out: Annotated[Path | None, Option(help="Default: report.html.")] = None,
    store: CheckpointStore = None,
    split: Split = None,
    episodes: Episodes = None,
    allow_shared_names: SharedNames = False,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Test runs at several shots, and write one HTML page about them."""
    path = fewshard.report(**get_arguments(locals()))
    show_result({"report": path}, as_json, f"Report: {path}")


@app.command()
def sweep(
    grid: Annotated[str | None, Argument(help="A named sweep or a TOML file. Leave it out to list the names.")] = None,
    out: Annotated[Path | None, Option(help="Default: sweeps/<name>. A sweep resumes there.")] = None,
    budget: Annotated[float, Option(help="Scale every cell down to this fraction of its steps.")] = 1.0,
    seeds: Annotated[int, Option(help="Training seeds a cell.")] = 1,
    stores: Annotated[list[str] | None, Option("--store", help="Default: those under stores/.")] = None,
    only: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Run only these cells.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate the time, and list missing stores.")] = False,
    device: Annotated[str, Option(help="auto for every GPU, or a list such as cuda:0,cuda:2.")] = "auto",
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Run a grid of experiments, and write its tables and plots beside the published numbers."""
    if grid is None:
        from fsl_train.experiments.sweep.grid import describe_sweeps

        return show_names(describe_sweeps(), as_json)
    result = fewshard.sweep(grid, **get_arguments(locals(), "grid"))
    show_result(asdict(result), as_json, result.text)
    raise typer.Exit(bool(result.failed))


@app.command()
def hessian(
    checkpoints: Annotated[
        list[str], Option("--ckpt", help="A checkpoint; repeat to compare several on the same episodes.")
    ],
    store: CheckpointStore = None,
    split: Annotated[str, Option(help="train, val or test.")] = "train",
    way: Way = None,
    shot: Shot = None,
    query: Query = None,
    episodes: Annotated[int | None, Option(help="How many fixed episodes the loss is taken over.")] = None,
    top: Annotated[int, Option(help="How many eigenvalues.")] = 10,
    seed: Annotated[int, Option(help="Selects the episodes.")] = 0,
    out: Annotated[Path | None, Option(help="Where to save the result and its plot.")] = None,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Find the top eigenvalues of the loss's Hessian, and plot them across checkpoints."""
    result = fewshard.hessian(**get_arguments(locals()))
    show_result(asdict(result), as_json, result.text)


@app.command()
def check(
    method: Annotated[str | None, Option(help="Default: each of the plugins' methods.")] = None,
    backbone: Annotated[str | None, Option(help="Default: each of the plugins' backbones.")] = None,
    size: Annotated[int, Option(min=1, max=1024, help="Side of the random images, in pixels.")] = 84,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Run the registry's checks on a method or a backbone: gradients, inductive testing, batching, checkpoints."""
    from fsl_train.experiments.conformance import list_models_to_check

    models = list_models_to_check(method, backbone)
    results = {" on ".join(names): fewshard.check(*names, size) for names in models}
    lines = (
        f"FAIL {model}: {name} ({problem})" if problem else f"ok   {model}: {name}"
        for model, problems in results.items()
        for name, problem in problems.items()
    )
    show_result(results, as_json, *lines)
    raise typer.Exit(any(any(problems.values()) for problems in results.values()))


def main() -> None:
    """Run the command in `sys.argv`. A user's mistake exits with a message and no traceback."""
    if sys.stdout is None:
        sys.exit("Error: standard output is closed. To discard it, redirect it to /dev/null.")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # users' names, on any terminal
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's, which is below our own limits
    try:
        app(prog_name="fewshard")
    except (fewshard.FewshardError, OSError) as error:
        sys.exit(escape_controls(f"Error: {get_error_message(error)}"))


if __name__ == "__main__":
    main()
