"""Two Ray nodes on this machine. The second has its own network, processes and folder."""

import contextlib
import json
import os
import subprocess
import urllib.request

import psutil

from tests.served.helpers import eventually

HEAD, OTHER = "10.9.0.1", "10.9.0.2"
ADDRESS = f"{HEAD}:6379"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def two_nodes(folder):
    """Gives the process that holds the second node. It sees nothing of what is in `folder`."""
    hide = f"mount -t tmpfs none {folder} && echo && read _"
    own = ["--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["unshare", *own, "sh", "-c", hide], **pipes) as holder,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(holder.kill)
        assert holder.stdout.readline()
        [other] = psutil.Process(holder.pid).children()
        run(*f"ip link add near type veth peer name far netns {other.pid}".split())
        stack.callback(subprocess.run, ["ip", "link", "delete", "near"], capture_output=True)
        for there, link, address in [([], "near", HEAD), (inside(other), "far", OTHER)]:
            run(*there, "ip", "address", "add", f"{address}/24", "dev", link)
            for name in (link, "lo"):
                run(*there, "ip", "link", "set", name, "up")
        run("ip", "address", "replace", HEAD, "dev", "lo")  # the link ends with the second node
        start = ["env", f"TMPDIR={folder}"]  # where each node keeps its copies of the archives
        start += ["ray", "start", "--block", "--disable-usage-stats", "--num-cpus=6"]
        start += [f"--object-store-memory={2**28}", f"--temp-dir={folder}/ray"]
        head = subprocess.Popen([*start, "--head", f"--node-ip-address={HEAD}"])
        stack.callback(end, head)
        assert eventually(lambda: count_nodes() == 1, 120)
        joining = [*inside(other), *start, f"--address={ADDRESS}", f"--node-ip-address={OTHER}"]
        stack.callback(end, subprocess.Popen(joining))
        assert eventually(lambda: count_nodes() == 2, 120)
        yield other


def inside(node):
    return ["nsenter", f"--target={node.pid}", "--net", "--mount", "--pid", f"--wd={os.getcwd()}"]  # noqa: PTH109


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


def count_nodes():
    with contextlib.suppress(OSError):
        nodes = dashboard("api/v0/nodes")["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in nodes)
    return 0


def application():
    return dashboard("api/serve/applications/")["applications"].get("tensorferry", {})


def replicas(deployment):
    """Each running one's node, by its pid."""
    found = application().get("deployments", {}).get(deployment, {}).get("replicas", [])
    return {each["pid"]: each["node_ip"] for each in found if each["state"] == "RUNNING"}
