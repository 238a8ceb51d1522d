"""The public `hessian`: the largest eigenvalues of the loss's Hessian in the weights, on fixed episodes."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from episodes.batch import Batch
from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Shape
from fsl_train.checkpoint import Checkpoint
from fsl_train.evaluation.conditions import describe_conditions
from fsl_train.evaluation.provenance import find_checkpoint_store
from fsl_train.experiments.lanczos import compute_largest_eigenvalues
from fsl_train.experiments.plots import plot_spectra
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import MAX_TEST_EPISODES
from fsl_train.runs import find_checkpoint
from fsl_train.runtime.device import create_device_config, get_free_bytes
from fsl_train.runtime.process import configure_process
from pipeline.images.preprocessing import Preprocessing
from pipeline.locate import open_full_store
from pipeline.store import Store
from pipeline.utils.console import logger, show_progress
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import get_unique_path, list_paths, write_text_atomically

FORMAT_VERSION = 1
DEFAULT_EPISODES = 20
DEFAULT_TOP = 10
MAX_TOP = 100
TOLERANCE = 1e-4  # relative, as in the multi-episode paper


@dataclass(frozen=True)
class Spectrum:
    """The largest eigenvalues of one checkpoint's Hessian."""

    checkpoint: str
    step: int
    eigenvalues: list[float]  # largest first
    converged: list[bool]
    products: int  # how many Hessian-vector products were computed
    loss: float
    weight_norm: float
    weight_norms: dict[str, float]  # by parameter name


@dataclass(frozen=True)
class HessianResult:
    """The spectra of checkpoints on the same episodes, and the files that hold them."""

    spectra: list[Spectrum]
    split: str
    way: int
    shot: int
    query: int
    episodes: int
    seed: int
    store: Path
    fingerprint: str
    saved: Path
    plot: Path
    notes: list[str]

    @property
    def text(self) -> str:
        """The result as the command prints it."""
        lines = [_format_spectrum(spectrum) for spectrum in self.spectra]
        if not all(all(spectrum.converged) for spectrum in self.spectra):
            lines.append("A value marked ? has not converged, and is a lower bound.")
        shape = f"{self.way}-way {self.shot}-shot {self.query}-query"
        lines.append(f"Protocol: {self.episodes:,} {self.split} episodes, {shape}, seed {self.seed}, eval mode, fp32")
        return "\n".join([*lines, *self.notes, f"Saved: {self.saved}", f"Plot: {self.plot}"])


def hessian(
    checkpoints: str | Path | Sequence[str | Path],
    store: str | Path | Store | None = None,
    *,
    split: str = "train",
    episodes: int = DEFAULT_EPISODES,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    top: int = DEFAULT_TOP,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = None,
) -> HessianResult:
    """Compute and plot the `top` eigenvalues of the Hessian of each of `checkpoints`, on the same episodes of `store`.

    The keyword parameters are the options of the `hessian` command. `store`, `way`, `shot` and `query` default to the
    first checkpoint's, and `out` is a .json file or a directory.
    """
    configure_process()
    if not checkpoints:
        raise FewshardError("Name at least one checkpoint, with --ckpt.")
    if not 1 <= episodes <= MAX_TEST_EPISODES or not 1 <= top <= MAX_TOP:
        raise FewshardError(
            f"--episodes must be from 1 to {MAX_TEST_EPISODES:,}, and --top from 1 to {MAX_TOP}, "
            f"not {episodes:,} and {top}."
        )
    paths = [find_checkpoint(path) for path in list_paths(checkpoints)]
    output_path = _resolve_output_path(paths[0].parent if out is None else Path(out))
    loaded_checkpoints = [Checkpoint.load(path) for path in paths]
    store = find_checkpoint_store(loaded_checkpoints[0]) if store is None else open_full_store(store)
    overrides = {key: value for key, value in {"way": way, "shot": shot, "query": query}.items() if value is not None}
    shape = loaded_checkpoints[0].recipe.test.replace(**overrides).shape
    sampler = EpisodeSampler(store, [split], shape, seed)
    for path, checkpoint in zip(paths, loaded_checkpoints, strict=True):
        _require_supported_shape(path, checkpoint, shape)
    output_path.parent.mkdir(parents=True, exist_ok=True)

    spectra = [compute_spectrum(path, sampler, split, episodes, top, device) for path in paths]
    plot_path = get_unique_path(output_path.with_suffix(".png"))
    eigenvalues = {spectrum.checkpoint: [spectrum.eigenvalues] for spectrum in spectra}
    plot_spectra(plot_path, eigenvalues, f"{episodes} {split} episodes, {shape}")
    recipes = (checkpoint.adapt_to_store(store).recipe for checkpoint in loaded_checkpoints)
    result = HessianResult(
        spectra=spectra,
        split=split,
        way=shape.way,
        shot=shape.shot,
        query=shape.query,
        episodes=episodes,
        seed=seed,
        store=store.path,
        fingerprint=store.fingerprint,
        saved=output_path,
        plot=plot_path,
        notes=list(dict.fromkeys(note for recipe in recipes for note in describe_conditions(recipe, store))),
    )
    record = {"format_version": FORMAT_VERSION, **asdict(result)}
    write_text_atomically(output_path, json.dumps(record, default=str) + "\n")
    return result


