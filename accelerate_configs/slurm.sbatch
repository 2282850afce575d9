#!/usr/bin/env bash
# sbatch accelerate_configs/slurm.sbatch --model resnet50 --data /data/imagenet --output /runs/resnet50
#
# SLURM sends USR1 two minutes before the time limit. Neither Accelerate launcher handles that signal,
# so this script turns it into TERM, waits for the checkpoint, and requeues the job.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

nodes=${SLURM_JOB_NUM_NODES:-1}
processes=$((nodes * ${SLURM_GPUS_ON_NODE:-1}))
launcher=(accelerate launch --num_machines "$nodes" --num_processes "$processes")
if ((processes > 1)); then
    launcher+=(--multi_gpu --main_process_port "${LOCKSTEP_PORT:-29500}")
    launcher+=(--main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)")
fi

warned=0
on_warning() {
    warned=1
    # Signalling srun itself with TERM would kill the tasks outright; scancel passes the signal on.
    for step in $(squeue --noheader --steps --jobs "$SLURM_JOB_ID" --format %i); do
        [[ $step =~ \.[0-9]+$ ]] && scancel --signal=TERM "$step"
    done
}
trap on_warning USR1
# On pre-emption SLURM signals every step and requeues by itself; only stay alive until the save is done.
trap : TERM

srun=(srun)
# SLURM 22.05 to 23.02 does not hand this on by itself, and each node's processes would share one core.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    srun+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
fi

# The node's rank is known only on the node, hence the inner shell. Arguments pass through it untouched.
"${srun[@]}" bash -c 'exec "${@:2:$1}" --machine_rank "$SLURM_NODEID" "${@:$1+2}"' lockstep "${#launcher[@]}" \
    "${launcher[@]}" -m lockstep.train --resume auto "$@" &
job=$!

# A trapped signal ends `wait` early.
while :; do
    wait "$job"
    status=$?
    kill -0 "$job" 2>/dev/null || break
done

if ((warned)); then
    scontrol requeue "$SLURM_JOB_ID"
    exit
fi
exit "$status"
