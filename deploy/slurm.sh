#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and trains on it. It has not run on a real cluster.
#
#   sbatch deploy/slurm.sh recipe=grpo_gsm8k run.dir=/shared/runs/gsm8k
#
# Submit it from shared storage, with the environment that holds rlhf active. Ten minutes before
# the time limit, or after `scancel --batch --signal=TERM JOB`, the run saves and stops; a plain
# scancel ends Ray too soon for that. Submit it again with the same run.dir to resume.
#
#SBATCH --job-name=rlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@600
set -euo pipefail

nodes=$SLURM_JOB_NUM_NODES
gpus=${SLURM_GPUS_ON_NODE:-0}
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${hosts[0]}
port=$((20000 + SLURM_JOB_ID % 10000)) # Above the ports of Ray's workers.

# Ray asks for a token. srun hands this one to every node, and it is never written down.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

# A large cluster needs many sockets, and RDMA needs locked memory. `ray start` raises neither
# limit, and Slurm passes on the login node's, so each node raises them as far as it may.
raise_limits='ulimit -Sn hard && ulimit -Sl hard'
eval "$raise_limits"

trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT
step=(srun --propagate=NONE --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
start=(bash -c "$raise_limits"' && exec "$@"' bash)
start+=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus")

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
  "${start[@]}" --head --port="$port" --include-dashboard=false &
until ray health-check --address="$head:$port" 2>/dev/null; do
  if ((SECONDS > 300)); then
    echo "Ray's head did not start on $head within 5 minutes" >&2
    exit 1
  fi
  sleep 2
done
if ((nodes > 1)); then
  "${step[@]}" --nodes=$((nodes - 1)) --ntasks=$((nodes - 1)) --exclude="$head" \
    "${start[@]}" --address="$head:$port" &
fi

python - "$head:$port" "$nodes" <<'PYTHON'
import sys, time
import ray

ray.init(sys.argv[1], logging_level="ERROR")
deadline = time.monotonic() + 600
while (joined := sum(node["Alive"] for node in ray.nodes())) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {sys.argv[2]} nodes joined Ray within 10 minutes")
    time.sleep(2)
PYTHON

python -m rlhf.train \
  cluster.address="$head:$port" \
  cluster.gpus=$((nodes * gpus)) \
  run.dir="runs/slurm-$SLURM_JOB_ID" \
  "$@" &
driver=$!

# Slurm signals this shell alone. The signal also ends `wait`, so wait again while the run saves.
trap 'kill -TERM "$driver"' TERM
while kill -0 "$driver" 2>/dev/null; do
  wait "$driver" || true
done
wait "$driver"
