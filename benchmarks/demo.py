"""The default search on digits through the command line: its time, and its export's accuracy.

    python benchmarks/demo.py

The export is loaded by a process that cannot import raynas, and scored on the run's test split.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SECONDS, ACCURACY = 60, 0.95
SCORE = """
import sys
sys.modules["raynas"] = None
import pyarrow.parquet as pq, torch
from sklearn.datasets import load_digits
test = pq.read_table(sys.argv[1] + "/splits")["split"].to_numpy() == "test"
digits, model = load_digits(), torch.export.load(sys.argv[1] + "/exports/network-0.pt2").module()
logits = model(torch.tensor(digits.images[test, None] / 16).float())
print((logits.argmax(1).numpy() == digits.target[test]).mean())
"""


def timed(*arguments):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began, done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    met = True
    print("| Seed | search | export | Test accuracy |\n|---|---|---|---|")
    for seed in range(parser.parse_args().seeds):
        with TemporaryDirectory() as folder:
            run = Path(folder, "run")
            search, _ = timed(
                "-m", "raynas", "search", "--data=digits", f"--seed={seed}", "--out", run
            )
            export, _ = timed("-m", "raynas", "export", run)
            accuracy = float(timed("-c", SCORE, run)[1])
        print(f"| {seed} | {search:.0f} s | {export:.1f} s | {accuracy:.1%} |", flush=True)
        met &= search < SECONDS and accuracy > ACCURACY
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
