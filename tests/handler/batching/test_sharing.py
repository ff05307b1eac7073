"""Handlers that hand data from one hook to another."""

import textwrap

import pytest
import torch

from benchmarks.loader import Worker
from tensorferry import encode
from tensorferry.runner.request import Request
from tensorferry.wire.encoder import Message
from tests.handler.asking import ask, outcome

PREAMBLE = """
import contextvars, functools, io, os, queue, threading, types
import numpy as np, torch, tensorferry

class Base(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.box, self.list, self.space = {}, [], types.SimpleNamespace(tag=0)
        self.tensor, self.array, self.tag = torch.zeros(1), np.zeros(1), 0
        return torch.nn.Sequential(torch.nn.ReLU())
"""


def request(tag):
    return {"x": torch.full((1, 2), float(tag)), "tag": tag}


@pytest.fixture
def handler(tmp_path):
    def load(body, before="", batch=8, example=1, **settings):
        # TorchServe takes a file with one class of its own, so the others name another module.
        source = f"own, __name__ = __name__, '__main__'{PREAMBLE}{before}\n__name__ = own\n"
        source += "class Handler(Base):\n" + textwrap.indent(textwrap.dedent(body), "    ")
        (tmp_path / "source.py").write_text(source)
        (tmp_path / "config.yaml").write_text(str({"tensorferry": settings}))
        (tmp_path / "example-1.safetensors").write_bytes(encode(request(example)))
        worker = Worker(tmp_path, tmp_path / "source.py", batch=batch, configFile="config.yaml")
        worker.notes = "\n".join(worker.runner.notes)
        return worker

    return load


# How `prepare` writes `tag`, how `finish` reads it, and what has to be defined for that.
WAYS = {
    "an attribute": ("self.tag = tag", "self.tag", ""),
    "setattr": ("setattr(self, 'tag', tag)", "getattr(self, 'tag')", ""),
    "the class": ("type(self).on_class = tag", "self.on_class", "Base.on_class = 0"),
    "a dict": ("self.box['tag'] = tag", "self.box.get('tag', 0)", ""),
    "an alias": ("box = self.box; box['tag'] = tag", "self.box.get('tag', 0)", ""),
    "a list": ("self.list.append(tag)", "(self.list or [0])[-1]", ""),
    "a namespace": ("vars(self.space).update(tag=tag)", "self.space.tag", ""),
    "a tensor": ("self.tensor.fill_(tag)", "int(self.tensor)", ""),
    "an array": ("np.copyto(self.array, tag)", "int(self.array[0])", ""),
    "the model": ("self.model[0].tag = tag", "vars(self.model[0]).get('tag', 0)", ""),
    "a global": ("keep(tag)", "TAG", "TAG = 0\ndef keep(tag):\n global TAG\n TAG = tag"),
    "a closure": (
        "put(tag)",
        "get()",
        "def pair(tag=0):\n def put(new):\n  nonlocal tag\n  tag = new\n return put, lambda: tag\n"
        "put, get = pair()",
    ),
    "a default": ("kept()[0] = tag", "kept()[0]", "def kept(box=[0]): return box"),
    "slots": (
        "S.keep(tag)",
        "S.tag",
        "class K:\n __slots__ = ['tag']\n def keep(self, tag): self.tag = tag\nS = K(); S.tag = 0",
    ),
    "a property": (
        "self.named = tag",
        "self.tag",
        "Base.named = property(None, lambda self, tag: vars(self).update(tag=tag))",
    ),
    "a thread's own": ("L.tag = tag", "getattr(L, 'tag', 0)", "L = threading.local()"),
    "a context variable": ("V.set(tag)", "V.get(0)", "V = contextvars.ContextVar('tag')"),
    "a singleton": (
        "one()['tag'] = tag",
        "one().get('tag', 0)",
        "one = functools.cache(lambda: {})",
    ),
    "a queue": (
        "q = Q; tag and q.put(tag)",
        "Q.get() if Q.qsize() else 0",
        "Q = queue.LifoQueue()",
    ),
    "a buffer": (
        "B.seek(0); B.truncate(); B.write(str(tag))",
        "int(B.getvalue() or 0)",
        "B = io.StringIO()",
    ),
    "a large array": ("A[5, 7:8][:] = tag", "int(A[5, 7])", "A = np.zeros((640, 640))"),
    "the environment": ("os.environ['A_TAG'] = str(tag)", "int(os.environ.get('A_TAG', 0))", ""),
}


@pytest.mark.parametrize("when", ["True", "tag > 10"], ids=["always", "some requests"])
@pytest.mark.parametrize("way", WAYS)
def test_each_caller_gets_what_its_own_prepare_wrote(handler, monkeypatch, way, when):
    monkeypatch.setenv("A_TAG", "0")
    write, read, before = WAYS[way]
    body = f"""
    def keep(self, tag):
        {write}
    def prepare(self, value):
        if (tag := value["tag"]) and {when}:
            self.keep(tag)
        return value["x"]
    def finish(self, output, value):
        tag = {read}
        if tag:
            self.keep(0)
        return output.sum().item(), tag
    """
    worker = handler(body, before)
    for tags in ([2, 3, 4], [5, 11, 6, 12, 7], [13, 13, 8]):
        expected = [(2.0 * tag, tag if when == "True" or tag > 10 else 0) for tag in tags]
        assert ask(worker, *map(request, tags)) == expected


USER = """
def prepare(self, value):
    if value["tag"] > 1:
        self.user = value["tag"]
    return value["x"]
def finish(self, output, value):
    return getattr(self, "user", None)
"""


@pytest.mark.parametrize(
    "options", [{}, {"batching": "never"}, {"batching": "always"}, {"batch": 1}]
)
def test_no_setting_lets_it_reach_another_caller(handler, options):
    assert ask(handler(USER, **options), *map(request, [2, 3, 4])) == [2, 3, 4]


