# For `lit-ft sequence`, when no text of earlier tasks may be stored. EWC protects the weights that they need.
model:
  lora: {r: 16}
  optim: {lr: 5e-4}
  generation: {max_new_tokens: 48}
data:
  eval_batch_size: 64
trainer:
  callbacks:
    - class_path: EWC
