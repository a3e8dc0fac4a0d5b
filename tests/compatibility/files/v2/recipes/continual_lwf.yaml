# For `lit-ft sequence`, when no earlier example may be kept.
model:
  lora: {r: 16}
  optim: {lr: 5e-4}
  generation: {max_new_tokens: 48}
data:
  eval_batch_size: 64
trainer:
  callbacks:
    - class_path: LwF
      init_args: {strength: 0.15}
