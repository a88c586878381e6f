import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from raynas import RaynasError
from raynas.data.dataset import load_dataset
from raynas.data.decoding import decode
from raynas.data.sources import DataSettings
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION

PIXELS = np.random.default_rng(0).integers(256, size=(60, 6, 9, 3), dtype=np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else encoded(content))
    return root


def two_classes(prefix="", rows=range(40)):
    return {f"{prefix}{'ab'[i % 2]}/{i:02d}.png": PIXELS[i] for i in rows}


def load(source, seed=0, **settings):
    return load_dataset(DataSettings(source=str(source), **settings), seed)


def test_splits_are_stratified_and_seeded(digits):
    assert (digits.shape, digits.classes) == ((1, 8, 8), list("0123456789"))
    for label in range(10):
        counts = np.bincount(digits.splits[digits.images.labels == label])
        assert counts == pytest.approx(counts.sum() * np.array([0.7, 0.15, 0.15]), abs=2)
    assert load("digits").fingerprint() == digits.fingerprint() != load("digits", 1).fingerprint()


def test_a_subset_keeps_the_classes_in_proportion(digits):
    subset = digits.split(TRAIN).sample(100, np.random.default_rng(0))
    assert np.bincount(subset.labels) == pytest.approx([10] * 10, abs=1)
    assert len({image.tobytes() for image in subset.pixels}) == 100


def test_a_folder_and_parquet_give_the_same_images(tmp_path):
    files = dict(sorted(two_classes().items()))
    clutter = {".DS_Store": b"x", "a/._00.png": b"x", "a/Thumbs.db": b"x", "__MACOSX/a/1.png": b"x"}
    folder = load(write(tmp_path / "photos", files | clutter))
    np.testing.assert_equal(folder.images.pixels, np.array(list(files.values())))
    images = [encoded(image) for image in files.values()]
    for column in (images, [{"bytes": image, "path": None} for image in images]):
        pq.write_table(pa.table({"image": column, "label": [n[0] for n in files]}), tmp_path / "t")
        assert load(tmp_path / "t").fingerprint() == folder.fingerprint()
    assert (folder.classes, folder.shape, folder.ignored) == (["a", "b"], (3, 6, 9), 1)


def test_copies_of_an_image_never_land_in_two_splits(tmp_path):
    dataset = load(
        write(tmp_path, two_classes() | {f"a/copy {i}.PNG": PIXELS[2 * i] for i in range(20)})
    )
    used = dataset.images.pixels[dataset.splits != DUPLICATE]
    assert len(used) == len({image.tobytes() for image in used}) == 40


def test_ready_made_splits_are_kept(tmp_path):
    write(tmp_path, two_classes("train/", range(41)) | two_classes("Test/", range(40, 50)))
    dataset = load(tmp_path)
    assert dataset.classes == ["a", "b"]
    assert [name.startswith("Test") for name in dataset.names()] == (
        dataset.splits == TEST
    ).tolist()
    assert np.bincount(dataset.splits).tolist() == [34, 6, 10, 1]  # train/a/40.png is in Test too


def test_tiny_classes_train_first_and_still_fill_the_other_splits(tmp_path):
    files = {f"c{i // 2}/{i}.png": PIXELS[i] for i in range(41)}
    dataset = load(write(tmp_path, files))
    assert set(dataset.split(TRAIN).labels) == set(range(21))
    assert len(dataset.split(VALIDATION)) == 6
    assert len(dataset.split(TEST)) >= 5


def test_the_size_is_the_median_image_s_within_64_unless_given(tmp_path):
    sizes = [(200, 100)] * 12 + [(30, 500), (7, 7)]
    files = {f"{i % 2}/{i}.png": Image.new("L", size, i) for i, size in enumerate(sizes)}
    assert load(write(tmp_path, files)).shape == (1, 32, 64)
    assert load(tmp_path, size="10x12").shape == (1, 10, 12)


def test_every_mode_decodes_to_what_a_viewer_shows():
    red, grey = Image.new("RGB", (2, 2), (255, 0, 0)), np.full((2, 2), 128 * 257, np.uint16)
    cases = [
        (encoded(red.convert("P")), [255, 0, 0]),
        (encoded(red.convert("CMYK"), "TIFF"), [255, 0, 0]),
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), [255, 255, 255]),
        (encoded(Image.new("1", (2, 2), 1)), [255]),
        (encoded(grey), [128]),
    ]
    assert [decode(file, "x")[0, 0].tolist() for file, _ in cases] == [pixel for _, pixel in cases]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    np.testing.assert_equal(decode(encoded(PIXELS[0], exif=exif), "x"), np.rot90(PIXELS[0], -1))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (two_classes() | {"b/bad.jpg": b"not an image"}, "b/bad.jpg: not a known format"),
        (two_classes() | {"b/cut.png": encoded(PIXELS[50])[:90]}, "b/cut.png: .*truncated"),
        (two_classes() | {"c/notes.txt": b""}, "c holds no images"),
        (two_classes() | {"loose.png": PIXELS[50]}, "loose.png has no class"),
        (two_classes("train/") | {"val/c/1.png": PIXELS[50]}, "'c' has held-out images but none"),
        (two_classes("train/") | two_classes("extra/"), "also 'extra'"),
        ({"a/1.png": PIXELS[0]}, "at least 2 classes"),
        ({f"{i % 2}/{i}.png": PIXELS[i % 2] for i in range(20)}, "duplicates left out: 18"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, files, message):
    with pytest.raises(RaynasError, match=message):
        load(write(tmp_path, files))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"img": [b""], "label": [1]}, "data.image_column: .*img"),
        ({"image": [b"", b""], "label": [1, None]}, "row 1 .* 'label' is None"),
        ({"image": ["a.png", "b.png"], "label": [1, 2]}, "row 0 .* not an image file's bytes"),
        ({"image": [encoded(PIXELS[0]), b"x"], "label": [1, 2]}, "image row 1"),
    ],
)
def test_a_bad_parquet_file_is_explained(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(RaynasError, match=message):
        load(tmp_path / "t.parquet")


def test_images_too_large_for_memory_are_refused_at_once_if_streaming_is_off(tmp_path):
    rows = 100_000
    pq.write_table(pa.table({"image": [b"x"] * rows, "label": np.arange(rows) % 2}), tmp_path / "t")
    with pytest.raises(RaynasError, match=r"lower data\.size"):
        load(tmp_path / "t", size=2048, stream=False)


def test_an_image_past_the_limit_is_refused_by_its_header():
    Image.new("1", (10_000, 8_910)).save(file := io.BytesIO(), "png")
    with pytest.raises(RaynasError, match=r"huge\.png: it has more than 89 million pixels"):
        decode(file.getvalue(), "huge.png", (8, 8))
