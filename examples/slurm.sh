#!/usr/bin/env bash
# This script starts Ray on a Slurm allocation, and runs a command on that cluster.
# docs/guides/clusters.md explains it.
#
#   sbatch --nodes=2 examples/slurm.sh nemo-rl grpo --config RECIPE.yaml [overrides]
#
# Submit it with the Python environment activated. Every node must mount that environment, the
# working folder and HF_HOME.
#SBATCH --job-name=nemo-rl
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Slurm warns this shell, and no other process, 900 seconds before the time limit. That must be
# enough for the run to finish a step and save it.
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?give the command to run, such as nemo-rl grpo --config RECIPE.yaml}"

export RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
head=$SLURMD_NODENAME
port=6379
others=$((SLURM_JOB_NUM_NODES - 1))

# Ray runs in background job steps, which Slurm ends when this script ends.
step=(srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
  ray start --block --head --port=$port --include-dashboard=false --disable-usage-stats &
for attempt in {1..10}; do
  ray health-check --address="$head:$port" && break
  ((attempt < 10)) || { echo "Ray did not start on $head" >&2; exit 1; }
  sleep 1
done
if ((others)); then
  "${step[@]}" --nodes=$others --ntasks=$others --exclude="$head" \
    ray start --block --address="$head:$port" --disable-usage-stats &
fi

RAY_ADDRESS=$head:$port "$@" cluster.num_nodes="$SLURM_JOB_NUM_NODES" cluster.device=cuda &
run=$!
warned=false
status=0
trap 'warned=true; kill -TERM $run' USR1
wait $run || status=$?
if $warned; then
  # Slurm's warning interrupted the wait above. The run now finishes its step, saves, and exits with 143.
  status=0
  wait $run || status=$?
  if ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit $status
