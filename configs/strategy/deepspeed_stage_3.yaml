# ZeRO 3 shards weights, gradients and optimizer state. deepspeed_stage_3_offload keeps them in host memory.
trainer:
  strategy: deepspeed_stage_3
