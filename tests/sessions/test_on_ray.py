"""On Ray the client carries the state even over the direct protocol, so a node may go."""

import psutil
import pytest

from tests.sessions.helpers import chunks_of, own_listener
from tests.values import assert_same

pytestmark = pytest.mark.engines("ray")


def test_a_session_outlives_the_front_that_it_began_on(server):
    tree = psutil.Process(server._process.pid).children(recursive=True)
    [front] = [each for each in tree if "NodeFront" in "".join(each.cmdline()[:1])]
    first, *rest = chunks = chunks_of(0)
    client = server.client(direct=True, timeout=120, retries=12)
    with client, client.session("listener") as session:
        answers = [session.predict(first)]
        front.kill()
        answers += map(session.predict, rest)
    assert_same(answers, own_listener(chunks))
