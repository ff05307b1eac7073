"""Each stored release's archive answers that release's message, whichever host runs it."""

import contextlib

import pytest
from torch.testing import assert_close

import tensorferry
from tests.hosts.conftest import served
from tests.releases import archive_of, message, versions_on


@pytest.fixture
def opened(server):
    """Gives a model once for each of its versions, and for each way to call it."""

    def each(name):
        if server is None:
            yield stack.enter_context(tensorferry.load(archive_of(name)))
            return
        for direct in [False] if server.engine == "torchserve" else [True, False]:
            for shared_memory in (None if server.engine == "ray" else True, False):
                client = server.client(direct=direct, shared_memory=shared_memory)
                stack.enter_context(client)
                for version in versions_on(server.engine):
                    yield served(client, name, version=version)

    with contextlib.ExitStack() as stack:
        yield each


@pytest.mark.parametrize("name", ["net", "bounded"])
def test_an_archive_of_0_1_or_0_2_answers(opened, name):
    x = message(name, "request")["x"]
    expected = message(name, "reply")
    for model in opened(name):
        assert model.signature().inputs["x"].shape == ("batch", 4)
        for rows in (1, 100_000, 100_000):  # a client learns from its first large reply
            assert_close(model.predict({"x": x.repeat(rows, 1)}), expected.repeat(rows, 1))
        assert_close(list(model.stream(x)), [expected])


def test_an_archive_of_0_2_keeps_its_range(opened):
    for model in opened("bounded"):
        with pytest.raises(tensorferry.InvalidInput, match="0 to 2"):
            model.predict(message("bounded", "request")["x"] + 2)


def test_an_archive_of_0_3_keeps_its_state_and_its_columns(opened):
    request = message("rent", "request")
    first = message("rent", "reply")
    second = first | {"next": first["next"] + first["price"]}
    for model in opened("rent"):
        [(name, spec)] = model.signature().inputs.items()
        assert (name, list(spec.columns)) == ("x", ["rooms", "area"])
        with model.session() as session:
            assert_close(session.predict(request), first)
            assert_close(list(session.stream(request)), [second])


def test_the_attributes_that_public_api_txt_cannot_list(server):
    if server is None:
        with tensorferry.load(archive_of("bounded")) as model:
            assert isinstance(model.handler, tensorferry.TensorHandler)
        return
    urls = [server.http_address, server.metrics_address]
    urls += [] if server.engine == "ray" else [server.management_address]
    assert len({url for url in urls if url.startswith("http://")}) == len(urls)
    with tensorferry.Client(server.address, key_file=server.key_file) as client:
        client.wait_ready("net")
