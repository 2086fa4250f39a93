#!/bin/sh
# Runs a weft program on two nodes. Options given to sbatch override those below.
#
#   sbatch job.sbatch weft check
#   sbatch --nodes=8 --ntasks-per-node=16 job.sbatch ./solver -size 4096
#
#SBATCH --job-name=weft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=10:00

# With one more thread than CPUs, a rank can serve its peers while it computes.
export GOMAXPROCS=$((SLURM_CPUS_PER_TASK + 1))

exec srun --mpi=pmi2 --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit "$@"
