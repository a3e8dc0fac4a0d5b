#!/usr/bin/env bash
# sbatch examples/slurm.sh MODEL TRAIN_FILE
# Five minutes before its time is up, the run saves and requeues itself. It resumes after that, or after a pre-emption.
#SBATCH --job-name=lit-ft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --signal=USR1@300

srun lit-ft fit -c full -c fsdp \
    --model.pretrained "$1" --data.train "$2" --data.val_split 500 \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --trainer.default_root_dir "runs/$SLURM_JOB_ID" --ckpt_path last
