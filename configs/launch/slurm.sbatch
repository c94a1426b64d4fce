#!/bin/bash
# sbatch configs/launch/slurm.sbatch recipe=mine.py debug=true
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit Slurm signals torchrun, which passes SIGTERM on to the ranks. They
# finish the step and save. SIGUSR1 would do as well for the ranks, but it kills torchrun.
run_dir="runs/slurm-$SLURM_JOB_ID" # the same after a requeue, and on a file system that all nodes share
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m trainkit.run "$@" run_dir="$run_dir" resume=auto
code=$?

if grep -qs '"state": "interrupted"' "$run_dir/status.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
