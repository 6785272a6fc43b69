#!/usr/bin/env bash
# This script starts Ray on a Slurm allocation, and runs a command on that cluster.
# docs/guides/clusters.md explains it.
#
#   sbatch --nodes=2 examples/slurm.sh nemo-rl grpo --config RECIPE.yaml [overrides]
#
# Submit it with the Python environment activated. Every node must mount that environment, the
# working folder and HF_HOME. Options of sbatch override those below, so for nodes of 4 GPUs, such
# as GB200 and GB300, add --gpus-per-node=4.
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
# A short job is warned as soon as it starts, which must not end this script or the starting run.
trap '' USR1

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
others=$((SLURM_JOB_NUM_NODES - 1))
on_each=(srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
on_one=("${on_each[@]}" --nodes=1 --ntasks=1)

# This node is Ray's head. Its name may not resolve, or may resolve to a loopback address, so ask
# the last node which address it sees.
address=$("${on_one[@]}" --relative=$others printenv SLURM_LAUNCH_NODE_IPADDR):6379

# Ray runs in background job steps, which Slurm ends when this script ends. They log to a file of
# their own, or their complaints about that would bury the last words of the run.
ray_log=slurm-$SLURM_JOB_ID-ray.out
ray_node=(python -m nemo_rl.cluster.ray_node "$address")
"${on_one[@]}" --nodelist="$SLURMD_NODENAME" "${ray_node[@]}" --head &>>"$ray_log" &
for attempt in {1..10}; do
  ray health-check --address="$address" && break
  ((attempt < 10)) || { echo "Ray did not start on $SLURMD_NODENAME; see $ray_log" >&2; exit 1; }
  sleep 1
done
if ((others)); then
  "${on_each[@]}" --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \
    "${ray_node[@]}" &>>"$ray_log" &
fi

RAY_ADDRESS=$address "$@" cluster.num_nodes="$SLURM_JOB_NUM_NODES" cluster.device=cuda &
run=$!
warned=false
status=0
trap 'warned=true; kill -USR1 $run' USR1
wait $run || status=$?
if $warned; then
  # Slurm's warning interrupted the wait above. The run now saves a step, and exits with 138.
  status=0
  wait $run || status=$?
  if ((status == 138)); then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit $status
