# Shards weights, gradients and the optimizer's state. Add _offload to keep them in the host's memory.
trainer:
  strategy: deepspeed_stage_3
