# For `lit-ft sequence`. It keeps a tenth of each earlier task, and replays from that in every step.
model:
  lora: {r: 16}
  optim: {lr: 5e-4}
  generation: {max_new_tokens: 32}
data:
  replay_share: 0.25
  replay_memory: 0.1
  eval_batch_size: 64
