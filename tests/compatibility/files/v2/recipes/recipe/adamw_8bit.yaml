# Every weight, with 8-bit moments. Needs the bitsandbytes extra. paged_adamw_8bit lets a GPU page them out.
model:
  optim: {name: adamw_8bit, lr: 5e-5}
