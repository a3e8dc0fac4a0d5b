# Full fine-tuning with 8-bit AdamW. Needs the bitsandbytes extra.
# With the name paged_adamw_8bit, a GPU can page the optimizer state out to host memory.
model:
  optim: {name: adamw_8bit, lr: 5e-5}
