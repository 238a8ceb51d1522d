"""CUB-200-2011 (Wah et al., 2011) in its three published class splits. The default is Chen et al.'s (2019)."""

import re

from pipeline.images.preprocessing import Box
from pipeline.sources.archives import SourceFile, Spool
from pipeline.sources.base import DatasetSource, Listing, Sample, SourceOptions
from pipeline.sources.download import Download
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError

IMAGE_PATTERN = re.compile(r"(?:^|/)((\d{3})\.[^/]+)/([^/]+\.jpe?g)$", re.IGNORECASE)
METADATA_FILES = ("images.txt", "bounding_boxes.txt")
# Class ids by rule and split. The other classes are in train.
HELD_OUT_CLASSES: dict[str, dict[SplitName, str]] = {
    "feat": {
        "val": """
            1 2 4 7 12 14 16 21 24 36 42 43 49 50 51 53 58 65 66 69 70 77 79 85 86 92 95 96 101 103 105 106 111 117
            120 121 122 136 156 157 159 162 163 165 168 172 187 192 199 200
        """,
        "test": """
            10 18 22 26 29 30 32 33 35 37 39 40 48 54 59 68 71 73 78 80 82 83 88 89 100 104 115 116 118 128 129 133
            134 141 143 148 149 152 158 166 167 170 173 174 175 177 189 191 193 194
        """,
    },
    "learn2learn": {
        "val": """
            44 51 52 55 57 61 64 66 68 72 76 80 84 96 113 121 127 136 140 145 150 155 159 162 172 176 178 198 199 200
        """,
        "test": """
            8 9 15 20 28 30 35 39 45 46 82 85 94 101 103 112 118 122 128 133 134 137 147 148 163 168 169 170 193 194
        """,
    },
}


def get_split(class_id: int, rule: str = "closerlook") -> SplitName:
    """Return the split of `class_id` under `rule`. It depends on no other class, so a partial copy splits the same."""
    if rule in HELD_OUT_CLASSES:
        for split, class_ids in HELD_OUT_CLASSES[rule].items():
            if str(class_id) in class_ids.split():
                return split
        return "train"
    if class_id % 2:
        return "train"
    return "val" if class_id % 4 else "test"


class Cub(DatasetSource):
    """Reads CUB-200-2011's images and, for cropping, its bounding boxes."""

    name = "cub"
    terms = "CUB-200-2011's images are for non-commercial research and educational purposes only."
    layout = "CUB_200_2011/images/<NNN.Name>/*.jpg"
    name_pattern = r"(^|[^a-z])cub($|[^a-z])"
    supported_options = ("crop", "class_split")
    class_splits = ("closerlook", *HELD_OUT_CLASSES)
    standard_counts = (200, 11_788)
    downloads = (
        Download(
            (
                "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
                "https://zenodo.org/record/8000562/files/CUB_200_2011.tgz",
            ),
            1_150_585_339,
            "sha256",
            "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
        ),
    )

    def includes_file(self, path: str) -> bool:
        """Return whether `path` is an image in a class directory, or one of METADATA_FILES."""
        return bool(IMAGE_PATTERN.search(path)) or path.rpartition("/")[2] in METADATA_FILES

    def list_samples(self, files: list[SourceFile], options: SourceOptions, spool: Spool) -> Listing:
        """List the images in `files`, with the class split and the crop that `options` select."""
        image_ids = {" ".join(fields): image_id for image_id, fields in _read_metadata(files, "images.txt").items()}
        box_fields = _read_metadata(files, "bounding_boxes.txt")
        rule = options.class_split or self.class_splits[0]
        samples = []
        for file in files:
            match = IMAGE_PATTERN.search(file.path)
            if not match:
                continue
            class_name, class_id, file_name = match.groups()
            path = f"{class_name}/{file_name}"
            # Some copies add an RGB duplicate of each greyscale image, which images.txt does not list.
            is_included = path in image_ids if image_ids else not file_name.endswith("_rgb.jpg")
            if not is_included:
                continue
            image_id = image_ids.get(path, "")
            box = _parse_box(box_fields.get(image_id, []), path) if options.crop == "box" else None
            samples.append(Sample(get_split(int(class_id), rule), class_name, file, box=box))
        return self.create_listing(samples, rule, options)


def _read_metadata(files: list[SourceFile], name: str) -> dict[str, list[str]]:
    """Return the fields of each line of the metadata file `name`, by image id."""
    texts = (file.read().decode("utf-8-sig", "replace") for file in files if file.name == name)
    rows = (line.split() for text in texts for line in text.splitlines())
    return {fields[0]: fields[1:] for fields in rows if fields}


def _parse_box(fields: list[str], image_path: str) -> Box:
    try:
        left, top, width, height = map(float, fields)
    except ValueError:
        raise FewshardError(
            f"--crop box needs CUB's images.txt and bounding_boxes.txt, and they have no box for {image_path}."
        ) from None
    return left, top, left + width, top + height
