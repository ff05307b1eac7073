"""A second host, for a script that runs in a network namespace of its own."""

import contextlib
import subprocess

HOST = "10.9.0.1"


@contextlib.contextmanager
def other_host():
    """Gives the words that run a command there. It reaches this host at HOST."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read _"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        there = f"nsenter --target {other.pid} --net"
        for command in [
            "ip link set lo up",
            f"ip link add near type veth peer name far netns {other.pid}",
            f"ip address add {HOST}/24 dev near",
            "ip link set near up",
            f"{there} ip address add 10.9.0.2/24 dev far",
            f"{there} ip link set far up",
        ]:
            subprocess.check_call(command.split())
        yield there
