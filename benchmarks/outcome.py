"""The network that a user ends up with, beside the best that they could train in the same time.

    taskset -c 0 python benchmarks/outcome.py DIR CACHE [pretrained scratch latency time]

Each contender is a whole command on one core. raynas's networks are exported, and the files are
judged on images that no contender has seen. Rows are kept in CACHE, and used again. Defaults were
chosen with seeds from 100, which keep back training images in place of test images.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import timm
from metering import cached
from outcome_data import NAMES, folders
from PIL import Image, ImageOps
from workloads import print_table

import raynas
from raynas.engine.runtimes import LatencySettings, one_pass, onnx_pass, time_passes
from raynas.supernet.inputs import Example

# The seconds that each contender has, by the limit on MACs, and from scratch.
SECONDS, SCRATCH_SECONDS = {10e6: 180, 20e6: 360, 50e6: 180}, 120
LATENCY = 10e6, 1.15  # the limit is so many times the latency of the stock model for these MACs
STOCK = "mobilenetv3_small_100.lamb_in1k"
STOCK_SIDES = {10e6: 80, 20e6: 128, 50e6: 192}  # no other stock model validated better
FLOORS = {"flowers": 0.89, "cifar10": 0.82}  # under 20M MACs, in six minutes
NOISE = 2  # standard errors
missed = []


def command(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def judged(file, kept):
    """Return an ONNX file's accuracy, by what the file says of its input."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    about = json.loads(session.get_modelmeta().custom_metadata_map["raynas.json"])
    reading, hits = about["preprocessing"], []
    for path in sorted(kept.glob("*/*")):
        image = Image.open(path).convert(reading["mode"])
        pixels = np.atleast_3d(ImageOps.fit(image, reading["size"][::-1], Image.BILINEAR))
        images = pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255
        [logits] = session.run(None, {"images": images})
        hits.append(about["classes"][logits.argmax()] == path.parent.name)
    return {"accuracy": np.mean(hits), "images": len(hits), "file": file, "shape": about["shape"]}


def searched(args, name, seed, seconds, *options, whole_front=False):
    """Return a row for the best network of a search, or for each of its front."""
    given, kept = folders(args.data, args.cache, name, seed)
    label = " ".join(map(str, ["raynas", name, seed, seconds, *options]))

    def compute():
        shutil.rmtree(run := args.cache / "runs" / label, ignore_errors=True)
        began = time.monotonic()
        timed = [f"--time={seconds}s", f"--seed={seed}", *options]
        printed = command("-m", "raynas", "search", "--data", given, "--out", run, *timed)
        spent = {"seconds": time.monotonic() - began, "printed": printed}
        rows = []
        for place, row in enumerate(pq.read_table(run / "front.parquet").to_pylist()):
            if whole_front or not place:
                file = raynas.export(run, place, format="onnx")
                rows.append({"macs": row["macs"], **judged(file, kept), **spent})
        return rows

    return cached(args.cache / f"{label}.json", compute)


def peer(args, name, seed, seconds, *options):
    given, kept = folders(args.data, args.cache, name, seed)
    options = *options, f"--recipe={args.recipe}", *["--flip"] * (name != "fashion")
    script = Path(__file__).with_name("outcome_peers.py")

    def compute():
        printed = command(script, given, kept, f"--seconds={seconds}", f"--seed={seed}", *options)
        return list(map(json.loads, printed.splitlines()))

    label = " ".join(map(str, ["peer", name, seed, seconds, *options]))
    return cached(args.cache / f"{label}.json", compute)


def stock(args, name, seed, seconds, side):
    return peer(args, name, seed, seconds, f"--model={STOCK}", f"--side={side}")[0]


def shown(rows):
    return ", ".join(f"{100 * row['accuracy']:.1f}" for row in rows)


def lead(ours, theirs, what):
    """Return our mean lead in points. It is a miss if we are behind beyond the images' noise."""
    own, other = (np.mean([row["accuracy"] for row in rows]) for rows in (ours, theirs))
    noise = np.sqrt(2 * own * (1 - own) / sum(row["images"] for row in ours))
    require(own > other - NOISE * noise, f"{what}: behind beyond noise")
    return f"{100 * (own - other):+.1f} ± {100 * noise:.1f}"


def require(holds, what):
    missed.extend([] if holds else [what])


def pretrained(args):
    table, sizes, leads, slopes = [], [], [], []
    for name in args.sets:
        curves = []
        for limit in args.limits:
            seconds, seeds = args.seconds or SECONDS[limit], args.seeds
            option = f"--limit=macs={limit:.0f}"
            ours = [searched(args, name, seed, seconds, option)[0] for seed in seeds]
            theirs = [stock(args, name, seed, seconds, STOCK_SIDES[limit]) for seed in seeds]
            row = {"Data": name, "Limit": f"{limit / 1e6:g}M", "raynas": shown(ours)}
            gap = lead(ours, theirs, f"{name} under {row['Limit']}")
            table.append(row | {"Stock": shown(theirs), "Lead": gap})
            curves.append(
                [
                    np.mean([x[key] for x in rows])
                    for rows in (ours, theirs)
                    for key in ("accuracy", "macs")
                ]
            )
            if limit == 20e6 and seconds == 360:
                require(curves[-1][0] >= FLOORS.get(name, 0), f"{name}: under its floor")
        if len(curves) > 1:  # the stock models' accuracy is taken to be linear in log MACs
            own, macs, other, other_macs = np.transpose(curves)
            slopes.append(np.polyfit(np.log(other_macs), other, 1)[0])
            sizes += list(np.log(macs / other_macs))
            leads += list(own - other)
    print_table(table)
    if slopes:  # they are pooled, since one may be near zero
        ratio = np.exp(np.mean(sizes) - np.mean(leads) / np.mean(slopes))
        print(f"The same accuracy with {ratio:.2f} of the MACs")
        require(ratio <= 2 / 3, "more than two thirds of the MACs")


