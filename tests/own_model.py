"""A user's model, which knows nothing of transformers."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix, self.out = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        counts = torch.arange(1, x.shape[1] + 1)[:, None]
        return x + self.out(torch.tanh(self.mix(self.norm(x)).cumsum(1) / counts))


class Own(nn.Module):
    def __init__(self, vocabulary: int = 38, width: int = 16):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.tokens, self.positions, self.proteins = (nn.Embedding(size, width) for size in (vocabulary, 128, 16))
            self.blocks, self.head = nn.ModuleList(Block(width) for _ in range(2)), nn.Linear(width, vocabulary)

    def forward(self, ids, position_ids, seq_position_ids):
        x = self.tokens(ids) + self.positions(position_ids) + self.proteins(seq_position_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
