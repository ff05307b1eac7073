"""The process that starts or joins Ray for `serve`, which keeps Ray out of the user's process.

It runs in the server's folder, reads its `Task` there, and writes a file when it is ready or has
failed. On SIGTERM it lets the calls in flight finish, and takes the application off a cluster.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import signal
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.engines.ray.application import Order, bind
from tensorferry.engines.ray.table import APPLICATION
from tensorferry.errors import Error, listed, quoted

CONFIG_FILE = "driver.pickle"
OUTCOME_FILE = "outcome.json"

_POLL_S = 0.05
_CHECK_S = 2.0
_LOAD_FAILURE = re.compile(
    r'^tensorferry\.errors\.Error: ((?:model "|cannot listen).*)', re.MULTILINE | re.DOTALL
)


class Task(NamedTuple):
    order: Order
    cluster: str | None  # the address to join, or None to start a local Ray


def main() -> None:
    signal.signal(signal.SIGTERM, _exit)
    task = pickle.loads(Path(CONFIG_FILE).read_bytes())  # from `serve`, in a private folder
    try:
        _connect(task.cluster)
        signal.signal(signal.SIGTERM, _exit)  # ray.init has replaced the handler
        _serve(task.order)
    except Exception as error:
        _report(error=str(error))
        raise


def _serve(order: Order) -> None:
    from ray import serve

    from tensorferry.engines.ray import archives, gpus

    if (running := serve.status()).proxies or running.applications:
        raise Error(
            "Ray Serve already runs on the cluster, and would keep its own ports and applications "
            f"({listed(running.applications)}). Stop it with Ray's `serve shutdown`, or deploy "
            "with its `serve deploy`"
        )
    for deployment in order.deployments:
        archives.send(deployment.archive)
    deployed_at = None
    try:
        serve.start(proxy_location="Disabled", logging_config={"enable_access_log": False})
        while deployed_at in (None, _last_deployed()):  # otherwise someone has deployed over it
            application, table = bind(order)
            deployed_at = None
            _run(application)
            deployed_at = _last_deployed()
            _await_fronts()
            _report(host=None if archives.is_head() else archives.head_node()["NodeManagerAddress"])
            newcomers = gpus.Newcomers(table.gpus)
            while not newcomers.check():
                time.sleep(_CHECK_S)
        signal.pause()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if deployed_at in (None, _last_deployed()):
            _take_down(order)


def _await_fronts() -> None:
    import ray

    from tensorferry.engines.ray import archives, node

    while not ray.get(node.find(archives.head_node()["NodeID"]).has_loaded.remote()):
        time.sleep(_POLL_S)


def _take_down(order: Order) -> None:
    import ray
    from ray import serve

    from tensorferry.engines.ray import node

    draining = [front.drain.remote() for front in node.running()]
    ray.wait(draining, num_returns=len(draining))
    if not order.is_local:  # a local Ray is ended as a whole
        serve.delete(APPLICATION)
        for front in node.running():
            ray.kill(front)
        if not serve.status().applications:
            serve.shutdown()


def _connect(cluster: str | None) -> None:
    import ray

    from tensorferry.engines.ray import ray_internals

    # Ray puts the working folder first on every worker's sys.path, on every node. On the other
    # nodes, any user could make a folder of our name.
    folder = Path.cwd()
    os.chdir(sysconfig.get_path("stdlib"))
    try:
        if cluster is None:
            ray_internals.start_no_dashboard()
            # Ray opens its temporary folder to all users, so that has to be inside a private one.
            ray.init("local", include_dashboard=False, _temp_dir=str(folder / "ray"))
        else:
            _join(cluster)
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
        serve.run(application, name=APPLICATION)
    except RuntimeError as error:  # Ray's error names the deployment, but not the cause
        statuses = serve.status().applications[APPLICATION].deployments.values()
        message = next((s.message for s in statuses if s.status == "DEPLOY_FAILED"), str(error))
        own = _LOAD_FAILURE.search(message)
        raise Error((own[1] if own else message).strip()) from error


def _last_deployed() -> float | None:
    from ray import serve

    application = serve.status().applications.get(APPLICATION)
    return application.last_deployed_time_s if application else None


def _report(**outcome: str | None) -> None:
    Path("draft").write_text(json.dumps(outcome))
    Path("draft").replace(OUTCOME_FILE)


def _exit(*_: object) -> None:
    sys.exit(0)


if __name__ == "__main__":
    main()
