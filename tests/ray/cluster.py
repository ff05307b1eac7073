"""Ray nodes on this machine. Each but the head has its own network, processes and folder."""

import contextlib
import json
import os
import subprocess
import urllib.request

import psutil

from tests.served.helpers import eventually

HEAD, SECOND, THIRD, FOURTH = (f"10.9.0.{number}" for number in range(1, 5))
ADDRESS = f"{HEAD}:6379"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def head(folder):
    """It stays in this network namespace, with the bridge that joins the others."""
    with contextlib.ExitStack() as stack:
        run("ip", "link", "add", "nodes", "address", "02:00:00:00:00:01", "type", "bridge")
        stack.callback(run, "ip", "link", "delete", "nodes")
        run("ip", "address", "add", f"{HEAD}/24", "dev", "nodes")
        run("ip", "link", "set", "nodes", "up")
        stack.callback(end, subprocess.Popen([*start(folder, HEAD), "--head"]))
        assert eventually(lambda: HEAD in living_nodes(), 120)
        yield


@contextlib.contextmanager
def node(folder, address, *flags):
    """Gives the node's first process. The node sees nothing of what is in `folder`."""
    hide = f"mount -t tmpfs none {folder} && echo && read _"
    own = ["--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["unshare", *own, "sh", "-c", hide], **pipes) as holder,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(holder.kill)
        assert holder.stdout.readline()
        [first] = psutil.Process(holder.pid).children()
        run(*f"ip link add {cable(address)} type veth peer name far netns {first.pid}".split())
        run("ip", "link", "set", cable(address), "master", "nodes", "up")
        run(*inside(first), "ip", "address", "add", f"{address}/24", "dev", "far")
        for name in ("far", "lo"):
            run(*inside(first), "ip", "link", "set", name, "up")
        joining = [*inside(first), *start(folder, address), f"--address={ADDRESS}", *flags]
        stack.callback(end, subprocess.Popen(joining))
        assert eventually(lambda: address in living_nodes(), 120)
        yield first


def switch_off(first, address):
    """The cable goes first, so that no other node is told of a closed connection."""
    run("ip", "link", "set", cable(address), "down")
    first.kill()  # every process of its namespace ends with it


def cable(address):
    return f"to-{address.rpartition('.')[2]}"


def start(folder, address):
    command = ["env", f"TMPDIR={folder}"]  # where each node keeps its copies of the archives
    command += ["ray", "start", "--block", "--disable-usage-stats", "--num-cpus=4"]
    command += [f"--object-store-memory={2**28}", f"--temp-dir={folder}/ray"]
    return [*command, f"--node-ip-address={address}"]


def inside(first):
    return ["nsenter", f"--target={first.pid}", "--net", "--mount", "--pid", f"--wd={os.getcwd()}"]  # noqa: PTH109


def end(process):
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                each.kill()
    process.kill()
    process.wait()


def dashboard(path):
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"http://127.0.0.1:8265/{path}", headers=headers)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)


def living_nodes():
    with contextlib.suppress(OSError):
        nodes = dashboard("api/v0/nodes")["data"]["result"]["result"]
        return [each["node_ip"] for each in nodes if each["state"] == "ALIVE"]
    return []


def application():
    return dashboard("api/serve/applications/")["applications"].get("tensorferry", {})


def replicas(deployment):
    """Each running one's node, by its id."""
    found = application().get("deployments", {}).get(deployment, {}).get("replicas", [])
    return {each["replica_id"]: each["node_ip"] for each in found if each["state"] == "RUNNING"}
