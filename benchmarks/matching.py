"""The measures and the baselines at Tongji's size: 6,000 probes against 6,000 templates.

    python benchmarks/matching.py [--models compcode ordinal rloc lldp palmnet]

Embeddings are random, of 1,280 values. Images are noise, since no step's time depends on them.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from sklearn.metrics import roc_curve
from workloads import print_table, process_kb

from raynas.biometrics.measures import cosine, measure
from raynas.study.contenders import BASELINES


def timed(work):
    """Its seconds, and by how many MB it raised the peak memory."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before, began = process_kb("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - began, (process_kb("VmHWM") - before) / 1e3


def apart(function, argument):
    """In a new process, which has no freed memory to use again."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def embeddings(count):
    rng, labels = np.random.default_rng(0), np.arange(count) // 10
    centres = rng.standard_normal((count // 10, 1280), np.float32)[labels]
    return *(centres + 3 * rng.standard_normal(centres.shape, np.float32) for _ in range(2)), labels


def raynas_measures(count):
    probes, templates, labels = embeddings(count)
    return timed(lambda: measure(cosine(probes, templates), labels, labels))


def sklearn_roc(count):
    probes, templates, labels = embeddings(count)
    return timed(
        lambda: roc_curve((labels[:, None] == labels).ravel(), (probes @ templates.T).ravel())
    )


def baseline(name):
    probes, templates = torch.randint(256, (2, 6000, 128, 128), dtype=torch.uint8)
    labels = np.arange(6000) // 10
    return timed(lambda: measure(BASELINES[name](probes, templates, 12), labels, labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=BASELINES, default=["compcode"])
    models = parser.parse_args().models
    results = {
        "All measures from embeddings": (small := apart(raynas_measures, 6000)),
        "The same, 10 times the pairs": (large := apart(raynas_measures, 19_000)),
        "scikit-learn's ROC alone": apart(sklearn_roc, 6000),
    } | {name: apart(baseline, name) for name in models}
    print_table(
        [
            {"Work": n, "Seconds": f"{s:.1f}", "Further MB": f"{mb:.0f}"}
            for n, (s, mb) in results.items()
        ]
    )
    met = small[0] < 5 and small[1] < 1000 and large[1] < small[1] + 100
    raise SystemExit(not (met and results.get("compcode", [0])[0] < 120))


if __name__ == "__main__":
    main()
