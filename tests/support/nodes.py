"""Cluster nodes as the files that describe them, for --sysroot."""

import subprocess

import pytest


class Tree:
    def __init__(self, root):
        self.root = root
        root.mkdir()

    def __str__(self):
        return str(self.root)

    def put(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
        return self

    def efa(self, attached=32, granted=32):
        self.put("sys/devices/virtual/dmi/id/product_name", "p5.48xlarge")
        for i in range(attached):
            self.put(f"sys/bus/pci/devices/0000:{i:02x}:00.0/vendor", "0x1d0f")
            self.put(f"sys/bus/pci/devices/0000:{i:02x}:00.0/device", "0xefa1")
            self.put(f"sys/class/infiniband/rdmap{i}s0/ports/1/state", "4: ACTIVE")
        for i in range(granted):
            self.put(f"dev/infiniband/uverbs{i}")
        return self

    def infiniband(self, state="4: ACTIVE"):
        self.put("sys/class/infiniband/mlx5_0/ports/1/state", state)
        return self.put("dev/infiniband/uverbs0")

    def gpus(self, count=2, driver="580.65.06", kind="Open Kernel"):
        self.put("proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX {kind} Module  {driver}")
        for i in range(count):
            text = f"Model: \t NVIDIA H100\nGPU UUID: \t GPU-{i}"
            self.put(f"proc/driver/nvidia/gpus/0000:9{i}:00.0/information", text)
        return self

    def shm(self, size):
        return self.put("proc/mounts", f"shm /dev/shm tmpfs rw,nosuid,size={size} 0 0")

    def limit(self, name, soft, hard):
        return self.put("proc/self/limits", f"Max {name}   {soft}   {hard}   units")

    def interfaces(self, *names):
        for name in names:
            self.put(f"sys/class/net/{name}/operstate", "up")
        return self


def can_mount():
    # A container may allow namespaces and still mask /proc, which the sandbox must mount anew.
    trial = "unshare -Urmpf --mount-proc mount -t tmpfs none /tmp"
    return subprocess.run(trial, shell=True, capture_output=True).returncode == 0


def with_tmpfs(folder, options):
    """The words that run a command with a file system of its own on `folder`."""
    if not can_mount():
        pytest.skip("this machine allows no user namespaces")
    script = f'mount -t tmpfs -o {options} none "$0" && exec "$@"'
    return ["unshare", "-Urm", "sh", "-c", script, str(folder)]
