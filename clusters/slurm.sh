#!/usr/bin/env bash
# sbatch clusters/slurm.sh RUN --data photos/ [other options of raynas search]
# Submit it where raynas is on the PATH of every node. A requeued job resumes its run.
#SBATCH --job-name=raynas
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail
run=$1
shift

# Slurm passes the environment on to every step. Other users of a node cannot read it.
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address=${nodes[0]}:$port
gpus=${SLURM_GPUS_ON_NODE:-0}

# Each node's Ray ends with its step, so other jobs' Ray on the same node is left alone.
start() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus" "${@:2}" &
}
trap 'jobs -p | xargs -r kill' EXIT

start "${nodes[0]}" --head --port="$port" --include-dashboard=false
for node in "${nodes[@]:1}"; do
  start "$node" --address="$address"
done
# raynas takes its default number of trainers from the nodes that it finds.
for ((tries = 0; ; tries++)); do
  python3 -c '
import sys, ray
ray.init(sys.argv[1], logging_level="ERROR")
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$address" "${#nodes[@]}" && break
  ((tries < 30)) || { echo "Ray did not start on all of ${nodes[*]}" >&2; exit 1; }
  sleep 5
done

if raynas status "$run" >/dev/null 2>&1; then
  raynas resume "$run" --address "$address"
else
  raynas search "$@" --out "$run" --address "$address"
fi