def compute_spectrum(
    path: Path, sampler: EpisodeSampler, split: str, episode_count: int, top: int, device_name: str
) -> Spectrum:
    """Return the `top` eigenvalues of the Hessian of the checkpoint at `path`, computed in fp32 on `device_name`.

    The loss is the mean over the first `episode_count` episodes of `sampler`, which samples from `split`.
    """
    checkpoint = Checkpoint.load(path)
    device = create_device_config(device_name, "fp32").device
    model = checkpoint.adapt_to_store(sampler.store).build_model().to(device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise FewshardError(f"{path} has a frozen backbone and a head with no parameters, so it has no Hessian.")
    batches = _load_episodes(sampler, split, episode_count, checkpoint.recipe.images, device)
    weights = torch.nn.utils.parameters_to_vector(parameters).detach()
    max_products = 10 * top + 50
    logger.info(f"Hessian of {path}: at most {max_products} passes over {episode_count:,} episodes.")
    # cuDNN would round convolutions to TF32, and cannot differentiate an LSTM twice.
    with torch.backends.cudnn.flags(enabled=False), show_progress("hessian", max_products, "passes") as advance:

        def multiply(vector: Tensor) -> Tensor:
            product = _compute_hessian_vector_product(model, parameters, batches, vector)
            advance(1)
            return product

        eigenvalues = compute_largest_eigenvalues(multiply, weights, top, TOLERANCE, max_products, seed=0)
        with torch.no_grad():
            loss = sum(float(_compute_loss(model, batch)) for batch in batches) / episode_count
    norms = {name: float(parameter.detach().norm()) for name, parameter in model.named_parameters()}
    return Spectrum(
        checkpoint=str(path),
        step=checkpoint.step,
        eigenvalues=eigenvalues.values,
        converged=eigenvalues.converged,
        products=eigenvalues.product_count,
        loss=loss,
        weight_norm=math.hypot(*norms.values()),
        weight_norms=norms,
    )


def _resolve_output_path(path: Path) -> Path:
    if path.is_file():
        raise FewshardError(f"{path} already exists. Choose another --out.")
    if path.is_dir() or path.suffix != ".json":
        return get_unique_path(path / "hessian.json")
    return path


def _require_supported_shape(path: Path, checkpoint: Checkpoint, shape: Shape) -> None:
    for key in checkpoint.build_model().head.get_fixed_keys():
        required = getattr(checkpoint.recipe.test, key)
        if required != getattr(shape, key):
            raise FewshardError(f"{path} works only with --{key} {required}, and all checkpoints share episodes.")


def _load_episodes(
    sampler: EpisodeSampler, split: str, episode_count: int, preprocessing: Preprocessing, device: torch.device
) -> list[Batch]:
    episode_bytes = 4 * sampler.image_count * preprocessing.channels * preprocessing.size**2
    max_episodes = get_free_bytes(device) // 2 // episode_bytes
    if episode_count > max_episodes:
        raise FewshardError(f"The episodes are held in memory, and {max_episodes:,} fit. Lower --episodes.")
    loader = open_loader("auto", sampler.store, [split], preprocessing, Augment(), device)
    with closing(loader.batches(sampler, 0, episode_count, 1)) as batches:
        return list(batches)


@torch.enable_grad()
def _compute_hessian_vector_product(
    model: FewShotModel, parameters: Sequence[Tensor], batches: Sequence[Batch], vector: Tensor
) -> Tensor:
    total = torch.zeros_like(vector)
    for batch in batches:  # one at a time, so that memory holds one episode's graph
        loss = _compute_loss(model, batch)
        gradients = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
        derivative = _flatten_tensors(gradients) @ vector
        total += _flatten_tensors(torch.autograd.grad(derivative, parameters, materialize_grads=True))
    return total / len(batches)


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _compute_loss(model: FewShotModel, batch: Batch) -> Tensor:
    return model.head.loss(model(batch.support, batch.query), batch.query_labels).mean()


def _format_spectrum(spectrum: Spectrum) -> str:
    summary = f"step {spectrum.step:,}, loss {spectrum.loss:.4f}, weight norm {spectrum.weight_norm:.2f}"
    values = (
        f"{value:.4g}" if has_converged else f"{value:.4g}?"
        for value, has_converged in zip(spectrum.eigenvalues, spectrum.converged, strict=True)
    )
    return f"{spectrum.checkpoint} ({summary})\n  {'  '.join(values)}"
