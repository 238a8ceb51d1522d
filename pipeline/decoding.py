"""Decodes the samples of a new store on every core, with what the audit needs to find their duplicates."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import ImageFile

from pipeline.audit.auditor import compute_row_digest
from pipeline.audit.near_duplicates import compute_signatures
from pipeline.images.codec import EncodedImage, PendingRotations, finish_rotations, remove_padding, start_rotations
from pipeline.images.formats import DECODE_ERRORS, describe_decode_error
from pipeline.images.preprocessing import Box, Preprocessing
from pipeline.sources.archives import SourceFile, read_file
from pipeline.sources.base import Sample
from pipeline.utils.concurrency import get_core_count, map_ahead
from pipeline.utils.processes import map_in_processes

# The limits of one decoding task. 320 samples are four Omniglot characters, whose four rotations share one decoding.
MAX_TASK_BYTES = 4 * 2**20
MAX_TASK_SAMPLES = 320
# Small files are decoded in worker processes, since most of their time is spent holding the GIL.
MAX_MEAN_FILE_BYTES_FOR_PROCESSES = 2**15
MIN_SAMPLES_FOR_PROCESSES = 20_000  # fewer do not amortise the workers' start-up
MAX_PROCESSES = 8  # the single writer is then the bottleneck

# A file's path, disk path, offset and size, then a box and a rotation. Plain tuples are much faster to pickle.
type _Request = tuple[tuple[str, str, int, int], Box | None, int]


class DecodedSample(NamedTuple):
    """A decoded image, with the digest and the signature by which the audit finds its duplicates."""

    image: EncodedImage
    row_digest: bytes
    signature: np.ndarray


class _TaskResult(NamedTuple):
    """The result of one task. Its arrays are stacked, since pickling has a high cost per array."""

    causes: dict[int, str]  # of the decoding errors, by request index. The other fields omit those requests.
    records: list[tuple[bytes, str, int, int, bytes]]  # encoded image, extension, width, height and row digest
    pixels: np.ndarray
    signatures: np.ndarray


def decode_samples(
    samples: Sequence[Sample], preprocessing: Preprocessing, threads: int | None
) -> Generator[list[tuple[Sample, DecodedSample | str]]]:
    """Decode `samples` by `preprocessing` on `threads` cores (default: all), and yield them in consecutive chunks.

    Each sample is paired with its decoded image, or with the cause of its decoding error.
    """
    tasks = list(_split_into_tasks(samples, preprocessing))
    requests = ([_build_request(sample) for sample in task] for task in tasks)
    decode_task = partial(_decode_requests, preprocessing=preprocessing)
    worker_count = threads or get_core_count()
    if worker_count > 1 and _should_use_processes(samples):
        results = map_in_processes(decode_task, requests, min(worker_count, MAX_PROCESSES))
    else:
        results = map_ahead(decode_task, requests, worker_count)
    with closing(results):  # type: ignore[type-var]
        for task, result in zip(tasks, results, strict=True):
            yield list(zip(task, _unpack_result(result), strict=True))


def _should_use_processes(samples: Sequence[Sample]) -> bool:
    """Return whether worker processes decode `samples` faster than threads do, and to the same result."""
    return (
        len(samples) >= MIN_SAMPLES_FOR_PROCESSES
        and sum(sample.file.size for sample in samples) <= MAX_MEAN_FILE_BYTES_FOR_PROCESSES * len(samples)
        and not ImageFile.LOAD_TRUNCATED_IMAGES  # a worker would not inherit the application's setting
    )


def _split_into_tasks(samples: Sequence[Sample], preprocessing: Preprocessing) -> Iterator[list[Sample]]:
    """Yield `samples` in consecutive chunks, each of which one worker decodes."""
    row_bytes = preprocessing.row_bytes
    task: list[Sample] = []
    task_bytes = 0
    for sample in samples:
        task.append(sample)
        task_bytes += sample.file.size + row_bytes
        if task_bytes >= MAX_TASK_BYTES or len(task) == MAX_TASK_SAMPLES:
            yield task
            task = []
            task_bytes = 0
    if task:
        yield task


def _build_request(sample: Sample) -> _Request:
    file = sample.file
    return (file.path, file.disk_path, file.offset, file.size), sample.box, sample.rotation


def _decode_requests(requests: list[_Request], preprocessing: Preprocessing) -> _TaskResult:
    """Decode `requests` by `preprocessing`. Those that differ only in rotation share one decoding."""
    indices_by_region = defaultdict(list)
    for index, (file_fields, box, _) in enumerate(requests):
        indices_by_region[file_fields, box].append(index)
    pending_files: list[PendingRotations] = []
    decoded_indices: list[int] = []
    causes: dict[int, str] = {}
    for (file_fields, box), indices in indices_by_region.items():
        rotations = [requests[index][2] for index in indices]
        try:
            pending_files.append(start_rotations(read_file(SourceFile(*file_fields)), preprocessing, rotations, box))
            decoded_indices += indices
        except DECODE_ERRORS as error:
            causes.update(dict.fromkeys(indices, describe_decode_error(error)))
    finished_images = chain.from_iterable(finish_rotations(pending_files, preprocessing))
    images_by_index = dict(zip(decoded_indices, finished_images, strict=True))
    images = [images_by_index[index] for index in sorted(images_by_index)]
    if not images:
        return _TaskResult(causes, [], np.empty(0), np.empty(0))
    records = [
        (image.encoded, image.extension, image.width, image.height, compute_row_digest(image)) for image in images
    ]
    unpadded = [remove_padding(image.pixels, preprocessing, image.width, image.height) for image in images]
    pixels = np.array([image.pixels for image in images])
    return _TaskResult(causes, records, pixels, compute_signatures(np.array(unpadded)))


def _unpack_result(result: _TaskResult) -> list[DecodedSample | str]:
    """Return the decoded image or the error's cause for each request of `result`, in order."""
    outcomes: list[DecodedSample | str] = [
        DecodedSample(EncodedImage(encoded, extension, width, height, pixels), row_digest, signature)
        for (encoded, extension, width, height, row_digest), pixels, signature in zip(
            result.records, result.pixels, result.signatures, strict=True
        )
    ]
    for index, cause in sorted(result.causes.items()):
        outcomes.insert(index, cause)
    return outcomes
