#!/usr/bin/env bash
# Every GPU check, then the GPU benchmarks, within 8 minutes: benchmarks/gpu.sh DIR
# Each part has a share of the time, and one that overruns it is reported as failed. The scripts
# take --device cuda alone for all spaces and steps, which needs far longer.
set -uo pipefail
data=$(realpath "${1:?name the folder of data}")
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")' || exit

failed=0
part() {
  local seconds=$1
  shift
  echo "== $*"
  timeout --kill-after=2 "$seconds" "$python" "$@" || { echo "== failed or missed (status $?)"; failed=1; }
}
on_gpu=(--data "$data" --device cuda)
scoring=(benchmarks/scoring.py "${on_gpu[@]}" --steps bf16 "shared prefixes" --sample 8)
part 80 -m pytest -q -m gpu --numprocesses 4
for space in nasbench201 shufflenetv2; do
  part 45 benchmarks/training.py "${on_gpu[@]}" --spaces $space --steps bf16 graphs
done
part 85 "${scoring[@]}" --spaces nasbench201 --paths 400 --racing nasbench201
for space in shufflenetv2 mobilenetv2; do
  part 65 "${scoring[@]}" --spaces $space --paths 400
done
part 75 benchmarks/whole_search.py "${on_gpu[@]}" --images 20000 --epochs 2 --paths 120 \
  --set training.graphs=true
exit $failed
