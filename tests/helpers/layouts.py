"""Generates small datasets in the layouts of the real ones, and reads back what `prepare` makes of them."""

import io
import pickle
import tarfile
import zipfile
import zlib

import numpy as np
import zarr
from PIL import Image

MINIIMAGENET_CLASSES = {"train": ["n01532829", "n13133613"], "val": ["n01855672"], "test": ["n01930112", "n07613480"]}
OMNIGLOT_CHARACTERS = {
    "images_background": [("Greek", 1), ("Greek", 2), ("Hebrew", 1)],
    "images_evaluation": [("Angelic", 1), ("Gurmukhi", 41), ("Gurmukhi", 42), ("Syriac_(Serto)", 1)],
}
CUB_CLASSES = ["001.Albatross", "002.Auklet", "003.Ani", "004.Blackbird", "008.Bunting"]
CUB_BOX = (10, 5, 40, 30)  # left, top, width, height


def generate_photo(name, size=(84, 84)):
    """Return a smooth RGB image of `size` that depends only on `name`."""
    coarse_pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)


def generate_drawing(name):
    """Return a bilevel image of Omniglot's size that depends only on `name`."""
    return generate_photo(name, (105, 105)).convert("L").point(lambda level: 255 * (level > 100)).convert("1")


def encode_image(image, format="PNG", **options):
    """Return the bytes of `image` in `format`, with Pillow's save `options`."""
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def save_image(image, path, **options):
    """Save `image` with Pillow's `options`, creating the directories above `path`. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_class_directories(root, directories, images_per_class=3, size=(20, 16)):
    """Write `images_per_class` files into each of `directories` under `root`, seeded by its last name."""
    for directory in directories:
        class_directory = root / directory
        for index in range(images_per_class):
            save_image(generate_photo(f"{class_directory.name}{index}", size), class_directory / f"{index}.png")
    return root


def write_miniimagenet(root, images_per_class=4):
    """Write <split>/<wnid>/*.jpg under `root`."""
    for split, wnids in MINIIMAGENET_CLASSES.items():
        for wnid in wnids:
            for image_id in range(1, images_per_class + 1):
                name = f"{wnid}{image_id:08d}.jpg"
                save_image(generate_photo(name), root / split / wnid / name)
    return root


def write_cache_pickles(image_directory, root, protocol=2):
    """Convert the miniImageNet in `image_directory` into three cache pickles under `root`, and return their paths."""
    root.mkdir(parents=True, exist_ok=True)
    paths = []
    for split, name in {"train": "train", "val": "validation", "test": "test"}.items():
        files = sorted((image_directory / split).glob("*/*.jpg"))
        rows_by_class = {}
        for row, file in enumerate(files):
            rows_by_class.setdefault(file.parent.name, []).append(row)
        content = {"image_data": np.stack([Image.open(file) for file in files]), "class_dict": rows_by_class}
        path = root / f"mini-imagenet-cache-{name}.pkl"
        path.write_bytes(pickle.dumps(content, protocol))
        paths.append(path)
    return paths


def write_category_pickles(image_directory, root):
    """Convert `image_directory` into five category-split pickles. Two have additional images of the train classes."""
    root.mkdir(parents=True)
    wnids = [wnid for split_wnids in MINIIMAGENET_CLASSES.values() for wnid in split_wnids]
    extra_names = ("train_phase_val", "train_phase_test")
    split_by_name = {"train_phase_train": "train", **dict.fromkeys(extra_names, "train"), "val": "val", "test": "test"}
    for name, split in split_by_name.items():
        # Sorting by image id interleaves the classes.
        files = sorted((image_directory / split).glob("*/*.jpg"), key=lambda file: file.name[9:])
        images = [generate_photo(name + file.name) if name in extra_names else Image.open(file) for file in files]
        content = {
            "data": np.stack(images),
            "labels": [wnids.index(file.parent.name) for file in files],
            "catname2label": {wnid: wnids.index(wnid) for wnid in MINIIMAGENET_CLASSES[split]},
        }
        (root / f"miniImageNet_category_split_{name}.pickle").write_bytes(pickle.dumps(content, 2))
    return root


