#!/usr/bin/env bash
# Train under Slurm, one task for each GPU. Five minutes before the time limit the job saves and requeues:
#
#   sbatch --nodes 4 --time 4:00:00 launch/slurm.sh parallel.tp=8 run_dir=/shared/runs/first
#
#SBATCH --job-name=stretto
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))} WORLD_SIZE=$SLURM_NTASKS

# The tasks are the ranks themselves: torchrun would limit the time for a save after a signal.
# Some releases of Slurm do not pass sbatch's --cpus-per-task on, and would give each rank one core.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
    "${PYTHON:-python}" -m stretto.train "$@" &
step=$!

warned=false
trap 'warned=true; kill -USR1 "$step"' USR1  # srun passes it on to every task
wait "$step"
status=$?
if $warned; then
    wait "$step"  # the signal cut the first wait short
    status=$?
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
