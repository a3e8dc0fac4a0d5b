# FSDP2 shards weights, gradients and optimizer state. fsdp_offload keeps the shards in the host's memory.
trainer:
  strategy: fsdp
