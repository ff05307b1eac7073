import json

from click.testing import CliRunner

from tensorferry.cli import main


def score(client, model, x=7):
    return json.loads(client.predict(model, fields={"body": {"x": x}}, raw=True))


def command(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result.output


def snapshot(**models):
    """For each model, the values of its version 1.0."""
    versions = {name: {"1.0": values} for name, values in models.items()}
    return json.dumps({"name": "startup.cfg", "modelCount": len(models), "models": versions})
