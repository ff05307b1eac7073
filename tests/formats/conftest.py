import pytest
from click.testing import CliRunner

from tensorferry.cli.convert import convert
from tensorferry.cli.inspect import inspect


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command in an empty folder. Bytes among its arguments become files."""
    monkeypatch.chdir(tmp_path)

    def run(command, *words):
        arguments = []
        for index, word in enumerate(words):
            if isinstance(word, bytes):
                (tmp_path / f"file{index}").write_bytes(word)
            arguments.append(f"file{index}" if isinstance(word, bytes) else str(word))
        result = CliRunner().invoke({"inspect": inspect, "convert": convert}[command], arguments)
        if result.exception:
            raise result.exception
        return result.output

    return run