def run(worker, tags, *, wants_stream=False):
    requests = [Request("request", worker.runner.events) for _ in tags]
    for each, tag in zip(requests, tags):
        each.value, each.wants_stream = request(tag), wants_stream
    with torch.inference_mode():
        worker.runner.admit(requests)
        worker.runner.run(requests)
    return requests


def test_nor_does_a_stream(handler):
    streams = [each.output for each in run(handler(USER), [2, 3], wants_stream=True)]
    assert [[outcome(value.to_bytes()) for value in stream] for stream in streams] == [[2], [3]]


def test_a_write_that_changes_nothing_is_done_again_after_one_that_does(handler):
    body = """
    def prepare(self, value):
        vars(self.space).update(tag=value["tag"] > 10)
        return value["x"].mul_(2)
    def forward(self, x):
        return x + self.space.tag
    """
    worker = handler(body)
    assert "share a pass" in worker.notes
    answers = ask(worker, *map(request, [2, 11, 3]))
    assert [answer[0, 0].item() for answer in answers] == [4, 23, 6]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (USER, "prepare keeps data in self.user, which finish can read"),
        (
            """
            def prepare(self, value):
                self.tag = value["tag"]
                return value["x"]
            def forward(self, x):
                return x * 0 + self.tag
            def finish(self, output, value):
                return int(output[0, 0])
            """,
            "prepare keeps data in self.tag, which forward can read",
        ),
        (
            """
            def load(self, model_dir):
                model = Base.load(self, model_dir)
                model[0].register_forward_hook(lambda *call: self.box.update(map=call[2]))
                return model
            def prepare(self, value):
                return value["x"]
            def finish(self, output, value):
                return int(self.box["map"][0, 0])
            """,
            "forward keeps data in self.box, which finish can read",
        ),
        (
            """
            def load(self, model_dir):
                class Net(torch.nn.Module):
                    def forward(self, x):
                        self.last = x * 1
                        return x
                return Net()
            def prepare(self, value):
                return value["x"]
            def finish(self, output, value):
                return int(self.model.last[0, 0])
            """,
            'forward keeps data in "self.model.last", which another hook can read',
        ),
    ],
    ids=["prepare to finish", "prepare to forward", "a forward hook", "the model's attribute"],
)
def test_the_verdict_says_why(handler, body, reason):
    worker = handler(body)
    assert f"requests run alone: {reason}" in worker.notes
    assert ask(worker, *map(request, [2, 3, 4])) == [2, 3, 4]


def test_prepare_may_choose_the_model(handler):
    body = """
    def prepare(self, value):
        self.model = torch.neg if value["tag"] > 10 else torch.abs
        return value["x"]
    """
    worker = handler(body)
    assert "prepare keeps data in self.model, which forward can read" in worker.notes
    assert [y[0, 0].item() for y in ask(worker, *map(request, [2, 11, 3]))] == [2, -11, 3]


def test_what_a_shared_pass_wrote_is_taken_back(handler):
    body = """
    def prepare(self, value):
        return value["x"]
    def forward(self, x):
        if (x > 10).any():
            box = self.list
            box += [True]
        return x * 1
    def finish(self, output, value):
        box = self.list
        return bool(box and box.pop())
    """
    worker = handler(body)
    assert "share a pass" in worker.notes
    assert ask(worker, *map(request, [2, 11, 3])) == [False, True, False]


def test_a_seed_from_the_request_steers_its_own_answer(handler):
    body = """
    def prepare(self, value):
        torch.manual_seed(value["tag"])
        return value["x"]
    def finish(self, output, value):
        return torch.rand(()).item()
    """
    expected = [torch.rand((), generator=torch.Generator().manual_seed(n)).item() for n in (2, 3)]
    assert ask(handler(body), request(2), request(3)) == expected


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        ("{n: {'n': n} for n in range(5000)}", "two hooks use T, which is too large"),
        ("np.zeros(2**21)", "two hooks use T, which is too large"),
        ("types.MappingProxyType({n: {'n': n} for n in range(5000)})", "share a pass"),
        ("list(range(5000))", "share a pass"),
    ],
)
def test_a_large_table_of_two_hooks_has_to_be_read_only(handler, table, verdict):
    body = """
    def prepare(self, value):
        return value["x"] + len(T)
    def finish(self, output, value):
        return output - len(T)
    """
    assert verdict in handler(body, f"T = {table}").notes


def test_counters_and_constants_do_not_stop_batching(handler):
    body = """
    calls = 0
    def prepare(self, value):
        self.calls += 1
        self.box[value["tag"]] = True
        return value["x"] + self.tensor
    def forward(self, x):
        return self.model(x)
    def finish(self, output, value):
        self.list.append(1)
        return output + self.tensor, self.space.tag
    """
    worker = handler(body)
    assert [each.batch_size for each in run(worker, [2, 3, 4])] == [3, 3, 3]
    assert (worker.handler.calls, worker.handler.list) == (3, [1, 1, 1])


@pytest.mark.parametrize("hook", ["prepare", "forward", "finish"])
def test_the_contexts_first_request_is_the_hooks_own(handler, hook):
    own = "int(str(self.context.request_ids and self.context.get_request_id(0))[-1:] == '1')"
    body = f"""
    def prepare(self, value):
        return value["x"] + {own if hook == "prepare" else 0}
    def forward(self, x):
        return x + {own if hook == "forward" else 0}
    def finish(self, output, value):
        return int(output[0, 0]) + {own if hook == "finish" else 0}
    """
    worker = handler(body)
    replies = worker.batch(*[Message(request(10)).to_bytes()] * 3)
    assert list(map(outcome, replies)) == [10, 11, 10]
