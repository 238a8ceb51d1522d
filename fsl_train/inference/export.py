"""The export command: an embedding network or a fitted classifier, as ONNX."""

import json
import logging
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsl_train.inference.classifier import Classifier
from pipeline.sources.labels.labelling import LabelOptions
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_file_exclusively, require_unused_path

OPSET_VERSION = 18
MAX_MODEL_BYTES = 2**31 - 2**24  # protobuf's limit on one file


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`. Its fields are the keys of the command's JSON."""

    path: Path
    input: list[int | str]  # the shape of `pixels`
    outputs: list[str]
    labels: list[str] | None
    notes: list[str]


class _EmbeddingModule(nn.Module):
    """Maps uint8 pixels [n, H, W, C] to embeddings [n, features]."""

    output_names: tuple[str, ...] = ("embedding",)

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model = classifier.model
        self.pixel_mean = 255 * torch.tensor(classifier.preprocessing.mean)
        self.pixel_std = 255 * torch.tensor(classifier.preprocessing.std)

    def compute_features(self, pixels: Tensor) -> Tensor:
        images = (pixels.float() - self.pixel_mean) / self.pixel_std
        return self.model.compute_features(images.permute(0, 3, 1, 2))

    def forward(self, pixels: Tensor) -> Any:
        features = self.compute_features(pixels)
        return self.model.embed_features(features) if self.model.head.exports_embedding else features.flatten(1)


class _ClassifierModule(_EmbeddingModule):
    """Maps pixels to probabilities [n, way] and class indices [n], where the index `way` is a rejection."""

    output_names = ("probabilities", "index")

    def __init__(self, classifier: Classifier, unknown: float | None) -> None:
        super().__init__(classifier)
        self.threshold = None if unknown is None else classifier.compute_rejection_threshold(unknown)
        self.inverse_temperature = classifier.inverse_temperature
        self.classify = classifier.bind_model()

    def forward(self, pixels: Tensor) -> Any:
        logits = self.classify(self.model.embed_features(self.compute_features(pixels)))
        index = logits.argmax(1)
        if self.threshold is not None:
            index = torch.where(logits.amax(1) >= self.threshold, index, logits.shape[1])
        return (self.inverse_temperature * logits).softmax(1), index


def export(
    out: str | Path,
    checkpoint: str | Path | None = None,
    *,
    support: str | Path | None = None,
    backbone: str | None = None,
    unknown: float | None = None,
    keep_duplicates: bool = False,
    labels_from: str | None = None,
    columns: str | None = None,
    class_split: str | None = None,
    skip_unlabelled: bool = False,
) -> ExportResult:
    """Write the embedding network of `checkpoint` to `out`, or its classifier of the examples in `support`.

    The keyword parameters are the options of the `export` command.
    """
    label_options = LabelOptions.select_fields(locals())
    output_path = Path(out)
    require_unused_path(output_path)
    if support is None:
        _reject_support_options({"unknown": unknown is not None, "keep_duplicates": keep_duplicates, **label_options})
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise FewshardError('export needs ONNX. Install it with `pip install ".[onnx]"` in a checkout of fewshard.')
    import onnx

    classifier = Classifier(
        checkpoint, backbone=backbone, device="cpu", precision="fp32", keep_duplicates=keep_duplicates
    )
    labels = None
    if support is not None:
        labels = list(map(str, classifier.fit(support, **label_options).classes))
    preprocessing = classifier.preprocessing
    image_shape = (preprocessing.size, preprocessing.size, preprocessing.channels)
    module = _ClassifierModule(classifier, unknown) if labels else _EmbeddingModule(classifier)
    model_proto = _trace_module(module, image_shape)

    notes = classifier.get_notes()
    metadata: dict[str, Any] = {"preprocessing": preprocessing.to_dict(), "notes": notes}
    if labels:
        _add_label_output(model_proto.graph, [*labels, classifier.rejection_label])
        metadata |= {"labels": labels, "calibrated": classifier.calibrated}
    onnx.helper.set_model_props(model_proto, {key: json.dumps(value) for key, value in metadata.items()})
    with create_file_exclusively(output_path) as file:
        file.write(model_proto.SerializeToString())
    output_names = [output.name for output in model_proto.graph.output]
    return ExportResult(output_path, ["images", *image_shape], output_names, labels, notes)


def _reject_support_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value:
            raise FewshardError(f"--{name.replace('_', '-')} has no effect without --support.")


def _trace_module(module: _EmbeddingModule, image_shape: tuple[int, ...]) -> Any:
    """Return the ONNX model of `module`, for any number of images of `image_shape`."""
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > MAX_MODEL_BYTES:
        raise FewshardError("The model is over 2 GB, which one ONNX file cannot hold. Choose a smaller backbone.")
    exporter_logger = logging.getLogger("torch.onnx")
    previous_level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (torch.zeros(3, *image_shape, dtype=torch.uint8),),
                input_names=["pixels"],
                output_names=list(module.output_names),
                dynamic_shapes=({0: torch.export.Dim("images")},),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise FewshardError(f"This model has an operation that ONNX does not support: {cause}") from error
    finally:
        exporter_logger.setLevel(previous_level)
    assert program is not None
    model_proto = program.model_proto
    for node in model_proto.graph.node:
        del node.metadata_props[:]  # stack traces, which hold the user's paths
    return model_proto


def _add_label_output(graph: Any, class_names: list[str]) -> None:
    """Add the output `label` to `graph`, which looks up the output `index` in `class_names`."""
    import onnx

    graph.initializer.append(onnx.numpy_helper.from_array(np.array(class_names, object), "class_names"))
    graph.node.append(onnx.helper.make_node("Gather", ["class_names", "index"], ["label"]))
    graph.output.append(onnx.helper.make_tensor_value_info("label", onnx.TensorProto.STRING, ["images"]))
