# ZeRO 2 shards gradients and optimizer state. deepspeed_stage_2_offload keeps them in host memory.
trainer:
  strategy: deepspeed_stage_2
