# FSDP2 shards weights, gradients and optimizer state. fsdp_offload keeps the shards in host memory.
trainer:
  strategy: fsdp
