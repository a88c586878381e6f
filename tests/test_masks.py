"""Masks become a last channel of class indices, from any layout and any way of saving them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import ExifTags, Image
from test_data import encoded, load, write
from test_layouts import reopened
from test_targets import passed

from raynas import RaynasError
from raynas.data.decoding import Crop
from raynas.data.masks import IGNORED
from raynas.data.splits import TEST

ROWS = range(12)
IMAGES = np.random.default_rng(0).integers(256, size=(12, 16, 24, 3), dtype=np.uint8)
CLASSES = np.zeros((12, 16, 24), np.uint8)
for i in ROWS:
    CLASSES[i, 2:9, i : i + 7] = 1
    CLASSES[i, 11:, 16 - i :] = 2
BINARY = (CLASSES > 0).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [255, 0, 0]], np.uint8)


def folders(root, masks=BINARY, image="images/{:02d}.png", mask="masks/{:02d}.png", images=IMAGES):
    files = {image.format(i): each for i, each in enumerate(images)}
    return write(root, files | {mask.format(i): each for i, each in enumerate(masks)})


def with_palette(indices, colours=COLOURS):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes().ljust(768, b"\x07"))
    return image


def check(dataset, classes=BINARY):
    assert (dataset.shape, dataset.images.masked) == ((3, 16, 24), True)
    assert dataset.images.labels.tolist() == [0] * 12
    pixels = np.asarray(dataset.images.pixels)
    np.testing.assert_array_equal(pixels[..., :3], IMAGES)
    np.testing.assert_array_equal(pixels[..., 3], classes)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{:02d}.png", "masks/{:02d}.png"),
        ("set/imgs/{:02d}.bmp", "set/annotations/{:02d}_mask.png"),
        ("Images/img_{:02d}.png", "Ground Truth/mask_{:02d}.png"),
        ("{:02d}.png", "{:02d}_mask.png"),
        ("case{:02d}/images/a.png", "case{:02d}/labels/a.png"),
    ],
)
def test_masks_are_paired_by_name_and_need_a_task(tmp_path, image, mask):
    check(load(folders(tmp_path, BINARY, image, mask), targets="masks"))
    with pytest.raises(RaynasError, match=r"--task segmentation.*--task classification"):
        load(tmp_path)


@pytest.mark.parametrize("layout", ["{0}/{1}/{2}.png", "{1}/{0}/{2}.png", "{0}_{1}/{2}.png"])
def test_split_folders_are_kept(tmp_path, layout):
    for kind, arrays in (("images", IMAGES), ("masks", BINARY)):
        write(tmp_path, {layout.format("test", kind, i): arrays[i] for i in range(3)})
        write(tmp_path, {layout.format("train", kind, i): arrays[i + 3] for i in range(9)})
    dataset = load(tmp_path, targets="masks")
    check(dataset)
    assert np.flatnonzero(dataset.splits == TEST).tolist() == [0, 1, 2]


def test_classes_named_for_masks_stay_classes_and_masks_in_classes_are_left_out(tmp_path):
    faces = folders(tmp_path / "a", IMAGES[6:], "no_mask/{}.png", "mask/{}.png", IMAGES[:6])
    assert load(faces).classes == ["mask", "no_mask"]
    for name, rows in (("benign", slice(6)), ("malignant", slice(6, 12))):
        folders(tmp_path / "b" / name, BINARY[rows], "{}.png", "{}_mask.png", IMAGES[rows])
    np.testing.assert_array_equal(load(tmp_path / "b", targets="classes").images.pixels, IMAGES)


@pytest.mark.parametrize(
    ("masks", "names", "classes"),
    [
        (BINARY * 255, "0 255", BINARY),
        (BINARY > 0, "0 255", BINARY),
        ([mask * (255 if i % 2 else 1) for i, mask in enumerate(BINARY)], "0 1-255", BINARY),
        (CLASSES, "0 1 2", CLASSES),
        (CLASSES.astype(np.uint16) * 1000, "0 1000 2000", CLASSES),
        (np.array([0, 128, 255], np.uint8)[CLASSES], "0 128 255", CLASSES),
        (COLOURS[CLASSES], "#000000 #008000 #ff0000", CLASSES),
        (list(map(with_palette, CLASSES)), "0 1 2", CLASSES),
        (
            [with_palette(CLASSES[0]), *(with_palette(2 - m, COLOURS[::-1]) for m in CLASSES[1:])],
            "#000000 #008000 #ff0000",
            CLASSES,
        ),
        (
            list(map(with_palette, np.array([0, 1, 255], np.uint8)[CLASSES])),
            "0 1",
            np.array([0, 1, IGNORED])[CLASSES],
        ),
        ([encoded(mask * 255, "JPEG") for mask in BINARY], "0-127 128-255", BINARY),
        (BINARY.repeat(2, 1).repeat(2, 2), "0 1", BINARY),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_values_become_classes_and_reopen_alike(tmp_path, masks, names, classes, stream):
    dataset = load(folders(tmp_path, masks), targets="masks", stream=stream)
    again = reopened(tmp_path, dataset, targets="masks")
    assert dataset.classes == again.classes == names.split()
    assert dataset.fingerprint() == again.fingerprint()
    assert f"({(classes == 0).mean():.1%})" in dataset.describe()
    check(dataset, classes)
    check(again, classes)


def test_antialiased_edges_are_no_classes(tmp_path):
    large = [Image.fromarray(m * 255).resize((60, 40), Image.Resampling.BILINEAR) for m in BINARY]
    dataset = load(folders(tmp_path, large), targets="masks")
    assert dataset.classes == ["0-127", "128-255"]
    assert (dataset.images.pixels[..., 3] == BINARY).mean() > 0.99


def test_blurred_colours_need_their_classes_listed(tmp_path):
    folders(tmp_path, [encoded(COLOURS[mask], "JPEG", subsampling=0) for mask in CLASSES])
    with pytest.raises(RaynasError, match=r"data\.mask_values=#"):
        load(tmp_path, targets="masks")
    check(load(tmp_path, targets="masks", mask_values="#000000,#008000,#ff0000"), CLASSES)


def test_a_mask_is_cropped_with_its_image(tmp_path):
    folders(tmp_path, images=BINARY * 200 + IMAGES[..., 0] // 8)
    settings = {"targets": "masks", "size": 48, "centre": 0.8}
    streamed = load(tmp_path, stream=True, **settings).images.pixels
    np.testing.assert_array_equal(streamed, load(tmp_path, **settings).images.pixels)
    for pixels in (streamed.decoded(), streamed[::-1].decoded([Crop(0.4, 1.2, 0.3, 0.1)] * 12)):
        assert pixels.shape == (12, 48, 48, 2)
        assert ((pixels[..., 0] > 115) == pixels[..., 1]).mean() > 0.98


@pytest.mark.parametrize("masks", [BINARY, np.rot90(BINARY, axes=(1, 2))])
def test_a_mask_turns_with_its_image_if_it_has_the_stored_shape(tmp_path, masks):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images = [encoded(np.rot90(image), exif=exif) for image in IMAGES]
    check(load(folders(tmp_path, masks, images=images), targets="masks"))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (BINARY[:11], r"images/11\.png has no mask"),
        ([*BINARY[:11], BINARY[11, :, :16]], r"masks/11\.png is 16x16, but its image is 24x16"),
        ([*BINARY[:11], b"broken"], r"cannot read the image masks/11\.png"),
        (BINARY * 0, "at least 2 classes"),
    ],
)
def test_masks_that_do_not_fit_are_refused(tmp_path, masks, message):
    with pytest.raises(RaynasError, match=message):
        load(folders(tmp_path, masks), targets="masks")


@pytest.mark.parametrize("row", ["masks/{0:02d}.png,images/{0:02d}.png", "{0:02d}.png,{0:02d}.png"])
def test_a_table_names_masks(tmp_path, row):
    text = "\n".join(["mask_path,photo", *map(row.format, ROWS)])
    write(folders(tmp_path), {"pairs.csv": text.encode()})
    for source in (tmp_path, tmp_path / "pairs.csv"):
        check(load(source, targets="masks"))
        with pytest.raises(RaynasError, match="--task segmentation"):
            load(source)


@pytest.mark.parametrize("column", ["mask", "label"])
def test_parquet_holds_masks_and_a_changed_one_changes_the_fingerprint(tmp_path, column):
    def saved(masks):
        cells = [{"bytes": encoded(mask), "path": None} for mask in masks]
        pq.write_table(pa.table({"image": map(encoded, IMAGES), column: cells}), tmp_path / "a.pq")
        return tmp_path / "a.pq"

    dataset = load(saved(BINARY), targets="masks", stream=True, root=str(tmp_path))
    dataset.images.pixels.prepare()
    check(dataset)
    with pytest.raises(RaynasError, match="--task segmentation"):
        load(tmp_path / "a.pq")
    before = dataset.fingerprint()
    assert reopened(saved(BINARY * 0), dataset, targets="masks").fingerprint() != before


def test_python_passes_masks_in_which_negative_pixels_have_no_class():
    masks = torch.from_numpy(np.array([0, 1, -100])[CLASSES])
    examples = [{"image": image, "mask": mask} for image, mask in zip(IMAGES, masks, strict=True)]
    for data in ((IMAGES, masks), list(zip(IMAGES, masks, strict=True)), examples):
        check(passed(data, targets="masks"), np.array([0, 1, IGNORED])[CLASSES])
        with pytest.raises(RaynasError, match='task="segmentation"'):
            passed(data)
