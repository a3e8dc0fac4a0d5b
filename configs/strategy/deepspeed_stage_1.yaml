# ZeRO 1 shards the optimizer state. deepspeed_stage_1_offload keeps it in host memory.
trainer:
  strategy: deepspeed_stage_1
