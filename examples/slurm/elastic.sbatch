#!/bin/sh
# Runs a weft program that calls Team.Replace, and restarts each of its tasks up to three times.
#
#   (umask 077; openssl rand -hex 32 >~/.weft-secret)
#   WEFT_SECRET_FILE=~/.weft-secret sbatch elastic.sbatch ./train -failure-rate 0.001
#
#SBATCH --job-name=weft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10:00
#SBATCH --no-kill

export WEFT_JOB_ADDRESS="$SLURM_JOB_NODELIST:$((20000 + SLURM_JOB_ID % 9000))"

exec srun --mpi=pmi2 --kill-on-bad-exit=0 sh -c '
  for attempt in 1 2 3; do
    "$@" && exit
    export WEFT_JOIN=true
  done
  exec "$@"' sh "$@"
