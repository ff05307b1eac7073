"""On a GPU, LSTMCell and GRUCell call fused operators, which the batching check has to know."""

import pytest
import torch
from torch import nn

from tests.handler.asking import ask
from tests.handler.gpu.marks import on_gpu

aten = torch.ops.aten


def lstm_gates(given, hidden, state, given_bias=None, hidden_bias=None):
    gates = given + hidden + given_bias + hidden_bias
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * state + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def gru_gates(given, hidden, state, given_bias=None, hidden_bias=None):
    given, hidden = (given + given_bias).chunk(3, 1), (hidden + hidden_bias).chunk(3, 1)
    new = (given[2] + (given[0] + hidden[0]).sigmoid() * hidden[2]).tanh()
    return new + (given[1] + hidden[1]).sigmoid() * (state - new), new.repeat(1, 5)


@pytest.fixture(autouse=True)
def cpu_kernels():
    """Torch has those operators only for CUDA."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_thnn_fused_lstm_cell", lstm_gates, "CPU")
    library.impl("_thnn_fused_gru_cell", gru_gates, "CPU")
    yield
    library._destroy()


class Fused(nn.Module):
    """Makes the calls that a cell makes on a GPU."""

    def __init__(self, cell, state_of):
        super().__init__()
        self.cell, self.state_of = cell, state_of

    def forward(self, x):
        cell, is_lstm = self.cell, isinstance(self.cell, nn.LSTMCell)
        fused = aten._thnn_fused_lstm_cell if is_lstm else aten._thnn_fused_gru_cell
        gates = x @ cell.weight_ih.T, x @ cell.weight_hh.T
        return fused(*gates, self.state_of(x), cell.bias_ih, cell.bias_hh)[0]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_fused_cell_shares_a_pass(on_device, kind):
    cell, requests = kind(3, 3), [torch.rand(rows, 3) for rows in (2, 1, 3)]
    expected = [cell(x, (x, x))[0] if kind is nn.LSTMCell else cell(x, x) for x in requests]
    worker = on_device(Fused(cell, torch.clone), requests[0])
    assert "share a pass" in worker.notes
    torch.testing.assert_close(ask(worker, *requests), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_state_from_another_row_is_still_found(on_device, kind):
    model = Fused(kind(3, 3), lambda x: x.roll(1, 0) * 0)  # which no trial's values could show
    assert "run alone: aten.roll can combine" in on_device(model, torch.rand(2, 3)).notes


@on_gpu
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, nn.LSTM, nn.GRU])
def test_torchs_own_recurrent_layers_share_a_pass(subclass, kind):
    is_cell = "Cell" in kind.__name__
    body = f"""
    def load(self, model_dir):
        return torch.nn.{kind.__name__}(3, 4{"" if is_cell else ", batch_first=True"}).cuda()
    def forward(self, x):
        y = self.model(x)
        return y[0] if isinstance(y, tuple) else y
    def examples(self):
        return [torch.rand({(2, 3) if is_cell else (2, 5, 3)})]
    """
    assert "share a pass" in subclass(body, gpu_id=0).runner.notes[0]
