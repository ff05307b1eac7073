"""Classes whose state is more than dense parameters."""

import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.turned = nn.Parameter(torch.rand(8, 4)[::2].T)
        self.register_buffer("phase", torch.rand(4, dtype=torch.complex128).conj())
        self.register_buffer("links", torch.rand(4, 4).to_sparse())
        self.register_buffer("nothing", torch.empty(0, 4))
        self.notes = {"shift": torch.rand(()).item(), "labels": {"cat"}, "dtype": torch.float32}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, x):
        x = self.norm(self.second(self.first(x))) @ self.turned @ self.links.to_dense()
        return (x + self.phase.imag + self.notes["shift"]).to(self.notes["dtype"])


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 3), nn.Linear(3, 2)
        quantize_dynamic(self, inplace=True)

    def forward(self, x):
        return self.head(self.lstm(x[None])[0])


class Unregistered(nn.Module):
    def __init__(self, is_random):
        super().__init__()
        self.register_buffer("mean", torch.ones(4))
        self.scales = [torch.rand(4) if is_random else torch.full((4,), 2.0)]

    def forward(self, x):
        return (x - self.mean) * self.scales[0]


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