def scratch(args):
    table, leads, budgets = [], [], (20e6, 10e6, 5e6)
    for name in args.sets:
        ours, whole, split = [], [], []
        for seed in args.seeds:
            common = args, name, seed, args.seconds or SCRATCH_SECONDS
            front = searched(*common, "--limit=macs=20M", "--no-pretrained", whole_front=True)
            fitting = [next((x for x in front if x["macs"] <= b), {"accuracy": 0}) for b in budgets]
            ours.append(fitting)
            whole += peer(*common, "--macs", budgets[0])
            split.append(peer(*common, "--macs", *budgets))
            leads += [
                a["accuracy"] - b["accuracy"] for a, b in zip(fitting, split[-1], strict=True)
            ]
        best = [front[0] for front in ours]
        table.append(
            {
                "Data": name,
                "raynas at 20M, 10M and 5M": "; ".join(map(shown, ours)),
                "A ResNet with the whole time": shown(whole),
                "Lead": lead(best, whole, f"{name} from scratch"),
                "Three with a third each": "; ".join(map(shown, split)),
            }
        )
    print_table(table)
    print(f"Over three budgets, the lead is {100 * np.mean(leads):+.1f} points")
    require(np.mean(leads) >= 0.01, "under a point ahead over three budgets")


def milliseconds(side, rows=()):
    """Return the latency of the stock model, and of these exported files in turn with it."""
    settings = LatencySettings(runtime="onnxruntime")
    model = timm.create_model(STOCK, num_classes=10)
    passes = [one_pass(model, Example.of_images((3, side, side)), settings)]
    for row in rows:
        images = Example.of_images(row["shape"]).noise(1)
        passes.append(onnx_pass(Path(row["file"]).read_bytes(), images, settings))
    return time_passes(passes, settings)


def limited(args, name, seed, seconds):
    """Return a limit on latency, and the front under it. A shared host's speed drifts, so the
    limit is set just before the search.
    """
    macs, slack = LATENCY
    file = args.cache / f"limit {name} {seed}.json"
    limit = cached(file, lambda: round(slack * milliseconds(STOCK_SIDES[macs])[0], 2))
    options = f"--limit=latency={limit}ms", "--set=latency.runtime=onnxruntime"
    return limit, searched(args, name, seed, seconds, *options, whole_front=True)


def latency(args):
    table, (macs, slack) = [], LATENCY
    side, seconds = STOCK_SIDES[macs], args.seconds or SECONDS[macs]
    for name in args.sets:
        common = [(args, name, seed, seconds) for seed in args.seeds]
        limits, fronts = zip(*(limited(*own) for own in common), strict=True)
        ours, theirs = [front[0] for front in fronts], [stock(*own, side) for own in common]
        reference, *times = milliseconds(side, [row for front in fronts for row in front])
        slowest = max(times) / reference / slack  # which cancels a change in the load
        require(slowest <= 1, f"{name}: a network takes {slowest:.0%} of the limit")
        row = {"Data": name, "Limits, ms": ", ".join(map(str, limits)), "raynas": shown(ours)}
        gap = lead(ours, theirs, f"{name} under a latency limit")
        table.append(row | {"Stock": shown(theirs), "Lead": gap, "Slowest": f"{slowest:.0%}"})
    print_table(table)


def durations(args):
    table = []
    for name, seed in product(args.sets, args.seeds):
        rows = {x: searched(args, name, seed, x, "--limit=macs=20000000")[0] for x in args.times}
        table.append({"Data": name, "Seed": seed})
        for seconds, row in rows.items():
            table[-1][f"--time {seconds}s"] = f"{shown([row])} in {row['seconds']:.0f} s"
            require(abs(row["seconds"] / seconds - 1) <= 0.1, f"{name}: {seconds} s is not kept")
            for shorter in (x for x in rows if 3 * x <= seconds):
                lead([row], [rows[shorter]], f"{name}: {seconds} s against {shorter} s")
    print_table(table)


def main():
    parts = {"pretrained": pretrained, "scratch": scratch, "latency": latency, "time": durations}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=lambda name: Path(name).resolve())
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--sets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[7, 8])
    parser.add_argument("--limits", nargs="+", type=float, choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--seconds", type=int, help="for every contender")
    parser.add_argument("--times", nargs="+", type=int, default=[120, 360, 1200])
    parser.add_argument("--recipe", choices=["usual", "best"], default="best", help="the peers'")
    args = parser.parse_args()
    for part in args.parts or parts:
        parts[part](args)
    print(*(f"Missed: {what}" for what in missed), sep="\n")
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
