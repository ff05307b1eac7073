"""Models that mix requests only on values that no trial draws, and safe ones that resemble them."""

import concurrent.futures
import math
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.handler.asking import ask
from tests.handler.batching.test_batching import assert_as_alone

X = torch.linspace(0.1, 0.9, 4)[None]
RARE = 1e30


def gated(mix):
    """The mixed values are used only where a request holds a value that no trial has."""
    return lambda x: torch.where(x > RARE, mix(x), x)


def top_hundred(x):
    floor = x.flatten().topk(min(100, x.numel())).values[-1]
    return x * (x >= floor)


def through_a_view(x):
    y = x.clone()
    y.view(-1)[1:] += (x.view(-1)[:-1] > RARE).float()
    return y


def chosen_before(x):
    plain, capped = x * 1, x.clamp(max=1e20)
    return capped if (x > RARE).any() else plain


def in_a_thread(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        is_rare = pool.submit(lambda: (x > RARE).any().float()).result()
    return x + is_rare


def two_questions(x):
    large, small = (x > RARE).any(), (x < -RARE).any()
    return -x if large and small else x * 1


def rescaled_by_the_worst(x):
    bad = x > RARE
    return x / x[bad].max() if bad.any() else x * 1


def asserted_inside(x):
    if (x > RARE).any():
        assert x.max() > RARE
        return x * 0
    return x * 1


def left_early(x):
    rows = []
    for row in x:
        if row.isnan().any():
            return torch.zeros_like(x)
        rows.append(row * 2)
    return torch.stack(rows)


def written_to_one_row(x):
    out = x.clone()
    out[torch.zeros(len(x)).long(), (x[:, 0] > RARE).long()] = x[:, 0]
    return torch.where(x > RARE, out, x)


def with_a_fallback(x):
    try:
        return TABLE[(x * 0).long()] * x[..., None]
    except IndexError:
        return torch.zeros(len(x), 4, 3)


def with_jitter(x):
    try:
        return torch.linalg.cholesky(torch.diag_embed(x.abs() + 1))
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(torch.diag_embed(x.nan_to_num().abs() + 2))


def carried_along(x):
    rows, has_seen = [], False
    for row in x:
        has_seen |= row[0].item() == 42
        rows.append(row * (0 if has_seen else 2))
    return torch.stack(rows)


def with_a_late_fallback(x):
    return sum(TABLE[(x * 0).long()] for _ in range(10)) + with_a_fallback(x)


def divided_or_not(x):
    try:
        return x + 7 // (x < RARE).long()
    except RuntimeError:
        return x


POOL = concurrent.futures.ThreadPoolExecutor(1)


def in_a_pool(x):
    y = x * 2
    return POOL.submit(lambda: torch.zeros_like(y) if y.isinf().any() else y).result()


def changed_by_a_thread(x):
    y = x * 2
    change = torch.inference_mode()(lambda: y.masked_fill_((y == 84).any(), 0))
    (thread := threading.Thread(target=change)).start()
    thread.join()
    return y


MIXERS = {
    "a question for each row": (
        lambda x: torch.stack([r if r.max() > 0.5 else -r for r in x]),
        "aten.is_nonzero hands one request's values to Python",
    ),
    "a number for each row": (carried_along, "aten.item hands one request's values to Python"),
    "a fallback after many lookups": (with_a_late_fallback, "aten.index can fail"),
    "a division that is caught": (divided_or_not, "can fail on one request"),
    "in a pool": (in_a_pool, "hands work to another thread"),
    "changed by a thread": (changed_by_a_thread, "hands work to another thread"),
    "raw memory": (lambda x: -x if bytes(x.untyped_storage()) == b"" else x, "untyped_storage()"),
    "a fallback": (with_a_fallback, "aten.index can fail"),
    "jitter": (with_jitter, "aten.linalg_cholesky can fail"),
    "text": (lambda x: -x if "nan" in str(x) else x, "__repr__()"),
    "a branch that needs its condition": (rescaled_by_the_worst, "aten.any"),
    "asserted inside": (asserted_inside, "aten.any"),
    "left early": (left_early, "aten.is_nonzero"),
    "one row takes the mean": (
        lambda x: torch.stack([r * 2 if r.max() < RARE else x.mean(0) for r in x]),
        "aten.is_nonzero",
    ),
    "written to one row": (written_to_one_row, "aten.index_put"),
    "sign of the sum": (lambda x: x * 2 if x.sum() > -RARE else -x, "aten.sum"),
    "all finite": (lambda x: x * 2 if x.isfinite().all() else x.nan_to_num(), "aten.all"),
    "identity matrix": (lambda x: torch.eye(len(x)) @ x, "aten.matmul"),
    "top hundred": (top_hundred, "aten.topk"),
    "empty columns": (lambda x: x[:, (x != RARE).any(0)], "aten.any"),
    "tolist": (lambda x: -x if max(x.flatten().tolist()) > RARE else x, "tolist()"),
    "numpy": (lambda x: -x if x.numpy().max() > RARE else x, "numpy()"),
    "asarray": (lambda x: -x if np.asarray(x).max() > RARE else x, "__array__()"),
    "item": (lambda x: -x if math.isnan(x.sum().item()) else x, "aten.sum"),
    "contains": (lambda x: -x if RARE in x else x, "aten.any"),
    "equal": (lambda x: x if torch.equal(x, x + 0) else -x, "aten.equal"),
    "count": (lambda x: x + len(x[x > RARE]), "aten.index"),
    "nonzero": (lambda x: x + len((x > RARE).nonzero()), "aten.nonzero"),
    "first row": (lambda x: -x if x[0, 0] > RARE else x, "aten.is_nonzero"),
    "any row": (lambda x: -x if any(row.max() > RARE for row in x) else x, "aten.is_nonzero"),
    "rows, then rows": (
        lambda x: [row * sign for sign in [1 - 2 * any([r.max() > RARE for r in x])] for row in x],  # noqa: C419
        "aten.is_nonzero",
    ),
    "list of sums": (lambda x: x + (torch.tensor([r.sum() for r in x]) > RARE).any(), "tensor()"),
    "a path that agrees": (lambda x: x.clamp(max=1e20) if (x > RARE).any() else x, "aten.any"),
    "chosen before": (chosen_before, "aten.any"),
    "two questions": (two_questions, "aten.any"),
    "through a view": (through_a_view, "aten.add_"),
    "in a thread": (in_a_thread, "cannot be watched"),
    "flip": (gated(lambda x: x.flip(0)), "aten.flip"),
    "roll": (gated(lambda x: x.roll(1)), "aten.roll"),
    "softmax": (gated(lambda x: x.softmax(0)), "aten.softmax"),
    "sort": (gated(lambda x: x.sort(0).values), "aten.sort"),
    "first": (gated(lambda x: x[:1]), "aten.where"),
    "shifted": (gated(lambda x: torch.cat([x[1:], x[:1]])), "aten.where"),
    "scrambled": (gated(lambda x: x.T.reshape(x.shape)), "aten.where"),
    "looked up": (gated(lambda x: x[(x[:, 0] > RARE).long()]), "aten.index"),
    "attention": (gated(lambda x: F.scaled_dot_product_attention(*[x[None]] * 3)[0]), "attention"),
    "as time": (gated(lambda x: nn.RNN(4, 4)(x[:, None])[0][:, 0]), "aten.rnn_tanh"),
    "as width": (gated(lambda x: F.avg_pool1d(x.T[None], 3, 1, 1)[0].T), "aten.avg_pool1d"),
    "statistics": (
        gated(lambda x: F.batch_norm(x.repeat(2, 1), None, None, training=True)[: len(x)]),
        "aten.batch_norm",
    ),
    "other dtype": (gated(lambda x: x.view(torch.uint8).flip(0).view(torch.float32)), "aten.flip"),
}


@pytest.mark.parametrize("name", MIXERS)
def test_the_operator_that_mixes_is_named(serving, name):
    model, operator = MIXERS[name]
    notes = serving(model, X).notes
    assert "run alone" in notes
    assert operator in notes
    assert "batching: always" in notes
    assert "(at test_flow.py:" in notes or "thread" in notes


@pytest.mark.parametrize(
    ("model", "example", "mate"),
    [
        (lambda x: x * 2 if x.sum() > 0 else -x, X, X * 0 - 5),
        (MIXERS["all finite"][0], X, X * math.nan),
        (MIXERS["identity matrix"][0], X, X * math.nan),
        (top_hundred, X, torch.ones(40, 4)),
        (lambda x: x[:, (x != 0).any(0)], torch.tensor([[5, 7, 9, 11]]), torch.ones(1, 4).long()),
    ],
)
def test_a_batch_mate_changes_nothing(serving, model, example, mate):
    request = example * torch.tensor([1, 1, 0, 0])
    torch.testing.assert_close(ask(serving(model, example), request, mate)[0], model(request))


def raising_if(is_invalid):
    def model(x):
        if is_invalid(x):
            raise ValueError("invalid")
        return x * 2

    return model


@pytest.mark.parametrize(
    ("is_invalid", "invalid", "mate"),
    [
        (lambda x: not (x > 0).any(), -X, X),
        (lambda x: (x < 0).all(), -X, X),
        (lambda x: x.sum() < -50, X - 20, X + 20),
        (lambda x: x.max() < 0, -X, X),
        (lambda x: x.max() > 5000, X + 5000, X * math.nan),
        (lambda x: (x[:2] == 42).any(), X * 0 + 42, X),
        (lambda x: (x != 7).all() and (x == 42).any(), X * 0 + 42, X * 0 + 7),
        (lambda x: (x == 42).any() & (x != 7).all(), X * 0 + 42, X * 0 + 7),
    ],
)
def test_a_batch_mate_does_not_get_an_invalid_request_answered(serving, is_invalid, invalid, mate):
    worker = serving(raising_if(is_invalid), X)
    assert "one request could hide another's error" in worker.notes
    *_, refused = ask(worker, mate, mate, invalid)
    assert str(refused) == "ValueError: invalid"


@pytest.mark.parametrize(
    "is_invalid",
    [
        lambda x: (x == 42).any(),
        lambda x: not (x != 42).all(),
        lambda x: (x == 42).any() | ~(x != 43).all(),
        lambda x: (x == 42).any(1).any(),
        lambda x: (x == 42).long().max() > 0,
        lambda x: not (x - 42).abs().min() > 0,
    ],
)
def test_a_check_that_any_request_can_fail_shares_a_pass(serving, is_invalid):
    worker = serving(raising_if(is_invalid), X)
    assert_as_alone(worker, lambda x: x * 2, [X, X], passes=1)
    answer, refused = ask(worker, X, X * 0 + 42)
    assert (answer.tolist(), str(refused)) == ((X * 2).tolist(), "ValueError: invalid")


def test_a_full_mask_shares_a_pass_only_with_full_masks(serving):
    def model(x, mask):
        return x * 1 if mask.all() else x.clamp(max=RARE) * mask

    full, partial = torch.ones(1, 4).long(), torch.tensor([[1, 1, 1, 0]])
    requests = [(X * 1e35, full), (X, partial), (X, full), (X * 1e35, partial)]
    assert_as_alone(serving(model, (X, full)), model, requests, passes=2)


def checked(x):
    if not x.isfinite().all():
        raise ValueError(f"not finite: {x.max()}")
    return x * 2


def warned(x):
    if x.max() > RARE:
        warnings.warn("large", stacklevel=1)
    return x * 2


def filled_in(x):
    out = x.new_zeros(len(x), 5)
    out[:, 1:] = x
    out[out < 0.2] = 0
    for row in range(len(x)):
        out[row, 0] = x[row].sum()
    return out


def unused_mean(x):
    x.mean()
    return x + 1


def rotary(x):
    turned = torch.view_as_complex(x.reshape(-1, 2, 2)) * torch.polar(torch.ones(2), X[0, :2])
    return torch.view_as_real(turned).flatten(1)


def marked(x):
    out = torch.zeros_like(x)
    out[torch.arange(len(x)), x.argmax(1)] = 1
    return out


BILINEAR = nn.Bilinear(4, 4, 2)
TABLE = torch.rand(7, 3)
SAFE = {
    "a check that raises": checked,
    "a check that warns": warned,
    "writes through views": filled_in,
    "a mean that is not used": unused_mean,
    "marked": marked,
    "bilinear": lambda x: BILINEAR(x, x),
    "matrices": lambda x: torch.linalg.inv(x.view(-1, 2, 2).tanh() + 3 * torch.eye(2)).det(),
    "searched": lambda x: torch.searchsorted(X[0], x),
    "losses": lambda x: (
        F.mse_loss(x, x * 2, reduction="none").sum(1)
        + F.cross_entropy(x, x.argmax(1), reduction="none")
    ),
    "complex": rotary,
    "rows merged with another axis": lambda x: x.reshape(-1, 2).softmax(1).reshape(x.shape),
    "rows last": lambda x: (TABLE[:4].T @ x.T).T,
    "own best": lambda x: x[torch.arange(len(x)), x.argmax(1)],
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "scatter": lambda x: torch.zeros_like(x).scatter_(1, x.argmax(1, keepdim=True), x),
    "table": lambda x: TABLE[(x * 6).long().clamp(0, 6)],
    "one hot": lambda x: F.one_hot(x.argmax(1), 4) * x,
    "row by row": lambda x: torch.stack([row / row.sum() for row in x + 1]),
    "einsum": lambda x: torch.einsum("bi,bj->bij", x, x),
    "distances": lambda x: torch.cdist(x, TABLE[:4].T),
    "repeated": lambda x: x.repeat_interleave(2, 0).view(len(x), -1),
    "spectrum": lambda x: torch.stft(
        x.repeat(1, 8), 8, window=torch.ones(8), return_complex=True
    ).abs(),
}


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_model_shares_a_pass(serving, name):
    assert_as_alone(serving(SAFE[name], X), SAFE[name], [X, torch.rand(2, 4)], passes=1)


def test_torchs_layers_share_a_pass(serving):
    activations = [
        getattr(nn, name)()
        for name in nn.modules.activation.__all__
        if name
        not in ("Threshold", "MultiheadAttention", "Softmax", "Softmin", "LogSoftmax", "GLU")
    ]
    layers = [
        *activations,
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 4, 2),
        *(nn.BatchNorm2d(4), nn.InstanceNorm2d(4), nn.GroupNorm(2, 4), nn.LocalResponseNorm(2)),
        *(nn.LayerNorm([6, 6]), nn.RMSNorm(6), nn.GLU(1), nn.Dropout2d(), nn.ZeroPad2d(1)),
        *(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.LPPool2d(2, 2), nn.AdaptiveMaxPool2d(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(4), nn.CircularPad2d(1)),
        *(nn.Upsample(9, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        *(nn.PixelShuffle(2), nn.ChannelShuffle(2), nn.Sequential(nn.Unfold(2), nn.Fold(6, 2))),
        *(nn.Sequential(nn.Flatten(2), kind(36, 3, batch_first=True)) for kind in (nn.GRU, nn.RNN)),
        nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)),
    ]
    layers = nn.ModuleList(layers).eval()

    def model(x):
        results = [layer(x) for layer in layers]
        return tuple(y[0] if isinstance(y, tuple) else y for y in results)

    assert "share a pass" in serving(model, torch.rand(1, 4, 6, 6)).notes


@pytest.mark.parametrize("mask", [[1, 1, 1, 1], [1, 1, 1, 0]])
def test_a_shortcut_for_a_full_mask_has_to_give_the_same_answers(serving, mask):
    def harmless(x, mask):
        return x.sum(1) if mask.all() else (x * mask).sum(1)

    def harmful(x, mask):
        return x.sum(1) if mask.all() else (x * mask).mean(1)

    def hidden_behind_it(x, mask):
        return x.sum(1) if mask.all() else (gated(lambda x: x.flip(0))(x) * mask).sum(1)

    def another_question(x, mask):
        return (x * mask).sum(1) if mask.any() else x.clamp(max=1e20).mul(mask).sum(1) + 0

    example = X, torch.tensor([mask])
    assert "share a pass" in serving(harmless, example).notes
    for model in (harmful, hidden_behind_it, another_question):
        assert "run alone" in serving(model, example).notes


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.amax(1),
        lambda x: x.argmax(1),
        lambda x: F.avg_pool1d(x[:, None], 2).sum((1, 2)),
    ],
)
def test_padding_that_shows_only_on_some_values_or_lengths_is_not_used(serving, model):
    assert "only at equal lengths" in serving(model, torch.rand(1, 8), pad={"x": 0}).notes


def test_an_unknown_operator_counts_as_mixing(serving):
    @torch.library.custom_op("tensorferry_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert "tensorferry_test.double can combine" in serving(lambda x: double(x), X).notes


def test_a_model_that_its_handler_compiles_stays_compiled(serving):
    graphs = []
    linear = torch.compile(
        nn.Linear(4, 2), backend=lambda graph, _: lambda *a: graphs.append(1) or graph(*a)
    )
    worker = serving(lambda x: linear(x), X)
    graphs.clear()
    assert_as_alone(worker, linear, [X, X], passes=1)
    assert len(graphs) == 3
