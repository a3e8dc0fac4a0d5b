# Shards the optimizer's state. Add _offload to keep it in the host's memory.
trainer:
  strategy: deepspeed_stage_1
