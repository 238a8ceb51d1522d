"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) in the split of Vinyals et al. (2016), with four rotations."""

import re

from pipeline.sources.archives import SourceFile, Spool
from pipeline.sources.base import DatasetSource, Listing, Sample, SourceOptions
from pipeline.sources.download import Download
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError

IMAGE_PATTERN = re.compile(r"[^/]/character(\d\d)/\d{4}_\d\d\.png$", re.IGNORECASE)
BASE_URL = "https://github.com/brendenlake/omniglot/raw/master/python"
ROTATIONS = (0, 90, 180, 270)  # in degrees

ALPHABETS: dict[SplitName, str] = {
    "train": """
        Alphabet_of_the_Magi Angelic Anglo-Saxon_Futhorc Arcadian Asomtavruli_(Georgian) Atemayar_Qelisayer Atlantean
        Aurek-Besh Avesta Balinese Blackfoot_(Canadian_Aboriginal_Syllabics) Braille Burmese_(Myanmar) Cyrillic Futurama
        Ge_ez Glagolitic Grantha Greek Gujarati Gurmukhi Inuktitut_(Canadian_Aboriginal_Syllabics) Japanese_(hiragana)
        Japanese_(katakana) Korean Latin Malay_(Jawi_-_Arabic) N_Ko Ojibwe_(Canadian_Aboriginal_Syllabics) Sanskrit
        Syriac_(Estrangelo) Tagalog Tifinagh
    """,
    "val": """
        Armenian Bengali Early_Aramaic Hebrew Mkhedruli_(Georgian)
    """,
    "test": """
        Kannada Keble Malayalam Manipuri Mongolian Old_Church_Slavonic_(Cyrillic) Oriya Sylheti Syriac_(Serto) Tengwar
        Tibetan ULOG
    """,
}
SPLIT_BY_ALPHABET = {alphabet: split for split, alphabets in ALPHABETS.items() for alphabet in alphabets.split()}
LAST_GURMUKHI_IN_TRAIN = 41  # Gurmukhi is the only alphabet in two splits


def get_split(alphabet: str, character_id: int) -> SplitName:
    """Return the split of the character `character_id` of `alphabet`. Reject an unknown alphabet."""
    if alphabet not in SPLIT_BY_ALPHABET:  # a default could put a test alphabet into train
        raise FewshardError(
            f"{alphabet!r} is not one of Omniglot's alphabets. Restore the directory's original name, "
            "or use `prepare folder --kind drawings` for other characters."
        )
    if alphabet == "Gurmukhi" and character_id > LAST_GURMUKHI_IN_TRAIN:
        return "test"
    return SPLIT_BY_ALPHABET[alphabet]


class Omniglot(DatasetSource):
    """Reads Omniglot's images. Each rotation of a character is a class."""

    name = "omniglot"
    terms = "Omniglot is (c) 2015 Brenden Lake, under the MIT licence. Cite Lake, Salakhutdinov and Tenenbaum (2015)."
    layout = "<Alphabet>/characterNN/NNNN_NN.png"
    name_pattern = r"omniglot|images_(background|evaluation)"
    kind = "drawings"
    standard_counts = (6492, 129_840)
    downloads = (
        Download(
            (f"{BASE_URL}/images_background.zip",),
            9_464_212,
            "sha256",
            "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
        ),
        Download(
            (f"{BASE_URL}/images_evaluation.zip",),
            6_462_886,
            "sha256",
            "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
        ),
    )

    def includes_file(self, path: str) -> bool:
        """Return whether `path` is an image in a character's directory."""
        return bool(IMAGE_PATTERN.search(path))

    def list_samples(self, files: list[SourceFile], options: SourceOptions, spool: Spool) -> Listing:
        """List each image in `files` once for each of ROTATIONS."""
        samples = []
        for file in files:
            match = IMAGE_PATTERN.search(file.path)
            if not match:
                continue
            alphabet = file.directories[-2]
            character_id = match[1]
            split = get_split(alphabet, int(character_id))
            for rotation in ROTATIONS:
                samples.append(Sample(split, f"{alphabet}/character{character_id}/rot{rotation:03d}", file, rotation))
        return self.create_listing(samples, "vinyals", options)
