#!/bin/bash
# sbatch configs/launch/slurm.sbatch recipe=mine.py debug=true
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

run_dir="runs/slurm-$SLURM_JOB_ID" # the same after a requeue, and on a file system that all nodes share
for argument; do
    [[ $argument == run_dir=* ]] && run_dir=${argument#run_dir=}
done
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # some versions of srun do not inherit it
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300      # or torchrun kills a save after 30 seconds

checkpoints() { ls "$run_dir/checkpoints" 2>/dev/null; }
at_start=$(checkpoints)

# Five minutes before the limit Slurm sends SIGUSR1 to this script alone. torchrun passes the SIGTERM on to the ranks,
# which finish the step and save. scancel sends SIGTERM to all, and the script stays until they have saved.
out_of_time=false cancelled=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'cancelled=true' TERM

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m trainkit.run "$@" run_dir="$run_dir" resume=auto &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done # a signal ends a wait early
wait $step
code=$?

# Each requeue needs a new checkpoint, so there cannot be an endless row of them.
if ! $out_of_time || $cancelled; then
    exit $code
elif [[ $(checkpoints) == "$at_start" ]]; then
    echo "Not requeued: the time ran out before a new checkpoint was saved." >&2
elif grep -qs '"state": "finished"' "$run_dir/status.json"; then
    exit 0
elif grep -qs '"state": "failed"' "$run_dir/status.json"; then
    echo "Not requeued: the run has failed." >&2
elif [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then # and not cancelled meanwhile
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
