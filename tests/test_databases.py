"""Two-session databases: layouts, patterns, manifests and protocols."""

import shutil

import numpy as np
import pytest
from palms import tongji, write_database
from PIL import Image

from raynas import RaynasError
from raynas.data.dataset import load_database, load_dataset
from raynas.data.sources import DataSettings
from raynas.data.splits import TEST, TRAIN, VALIDATION
from raynas.schema import validated
from raynas.study.databases import open_databases

NAMES = {
    "tongji": tongji,
    "polyu2": lambda i, s, n: f"PolyU_{i:03d}_{'FS'[s - 1]}_{n:02d}.BMP",
    "polyu-ms": lambda i, s, n: f"Multispectral_G/{i:03d}/{s}_{n:02d}_s.bmp",
    "polyu-3d:mci": lambda i, s, n: f"Sub3D/Sub3D_{'I' * s}_{i}_{n - 1}.dat",
    "s{session}/{identity}-{sample}": lambda i, s, n: f"all/s{s}/{i}-{n + 8}.png",
    "{identity}_{sample}.bmp": lambda i, s, n: f"{i:04d}_{3 * s + n + 4}.bmp",
    "halves": lambda i, s, n: f"{i:02d}/{3 * s + n + 4}.png",
}


def settings(source, layout=None):
    return validated(DataSettings, {"source": str(source), "layout": layout})


@pytest.mark.parametrize("layout", NAMES)
def test_a_layout_gives_each_image_its_identity_and_session(layout, tmp_path):
    rows = write_database(tmp_path, NAMES[layout], identities=(2, 10, 31))
    (tmp_path / ".DS_Store").touch()
    dataset = load_database(settings(tmp_path, layout))
    identities = (int(dataset.classes[label]) for label in dataset.images.labels)
    found = zip(dataset.names(), identities, 1 + (dataset.splits == TEST), strict=True)
    assert sorted(found) == sorted(rows)
    assert dataset.shape == (1, 128, 128)


@pytest.fixture
def listed(tmp_path):
    rows = write_database(tmp_path, lambda i, s, n: f"Palms/é {i}/s{s}_{n}.png")
    text = "\n".join(["path,identity,session", *(f"{p},{i:03d},{s}" for p, i, s in rows)])
    (tmp_path / "list.csv").write_text(text)
    return tmp_path / "list.csv"


def test_a_manifest_saved_by_excel_reads_like_a_clean_one(listed):
    clean, (header, *lines) = load_database(settings(listed)), listed.read_text().split("\n")
    lines = [line.replace(",00", ", ").replace("/", "\\").upper() + ",x" for line in lines[::-1]]
    rows = ["My palms,,,", ",,,", header.title() + ",Note", *lines[:4], "", ",,,", *lines[4:]]
    saved = listed.with_name("SAVED.CSV")
    saved.write_text("\ufeff" + "\r\n".join(rows).replace(",", ";"))
    excel = load_database(settings(saved))
    assert (excel.fingerprint(), excel.classes) == (clean.fingerprint(), ["1", "2", "3"])


def test_numbers_are_one_identity_however_a_spreadsheet_shows_them(listed):
    text = listed.read_text().replace("003,1", '"1,500",1').replace("003,2", "1500.0,2.0")
    listed.write_text(text)
    assert load_database(settings(listed)).classes == ["1", "2", "1500"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("identity", "palm", "needs a header with the columns path, identity, session"),
        ("s2_3.png,003,2", "s2_9.png,003,2", r"line 19 of .* names Palms/é 3/s2_9\.png"),
        ("s2_3.png,003,2", "s2_3.png,,2", "line 19 of .* has no identity"),
        ("s2_3.png,003,2", "s2_3.png,3,5,2", "line 19 of .* more cells"),
        ("s2_3.png,003,2", "s2_3.png,003,3/4/2020", "the session '3/4/2020'"),
        ("s2_3.png,003,2", "s1_1.png,003,2", r"lists Palms/é 3/s1_1\.png twice"),
        ("003,2", "1.23E+11,2", r"1\.23E\+11, which may have been rounded"),
        ("003,2", "003,1", r"identity 3 \(of Palms/é 3/s1_1\.png\) has no image in a later"),
        ("002,1", "002,2", "identity 2 .* has no image in the first session"),
    ],
)
def test_a_fault_in_a_manifest_is_named(listed, old, new, message):
    listed.write_text(listed.read_text().replace(old, new))
    with pytest.raises(RaynasError, match=message):
        load_database(settings(listed))


def test_faults_in_a_folder_are_named(tmp_path):
    write_database(root := tmp_path / "tongji", tongji)
    shutil.copy(root / "session1/00012.bmp", root / "session2/00013.bmp")
    for load in (load_database, lambda data: load_dataset(data, 0)):
        with pytest.raises(RaynasError, match=r"1/00012\.bmp and session2/00013\.bmp are the same"):
            load(settings(root, "tongji"))
    with pytest.raises(RaynasError, match=r"no file .* fits the layout polyu2, as PolyU_001_F"):
        load_database(settings(root, "polyu2"))
    with pytest.raises(RaynasError, match="did you mean 'tongji'"):
        settings(root, "tongi")

    write_database(root := tmp_path / "3d", NAMES["polyu-3d:mci"])
    with pytest.raises(RaynasError, match="choose from polyu-3d:mci, polyu-3d:gci"):
        load_database(settings(root, "polyu-3d"))
    (root / "Sub3D/Sub3D_II_2_1.dat").write_bytes(bytes(60_000))
    with pytest.raises(RaynasError, match=r"Sub3D_II_2_1\.dat has 60,000 bytes, not 65,536"):
        load_database(settings(root, "polyu-3d:st"))

    for name, _, _ in write_database(root := tmp_path / "hands", NAMES["polyu2"]):
        Image.open(root / name).resize((384, 284)).save(root / name)
    with pytest.raises(RaynasError, match="whole hands"):
        load_database(settings(root, "polyu2"))


def test_bands_and_representations_are_databases_of_their_own(tmp_path):
    for band in "GI":
        write_database(
            tmp_path / "ms", lambda i, s, n, b=band: f"Multispectral_{b}/{i}/{s}_{n}_s.bmp"
        )
    write_database(tmp_path / "deep", NAMES["polyu-3d:mci"], samples=1)
    given = [settings(tmp_path / "ms", "polyu-ms"), settings(tmp_path / "deep", "polyu-3d")]
    found = {database.name: len(database.dataset.images) for database in open_databases(given)}
    assert found == {"ms G": 18, "ms I": 18} | {f"deep {r}": 6 for r in ("MCI", "GCI", "ST", "CST")}


def test_the_protocols_and_a_search_s_splits(tmp_path):
    write_database(tmp_path, tongji, identities=(1, 2), samples=6)
    [database] = open_databases([settings(tmp_path, "tongji")])
    for arguments, templates, probes in (
        (["separate"], range(6), range(6, 12)),
        (["mixed"], range(7), range(7, 12)),
        (["separate", 4], range(4), range(6, 12)),
        (["mixed", 4], [0, 1, 2, 3, 6], range(7, 12)),
    ):
        for found, rows in zip(database.split(*arguments), (templates, probes), strict=True):
            assert found.tolist() == [*rows, *np.add(rows, 12)]
    splits = load_dataset(database.settings, 0).splits.reshape(2, 2, 6)
    assert (splits[:, 1] == TEST).all()
    assert np.sort(splits[:, 0]).tolist() == [[TRAIN] * 4 + [VALIDATION] * 2] * 2
