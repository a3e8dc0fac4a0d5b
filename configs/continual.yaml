# For `lit-ft sequence`. Stores a tenth of each earlier task, replays from it in every step, and adds a light EWC.
model:
  lora: {r: 16}
  optim: {lr: 5e-4}
  generation: {max_new_tokens: 48}
data:
  replay_share: 0.25
  replay_memory: 0.1
  eval_batch_size: 64
trainer:
  callbacks:
    - class_path: EWC
      init_args: {strength: 30}
