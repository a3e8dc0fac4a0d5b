"""Sampling over HTTP from a stock `vllm serve`, which is given the trained LoRA adapter through a shared folder."""
