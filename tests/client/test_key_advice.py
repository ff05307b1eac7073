"""What a caller without a key is told."""

from tensorferry.client.auth import Auth


def test_the_advice_says_where_each_server_keeps_its_key(monkeypatch):
    monkeypatch.delenv("TENSORFERRY_KEY", raising=False)
    advice = Auth("localhost:1", None, None).advice()
    assert "that `serve` printed" in advice
    assert "in TorchServe's folder" in advice
