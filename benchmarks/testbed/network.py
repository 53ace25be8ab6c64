"""Two network namespaces, the server's and the clients', whose only link is the forwarder.

They have no names, so they vanish with their processes, and nothing outside them is touched.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
from pathlib import Path

from benchmarks.testbed.setting import Setting

SERVER = "10.0.0.1"
WIRE = 1e6 / 8 * 1500 / 1448
"""Bytes a second on the wire for each Mbit/s of goodput."""
CLONE_NEWNET, TUNSETIFF, IFF_TUN_NO_PI, PR_SET_PDEATHSIG = 0x40000000, 0x400454CA, 0x1001, 1
FORWARDER_PRIORITY, HOST_PRIORITY, TRAINING_PRIORITY = 20, 10, 1

_libc = ctypes.CDLL(None, use_errno=True)


def address(client: int) -> str:
    return f"10.0.1.{client + 1}"


def die_with_parent() -> None:
    parent = os.getppid()
    _libc.prctl(PR_SET_PDEATHSIG, 9)
    if os.getppid() != parent:
        os._exit(1)


def set_priority(level: int) -> None:
    """Above 0, this thread goes before all ordinary ones, such as those that set up other runs."""
    os.sched_setscheduler(0, os.SCHED_RR if level else os.SCHED_OTHER, os.sched_param(level))


def compile_forwarder(folder: Path) -> Path:
    source, program = Path(__file__).with_name("forwarder.c"), folder / "forwarder"
    subprocess.run(["cc", "-O2", "-o", program, source, "-lm"], check=True)
    return program


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"network namespaces: {os.strerror(ctypes.get_errno())}")


class Namespace:
    """Making one moves this process into it."""

    def __init__(self, addresses: list[str]) -> None:
        _checked(_libc.unshare(CLONE_NEWNET))
        self.handle = os.open("/proc/self/ns/net", os.O_RDONLY)
        self.device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(self.device, TUNSETIFF, struct.pack("16sH22x", b"tun0", IFF_TUN_NO_PI))
        # The device's own queue is long, so that only the forwarder drops packets.
        commands = ["link set dev tun0 addrgenmode none txqueuelen 20000", "link set dev tun0 up"]
        commands += [f"address add {host}/16 dev tun0" for host in addresses]
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)

    def enter(self) -> None:
        _checked(_libc.setns(self.handle, CLONE_NEWNET))


class Network:
    """Leaves this process in the server's namespace."""

    def __init__(self, setting: Setting, forwarder: Path) -> None:
        self.congestion = setting.congestion
        self.clients = Namespace([address(client) for client in range(setting.clients)])
        self.server = Namespace([SERVER])
        devices = self.server.device, self.clients.device
        arguments = [*devices, setting.loss, setting.period, setting.factor]
        arguments += [WIRE * setting.egress, WIRE * setting.ingress, setting.clients, setting.cell_size]
        links = list(zip(setting.down, setting.up, setting.latency, strict=True))
        for egress, ingress, *backhaul in setting.cells or ():
            links += [(egress, ingress, 0), backhaul]
        for down, up, latency in links:
            arguments += [WIRE * down, WIRE * up, latency / 1e3]
        self.forwarder = subprocess.Popen(
            [forwarder, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=devices,
            preexec_fn=lambda: (die_with_parent(), set_priority(FORWARDER_PRIORITY)),
        )
        if not self.forwarder.stdout.readline():
            raise RuntimeError("the forwarder did not start")

    def socket(self, host: str, port: int = 0) -> socket.socket:
        """A socket of the present namespace. But for Nagle's delay, it keeps Linux's defaults."""
        made = socket.socket()
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, self.congestion.encode())
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        made.bind((host, port))
        return made

    def start_clock(self) -> None:
        self.forwarder.stdin.write(b"s")

    def close(self) -> dict[str, float]:
        """The forwarder's lateness. Every forked client must have ended."""
        return json.loads(self.forwarder.communicate(timeout=10)[0])
