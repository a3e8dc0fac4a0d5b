# For `lit-ft sequence`, when no earlier example may be stored. The model generates rows like each task's,
# and later tasks distil on those, with a light EWC.
model:
  lora: {r: 16}
  optim: {lr: 5e-4}
  generation: {max_new_tokens: 48}
data:
  replay_source: generated
  replay_share: 0.25
  replay_memory: 200
  eval_batch_size: 64
trainer:
  callbacks:
    - class_path: EWC
      init_args: {strength: 30}
