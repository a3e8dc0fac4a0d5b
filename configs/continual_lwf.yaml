# For `lit-ft sequence`, when nothing of earlier tasks may be stored. LwF distils from the model before each task.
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
