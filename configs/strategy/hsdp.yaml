# Shards like fsdp within each node, and replicates across nodes. Set trainer.num_nodes.
trainer:
  strategy: hsdp
