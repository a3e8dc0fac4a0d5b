"""Group Relative Policy Optimization: reinforcement learning from rewards."""
