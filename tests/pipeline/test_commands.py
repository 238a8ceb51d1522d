"""Tests of `prepare` and `info` through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.prepare import prepare
from pipeline.store import Store
from pipeline.store.manifest import SPLITS
from tests.helpers.layouts import save_image, write_class_directories


def test_info_prints_the_same_audit_as_prepare(cli):
    source = write_class_directories(Path("pets"), ["train/cat", "train/dog", "val/eel", "test/fox"], size=(96, 96))
    write_class_directories(source, ["train/owl"], 1)
    shutil.copy(source / "train/cat/0.png", source / "test/fox/leak.png")
    exit_code, output, _ = cli("prepare", "folder", "--source", source)
    assert (exit_code, output) == cli("info")[:2]
    for expected in ("1 across splits", "leak.png (test, excluded)", "owl (1)", "2-way with shot + query up to 3"):
        assert expected in output

    audit = json.loads(cli("info", "--json")[1])["audit"]
    contact_sheet = np.asarray(Image.open(audit["contact_sheet"]))
    first_image = Image.open(source / "train/cat/0.png").resize((84, 84), Image.Resampling.LANCZOS)
    np.testing.assert_array_equal(contact_sheet[20:104, 4:88], first_image)


def test_info_augments_only_training_episodes(cli):
    source = Path("constant")
    class_directories = [source / split / f"{split}{name}" for split in SPLITS for name in "ab"]
    for class_index, directory in enumerate(class_directories):
        for image_index in range(4):
            image = Image.new("RGB", (84, 84), (10 * class_index, 0, image_index))
            save_image(image, directory / f"{image_index}.png")
    prepare("folder", [source])
    fill_color = (124, 116, 104)  # ImageNet's mean colour, which fills a crop outside the image

    def get_episode_colors(split):
        _, output, _ = cli("info", "--episode", "--json", "--recipe", "protonet", "--split", split)
        return {color for _, color in Image.open(json.loads(output)["episode"]).getcolors(2**16)}

    assert {fill_color, (0, 0, 1), (10, 0, 2)} <= get_episode_colors("train")
    test_colors = get_episode_colors("test")
    assert (50, 0, 3) in test_colors
    assert fill_color not in test_colors
    assert "already exists" in cli("info", "--episode", "--out", "episode.png")[2]
    assert "no effect without --episode" in cli("info", "--seed", 1)[2]


def test_info_renders_an_episode_of_a_small_test_only_store(cli):
    prepare("folder", [write_class_directories(Path("test"), "abc")])
    assert "Choose another --split" in cli("info", "--episode")[2]
    assert "Episode: episode.png" in cli("info", "--episode", "--split", "test")[1]


def test_one_source_option_accepts_every_path_of_a_glob(cli, pets):
    archives = [shutil.make_archive(split, "zip", pets, split) for split in SPLITS]
    assert cli("prepare", "folder", "--source", *archives, "--out", "from-archives")[0] == 0
    assert cli("prepare", "folder", "--source", pets, "--out", "from-directory")[0] == 0
    assert Store("from-archives").fingerprint == Store("from-directory").fingerprint
