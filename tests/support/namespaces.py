"""Hosts that are network namespaces, joined by a bridge and by nothing else."""

import contextlib
import subprocess

from support.jobs import starter, wait_until


def are_allowed():
    return (
        subprocess.run(["unshare", "-Urmn", "true"], capture_output=True, check=False).returncode
        == 0
    )


@contextlib.contextmanager
def hosts_in(folder, count):
    """For each host, the words that run a command there. The first is 10.9.0.1, on `wire`."""
    folder.mkdir()
    with starter(folder) as start:

        def make_host(*unshare):
            host = start([*unshare, "sh", "-c", "echo up; exec sleep 3600"])
            wait_until(lambda: host.log)
            assert host.log == "up\n"
            return host.pid, f"nsenter --preserve-credentials -U -u -n -t {host.pid}".split()

        _, switch = make_host("unshare", "-Urmnu")
        run_on(switch, "ip link add name hub type bridge && ip link set hub up")
        hosts = []
        for i in range(count):
            pid, host = make_host(*switch, "unshare", "-nu")
            run_on(switch, f"ip link add port{i} type veth peer name wire netns {pid}")
            run_on(switch, f"ip link set port{i} master hub up")
            run_on(host, f"hostname host{i} && ip address add 10.9.0.{i + 1}/24 dev wire")
            run_on(host, "ip link set lo up && ip link set wire up")
            hosts.append(host)
        yield hosts


def run_on(host, script):
    subprocess.run([*host, "sh", "-c", script], check=True)
