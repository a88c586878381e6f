"""The measures, the hand-crafted baselines and the curvature images."""

import numpy as np
import pytest
import torch
from palms import capture, palm
from scipy.optimize import brentq
from sklearn.metrics import roc_curve
from toys import score_of

from raynas import RaynasError
from raynas.biometrics import measures
from raynas.biometrics.codes import competitive_code, orientations
from raynas.biometrics.measures import cosine, measure
from raynas.data.curvature import curvature_image, curvatures, surface_types
from raynas.study.contenders import BASELINES
from raynas.tasks.identification import Identification

ALL = slice(None)


def sklearn_eer(genuine, scores):
    far, tar, _ = roc_curve(genuine.ravel(), scores.ravel(), drop_intermediate=False)
    place = brentq(lambda t: np.interp(t, range(len(far)), far + tar) - 1, 0, len(far) - 1)
    return np.interp(place, range(len(far)), far)


def of_matrix(scores, probes, templates, **options):
    return measure(lambda rows, columns: scores[rows][:, columns], probes, templates, **options)


@pytest.mark.parametrize("seed", range(12))
def test_the_measures_equal_scikit_learn_s_with_and_without_ties(seed, monkeypatch):
    monkeypatch.setattr(measures, "_BLOCK", 64)
    monkeypatch.setattr(measures, "_GROUP", 5)
    rng = np.random.default_rng(seed)
    probes, templates = rng.integers(6, size=23) * 3, rng.permutation(np.arange(17) % 7) * 3
    genuine = probes[:, None] == templates
    scores = (rng.normal(size=genuine.shape) + genuine * (seed % 4)).round(seed % 3).astype("f4")
    found = of_matrix(scores, probes, templates, far=0.1)
    assert found.eer.value == pytest.approx(sklearn_eer(genuine, scores), abs=1e-9)
    far, tar, _ = roc_curve(genuine.ravel(), scores.ravel(), drop_intermediate=False)
    assert found.tar.value == pytest.approx(tar[far <= 0.1].max())

    best = np.column_stack([scores[:, templates == 3 * i].max(1) for i in range(7)])
    own = probes[:, None] == 3 * np.arange(7)
    assert found.eer_best_match.value == pytest.approx(sklearn_eer(own, best), abs=1e-9)
    ranks = (best >= best[own][:, None]).sum(1)
    assert found.cmc.tolist() == pytest.approx([(ranks <= k).mean() for k in range(1, 8)])
    assert found.arr.value == found.cmc[0]


def test_embeddings_that_say_nothing_identify_no_one():
    labels = np.arange(12) // 3
    found = measure(cosine(np.ones((12, 5)), np.ones((12, 5))), labels, labels)
    assert (found.arr.value, found.eer.value, found.tar.value) == (0, 0.5, 0)
    with pytest.raises(RaynasError, match="the identity 3 has none"):
        measure(cosine(np.ones((12, 5)), np.ones((9, 5))), labels, labels[:9])


def test_intervals_are_over_identities_not_images():
    labels = np.arange(800) // 20
    scores = (labels[:, None] == np.arange(40)) * np.where(labels % 2, 1, -1)[:, None]
    found = of_matrix(scores.astype("f4"), labels, np.arange(40))
    for estimate in (found.arr, found.eer, found.eer_best_match, found.tar):
        assert estimate.value == 0.5
        assert estimate.high - estimate.low == pytest.approx(
            2 * 1.96 * (0.25 / 40) ** 0.5, abs=0.04
        )


def test_a_search_s_metrics_match_each_image_against_the_others():
    labels = torch.arange(41) // 2  # the last has no mate
    embeddings = torch.randn(21, 6)[labels] + 0.7 * torch.randn(41, 6)
    unit = torch.nn.functional.normalize(embeddings - embeddings.mean(0))
    scores, same = (unit @ unit.T).fill_diagonal_(-2)[:40], (labels[:, None] == labels)[:40]
    rate = sklearn_eer(same[scores > -2].numpy(), scores[scores > -2].numpy())
    found = (labels[scores.argmax(1)] == labels[:40]).double().mean().item()
    assert score_of(Identification(21), embeddings, labels)[:3:2] == pytest.approx((found, rate))
    assert score_of(Identification(21, "eer"), embeddings, labels).merit == pytest.approx(-rate)


@pytest.mark.parametrize("direction", range(6))
def test_competitive_code_finds_a_dark_line_s_direction(direction):
    y, x = np.mgrid[:128, :128] - 66
    across = x * np.cos(direction * np.pi / 6) + y * np.sin(direction * np.pi / 6)
    image = torch.tensor(200 - 100 * np.exp(-(across**2) / 8)).byte()[None]
    assert orientations(image)[0, 16, 16] == direction
    assert orientations(255 - image)[0, 16, 16] != direction