def write_parquet_files(image_directory, root, wnids):
    """Convert `image_directory` into parquet files whose labels index `wnids`.

    As on Hugging Face, train and validation share every class, and test has additional images.
    """
    import pyarrow.parquet

    (root / "data").mkdir(parents=True)
    files = sorted(image_directory.glob("*/*/*.jpg"), reverse=True)
    for name, shard_files in {"train": files[::2], "validation": files[1::2], "test": files[:3]}.items():
        rows = []
        for file in shard_files:
            data = encode_image(generate_photo("other")) if name == "test" else file.read_bytes()
            rows.append({"image": {"bytes": data, "path": file.name}, "label": wnids.index(file.parent.name)})
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / f"data/{name}-00000-of-00001.parquet")
    return root


def write_ilsvrc(image_directory, root):
    """Write an ILSVRC tree whose files at odd positions, in numerical order, are those of `image_directory`.

    Return `root` and the paths of the CSV lists that select those files.
    """
    list_paths = []
    for split, wnids in MINIIMAGENET_CLASSES.items():
        lines = ["filename,label"]
        for wnid in wnids:
            class_directory = root / "train" / wnid
            for index, file in enumerate(sorted((image_directory / split / wnid).iterdir())):
                unlisted_image = generate_photo(f"unlisted {file.name}")
                save_image(unlisted_image, class_directory / f"{wnid}_{3 ** (2 * index + 1)}.JPEG")
                (class_directory / f"{wnid}_{3 ** (2 * index)}.JPEG").write_bytes(file.read_bytes())
                lines.append(f"{wnid}{2 * index + 1:08d}.jpg,{wnid}")
            save_image(generate_photo("val"), root / f"val/{wnid}/ILSVRC2012_val_00000001.JPEG")
        list_path = root.parent / f"{split}.csv"
        list_path.write_text("\n".join(lines))
        list_paths.append(list_path)
    save_image(generate_photo("other"), root / "train/n01440764/n01440764_18.JPEG")
    return root, list_paths


def write_omniglot(root, images_per_class=3):
    """Write OMNIGLOT_CHARACTERS under `root`."""
    for subset, characters in OMNIGLOT_CHARACTERS.items():
        for alphabet, character_id in characters:
            for image_id in range(1, images_per_class + 1):
                name = f"{alphabet}/character{character_id:02d}/{character_id:04d}_{image_id:02d}.png"
                save_image(generate_drawing(name), root / subset / name)
    return root


def write_cub(root, images_per_class=2):
    """Write CUB_CLASSES with real copies' edge cases: a grey image, its unlisted RGB copy, and an out-of-bounds box."""
    paths = [f"{name}/{name[4:]}_{index}.jpg" for name in CUB_CLASSES for index in range(images_per_class)]
    for path in paths:
        mode = "L" if path == paths[0] else "RGB"
        save_image(generate_photo(path, (120, 90)).convert(mode), root / "images" / path)
    save_image(generate_photo("duplicate"), root / "images" / paths[0].replace(".jpg", "_rgb.jpg"))
    (root / "images.txt").write_text("".join(f"{image_id} {path}\n" for image_id, path in enumerate(paths, 1)))
    boxes = [CUB_BOX] * (len(paths) - 1) + [(100, 70, 40, 30)]
    lines = (" ".join([str(image_id), *(f"{value:.1f}" for value in box)]) for image_id, box in enumerate(boxes, 1))
    (root / "bounding_boxes.txt").write_text("\n".join(lines) + "\n")
    return root


def write_archive(directory, path, prefix=None):
    """Archive `directory` at `path`, under `prefix` or its own name. Members are reversed, as order must not matter."""
    prefix = directory.name if prefix is None else prefix
    files = sorted((file for file in directory.rglob("*") if file.is_file()), reverse=True)
    member_names = {file: f"{prefix}/{file.relative_to(directory).as_posix()}".lstrip("/") for file in files}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for file, name in member_names.items():
                archive.write(file, name)
    else:
        compression = {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])
        with tarfile.open(path, f"w:{compression}") as archive:
            for file, name in member_names.items():
                archive.add(file, name)
    return path


def read_directory_contents(directory):
    """Return the bytes of each file under `directory`, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_published_split(real_data, name):
    """Return the text of the published split file `name`, from the `real_data` directory."""
    with tarfile.open(real_data / "splits.tar.gz") as archive:
        return archive.extractfile(f"splits/{name}").read().decode()


def read_zarr_pixels(store):
    """Read all the images of `store` with the zarr library, independently of the package's readers."""
    return zarr.open_group(store.path / "images.zarr", mode="r")["images"][:]


def get_class_names(store):
    """Return the class names of `store`, by split."""
    return {name: [image_class.name for image_class in split.classes] for name, split in store.manifest.splits.items()}
