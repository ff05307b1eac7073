"""The process that starts or joins Ray for `serve`, which keeps Ray out of the user's process.

It runs in the server's folder, reads its `Config` there, and writes a file when it is ready or has
failed. On SIGTERM it deletes the application.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import signal
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.engines.ray.application import bind
from tensorferry.engines.ray.settings import Deployment
from tensorferry.errors import Error, listed, quoted

CONFIG_FILE = "driver.pickle"
OUTCOME_FILE = "outcome.json"

_APPLICATION = "tensorferry"
_LOAD_FAILURE = re.compile(r'^tensorferry\.errors\.Error: (model ".*)', re.MULTILINE | re.DOTALL)


class Config(NamedTuple):
    deployments: list[Deployment]
    key: str | None
    cluster: str | None  # the address to join, or None to start a local Ray
    grpc_port: int
    http: tuple[str, int]


def main() -> None:
    signal.signal(signal.SIGTERM, _exit)
    config = pickle.loads(Path(CONFIG_FILE).read_bytes())  # from `serve`, in a private folder
    try:
        with _serving(config) as host:
            _report(host=host)
            while True:
                signal.pause()
    except Exception as error:
        _report(error=str(error))
        raise


@contextlib.contextmanager
def _serving(config: Config) -> Iterator[str | None]:
    """Yields the head node's address, or None if this is the head node."""
    import ray
    from ray import serve

    from tensorferry.engines.ray import archives
    from tensorferry.engines.ray.frontend import digest_of

    _connect(config)
    signal.signal(signal.SIGTERM, _exit)  # ray.init has replaced the handler
    if (running := serve.status()).proxies or running.applications:
        raise Error(
            "Ray Serve already runs on the cluster, and would keep its own ports and applications "
            f"({listed(running.applications)}). Stop it with Ray's `serve shutdown`, or deploy "
            "with its `serve deploy`"
        )
    for deployment in config.deployments:
        archives.send(deployment.archive)
    deployed_at = None
    try:
        serve.start(
            proxy_location="EveryNode",
            http_options={"host": config.http[0], "port": config.http[1]},
            grpc_options={
                "port": config.grpc_port,
                "grpc_servicer_functions": ["tensorferry.ray_servicer"],
            },
            logging_config={"enable_access_log": False},
        )
        key_digest = digest_of(config.key.encode()) if config.key else None
        _run(bind(config.deployments, key_digest, is_local=not config.cluster))
        deployed_at = _last_deployed()
        yield None if archives.is_head() else archives.head_node()["NodeManagerAddress"]
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if deployed_at in (None, _last_deployed()):  # otherwise someone has deployed over it
            serve.delete(_APPLICATION)  # this waits for calls in flight
            if config.cluster and not serve.status().applications:
                serve.shutdown()
        ray.shutdown()


def _connect(config: Config) -> None:
    import ray

    # Ray puts the working folder first on every worker's sys.path, on every node. On the other
    # nodes, any user could make a folder of our name.
    folder = Path.cwd()
    os.chdir(sysconfig.get_path("stdlib"))
    try:
        if config.cluster is None:
            # Ray opens its temporary folder to all users, so that has to be inside a private one.
            ray.init("local", include_dashboard=False, _temp_dir=str(folder / "ray"))
        else:
            _join(config.cluster)
    finally:
        os.chdir(folder)


def _join(cluster: str) -> None:
    import ray

    try:
        ray.init(cluster)
    except Exception as error:
        raise Error(f"cannot join Ray at {quoted(cluster)}: {error}") from error


def _run(application: Any) -> None:
    from ray import serve

    try:
        serve.run(application, name=_APPLICATION)
    except RuntimeError as error:  # Ray's error names the deployment, but not the cause
        statuses = serve.status().applications[_APPLICATION].deployments.values()
        message = next((s.message for s in statuses if s.status == "DEPLOY_FAILED"), str(error))
        own = _LOAD_FAILURE.search(message)
        raise Error((own[1] if own else message).strip()) from error


def _last_deployed() -> float | None:
    from ray import serve

    application = serve.status().applications.get(_APPLICATION)
    return application.last_deployed_time_s if application else None


def _report(**outcome: str | None) -> None:
    Path("draft").write_text(json.dumps(outcome))
    Path("draft").replace(OUTCOME_FILE)


def _exit(*_: object) -> None:
    sys.exit(0)


if __name__ == "__main__":
    main()
