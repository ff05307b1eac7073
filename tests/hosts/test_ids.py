"""A request id, whichever host runs the handler."""

import pytest

from tensorferry import InferenceError


def test_an_id_does_no_harm_and_stays_on_the_error(models):
    assert models.probe.predict(("echo", 1), request_id="order-771") == 1
    assert list(models.probe.stream(("yield", [1, 2]), request_id="order-771")) == [1, 2]
    with pytest.raises(InferenceError, match="no luck") as caught:
        models.probe.predict(("raise", "no luck"), request_id="order-771")
    assert caught.value.request_id == "order-771"
