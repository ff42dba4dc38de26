"""Two network namespaces joined by a veth pair whose speed `tc` limits. Needs root and iproute2."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence

INTERFACE = "wire"
SUBNET = "10.0.0"  # inside the namespaces, which are connected to nothing else
# The ranks' cores also run the network stack, whose cost is per packet.
MTU = 65535
# An idle link saves up this much and sends it at once. One and a half packets absorb a late timer.
BURST = 3 * MTU // 2
# Leave the pace to the shaper: no probing for bandwidth, no slow start after a spell of compute.
TCP = (
    "net.ipv4.tcp_congestion_control=reno",
    "net.ipv4.tcp_slow_start_after_idle=0",
    "net.ipv4.tcp_wmem=4096 16777216 16777216",
    "net.ipv4.tcp_rmem=4096 16777216 16777216",
)
# One thread a rank, and freed memory stays mapped, as under a GPU's caching allocator.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # c10d warns that the addresses have no host names
    "GLOO_SOCKET_IFNAME": INTERFACE,
    "MASTER_ADDR": f"{SUBNET}.1",
    "MASTER_PORT": "29500",
}


def run(words: str, *more: str) -> None:
    subprocess.run([*words.split(), *more], check=True)


def shape(rate: float | None) -> None:
    """Limit what the caller's end sends to `rate` bytes a second; None lifts the limit."""
    queue = "pfifo" if rate is None else f"tbf rate {rate:.0f}bps burst {BURST} limit {2**26}"
    run(f"tc qdisc replace dev {INTERFACE} root {queue}")


@contextlib.contextmanager
def new_namespaces(count: int) -> Iterator[list[str]]:
    """Yield the names of empty namespaces, and remove them however the block ends, SIGTERM included."""
    if os.geteuid() != 0:
        sys.exit("A shaped link needs network namespaces, which only root can make. Run this with sudo.")
    names = [f"stretto-{uuid.uuid4().hex[:12]}" for _ in range(count)]
    with contextlib.ExitStack() as cleanup:
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, before)
        for name in names:
            run(f"ip netns add {name}")
            cleanup.callback(run, f"ip netns delete {name}")
        yield names


def bring_up(names: Sequence[str]) -> None:
    """Give each namespace's `INTERFACE` the next address, and start it."""
    for number, name in enumerate(names, 1):
        run(f"ip -netns {name} address add {SUBNET}.{number}/24 dev {INTERFACE}")
        run(f"ip -netns {name} link set {INTERFACE} up")
        run(f"ip -netns {name} link set lo up")
        run(f"ip netns exec {name} sysctl --quiet --write", *TCP)


@contextlib.contextmanager
def joined_namespaces() -> Iterator[list[str]]:
    """Yield the names of two new namespaces with a link between them."""
    with new_namespaces(2) as names:
        first, second = (f"name {INTERFACE} netns {name} mtu {MTU}" for name in names)
        run(f"ip link add {first} type veth peer {second}")
        bring_up(names)
        yield names


def run_ranks(
    namespaces: Sequence[str], arguments: Sequence[str], world: int = 2, nodes: int = 2, **environment: str
) -> None:
    """Run `python *arguments` as `world` ranks, dealt in order over the namespaces and over the `nodes`.

    Each is pinned to a core. Where more than two would share one, the kernel balances them instead.
    """
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as cleanup:
        running = []
        for rank in range(world):
            place = f"ip netns exec {namespaces[rank * len(namespaces) // world]}"
            if world <= 2 * len(cores):
                place += f" taskset --cpu-list {cores[rank % len(cores)]}"
            layout = {
                "RANK": rank,
                "WORLD_SIZE": world,
                "LOCAL_RANK": rank % (world // nodes),
                "LOCAL_WORLD_SIZE": world // nodes,
            }
            process = subprocess.Popen(
                [*place.split(), sys.executable, *arguments],
                env=os.environ
                | ENVIRONMENT
                | environment
                | {key: str(value) for key, value in layout.items()},
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            running.append(process)
        while (codes := {process.poll() for process in running}) != {0}:
            if failures := codes - {0, None}:
                sys.exit(f"A rank ended with status {failures.pop()}; its error is above.")
            time.sleep(0.5)
