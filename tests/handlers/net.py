"""A model file with a helper class and a constructor argument, which stock TorchServe refuses."""

from torch import nn


class Block(nn.Linear):
    pass


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.block = Block(4, width)
        self.dropout = nn.Dropout()

    def forward(self, x):
        return self.dropout(self.block(x)).relu()

    def score(self, x, power):
        return self.block(x).pow(power).sum(-1)