@pytest.mark.parametrize("vnni", {False, torch.cpu._is_vnni_supported()})
def test_competitive_code_is_the_angular_distance_at_the_best_shift(vnni, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    images = torch.tensor(np.stack([palm(1, noise=3), palm(2, noise=3)]))
    a, b = orientations(images).numpy()
    distances = []
    for dy, dx in np.ndindex(3, 3):
        here, there = (
            np.s_[
                max(s * (dy - 1), 0) : 32 + min(s * (dy - 1), 0),
                max(s * (dx - 1), 0) : 32 + min(s * (dx - 1), 0),
            ]
            for s in (1, -1)
        )
        gaps = abs(a[here] - b[there])
        distances.append(np.minimum(gaps, 6 - gaps).mean() / 3)
    found = competitive_code(images[:1], images[1:], 4)(np.array([0]), ALL)
    assert found.item() == pytest.approx(1 - min(distances))


@pytest.fixture(scope="module")
def sessions():
    rng, labels = np.random.default_rng(0), np.arange(24) // 2
    later, first = (np.stack([capture(i, rng, x) for i in labels]) for x in (True, False))
    return torch.tensor(later), torch.tensor(first), labels


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_knows_palms_under_shifts_rotations_and_other_light(name, sessions):
    probes, templates, labels = sessions
    found = measure(BASELINES[name](probes, templates, 12), labels, labels)
    assert found.arr.value >= (0.8 if name == "palmnet" else 1)
    assert found.eer_best_match.value <= (0.2 if name == "palmnet" else 0.01)


@pytest.mark.parametrize("name", ["compcode", "ordinal", "rloc", "lldp"])
def test_the_shift_search_undoes_a_shift_and_light_does_not_matter(name):
    template = torch.tensor(palm(1))[None]
    views = [palm(1), palm(1, gain=0.6, slope=0.1), palm(1, (8, -8)), palm(2)]
    probes = torch.tensor(np.stack(views))
    same, lit, moved, other = BASELINES[name](probes, template, 12)(np.arange(4), ALL).ravel()
    unsearched = BASELINES[name](probes, template, 0)(np.array([2]), ALL).item()
    assert same == pytest.approx(1)
    assert min(lit, moved) > other + 0.6 * (same - other) > unsearched


Y, X = np.mgrid[-64:64, -64:64].astype(float)
INSIDE = np.s_[8:-8, 8:-8]


@pytest.mark.parametrize(
    ("depth", "mean", "gaussian", "kind"),
    [
        (np.sqrt(200**2 - X**2 - Y**2), -1 / 200, 1 / 200**2, 1),
        (-np.sqrt(200**2 - X**2 - Y**2), 1 / 200, 1 / 200**2, 7),
        (np.sqrt(150**2 - X**2), -1 / 300, 0, 2),
        (-np.sqrt(150**2 - Y**2), 1 / 300, 0, 8),
        (3 + X / 7 - Y / 3, 0, 0, 5),
    ],
    ids=["sphere", "bowl", "cylinder", "gutter", "plane"],
)
def test_curvature_of_known_surfaces(depth, mean, gaussian, kind):
    h, k = curvatures(depth)
    np.testing.assert_allclose(h[INSIDE], mean, rtol=0.01)
    np.testing.assert_allclose(k[INSIDE], gaussian, rtol=0.01)
    assert (surface_types(h, k)[INSIDE] == kind).all()
    assert (curvature_image(depth, "st")[INSIDE] == round(255 * (kind - 1) / 8)).all()


def test_a_saddle_and_a_groove():
    h, k = curvatures(X * Y / 100)
    np.testing.assert_allclose(k[INSIDE], -1e-4 / (1 + (X**2 + Y**2)[INSIDE] / 1e4) ** 2, rtol=1e-3)
    assert surface_types(h, k)[[64, 100, 100], [64, 100, 28]].tolist() == [6, 3, 9]
    groove = -np.exp(-(X**2) / 18)
    mci = curvature_image(groove, "mci")
    assert mci[:, 64].min() > 200 and mci[:, 70].max() < 100 and abs(int(mci[0, 0]) - 128) <= 1
    assert len(np.unique(curvature_image(np.sin(X / 9) + np.sin(Y / 7), "cst"))) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_scores_alike_on_a_gpu(name, sessions):
    probes, templates, _ = sessions
    scores = [
        BASELINES[name](probes.to(device), templates.to(device), 12)(np.arange(4), ALL)
        for device in ("cpu", "cuda")
    ]
    np.testing.assert_allclose(*scores, rtol=0.02)
