"""This model stands for one that a user wrote, and knows nothing of transformers."""

import torch
from torch import nn


class Block(nn.Module):
    """A causal residual block, which mixes positions by a running mean in place of attention."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, hidden):
        counts = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)[:, None]
        running_mean = self.mix(self.norm(hidden)).cumsum(1) / counts
        return hidden + self.out(torch.tanh(running_mean))


class Own(nn.Module):
    """A plain `nn.Module` from `(sequences, positions)` ids and two kinds of position to logits."""

    def __init__(self, vocabulary: int = 38, width: int = 16):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.tokens = nn.Embedding(vocabulary, width)
            self.positions = nn.Embedding(128, width)
            self.proteins = nn.Embedding(16, width)
            self.blocks = nn.ModuleList(Block(width) for _ in range(2))
            self.head = nn.Linear(width, vocabulary)

    def forward(self, ids, position_ids, seq_position_ids):
        hidden = self.tokens(ids) + self.positions(position_ids) + self.proteins(seq_position_ids)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)
