# Shard within each node, and replicate across nodes. Set trainer.num_nodes.
trainer:
  strategy: hsdp
