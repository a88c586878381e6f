#!/usr/bin/env bash
# The palmprint study on handwriting: benchmarks/omniglot.sh DIR [OUT]
# Omniglot's characters are the identities, and drawers 1 to 10 and 11 to 20 the sessions.
set -euo pipefail
data=(--data "${1:?name the folder of data}/omniglot_small.parquet" --layout halves)
out=${2:-runs/omniglot}

[ -d "$out/search" ] || raynas search "${data[@]}" --objective arr --epochs 15 --confirm 4 \
  --set data.size=32 --set scale.width=8 --set search.evaluations=150 --set shrinking.paths=40 \
  --set scoring.calibration_images=200 --set cluster.threads=1 --set cluster.trainers=1 \
  --set cluster.evaluators=0 --out "$out/search"
study=(raynas evaluate "${data[@]}" --set data.size=64 --epochs 20 --set threads=1)
"${study[@]}" --model resnet18 --model proxylessnas-mobile --model moga-c --model spos \
  --model compcode --model lldp --model "$out/search" --out "$out/default"
"${study[@]}" --model resnet18 --recipe paper --set size=64 --out "$out/paper"
