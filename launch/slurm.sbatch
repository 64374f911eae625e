#!/usr/bin/env bash
# sbatch launch/slurm.sbatch script.py [arguments]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
set -euo pipefail
exec srun --kill-on-bad-exit python "$@"
