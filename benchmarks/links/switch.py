"""A namespace for each rank, on a switch whose ports are shaped both ways. Needs root and iproute2.

Each node is a bridge. With several nodes, each has one uplink to a further bridge, the network.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator

import torch.distributed as dist

from benchmarks.links.namespaces import INTERFACE, bring_up, new_namespaces, run
from benchmarks.links.shaped import ShapedLink

# An idle port passes a burst at once, and a scale model's messages are small. So its packets are too.
MTU = 9000
BURST_SECONDS = 1e-3
UNLIMITED = 1e10  # bytes a second
# Bits of a TCP header's first word, by which connections get their queues. Linux gives out even ports.
SOURCE_PORT, DESTINATION_PORT, QUEUES = 0x01FE0000, 0x000001FE, 256
_SWITCH = "STRETTO_BENCHMARK_SWITCH"  # tells the ranks which namespace holds the bridges


@contextlib.contextmanager
def switched_namespaces(world: int, nodes: int) -> Iterator[list[str]]:
    """Yield the name of each rank's namespace."""
    with new_namespaces(world + 1) as (switch, *names):
        link = f"ip -netns {switch} link"
        for bridge in ["network", *(f"node{node}" for node in range(nodes))]:
            run(f"{link} add name {bridge} up type bridge")
        for node in range(nodes if nodes > 1 else 0):
            run(f"{link} add name uplink{node} mtu {MTU} type veth peer name downlink{node} mtu {MTU}")
            run(f"{link} set dev uplink{node} master node{node} up")
            run(f"{link} set dev downlink{node} master network up")
            for end in ("uplink", "downlink"):
                _share_fairly(switch, f"{end}{node}", SOURCE_PORT)
        for rank, name in enumerate(names):
            run(
                f"{link} add name port{rank} mtu {MTU} type veth peer name {INTERFACE} netns {name} mtu {MTU}"
            )
            run(f"{link} set dev port{rank} master node{rank * nodes // world} up")
            _share_fairly(name, INTERFACE, DESTINATION_PORT)
            _share_fairly(switch, f"port{rank}", SOURCE_PORT)
        bring_up(names)
        os.environ[_SWITCH] = switch
        yield names


def _limit(device: str, rate: float | None) -> str:
    """A command for `tc`."""
    rate = rate or UNLIMITED
    burst = max(1.5 * MTU, rate * BURST_SECONDS)
    return f"qdisc replace dev {device} root handle 1: tbf rate {rate:.0f}bps burst {burst:.0f} limit {2**26}"


def _share_fairly(namespace: str, device: str, port: int) -> None:
    """Let connections take turns at a device, as transfers do on a bus.

    In a single queue each small message would wait behind all the bulk data of other collectives. HTB whose
    classes have no limit is a round robin, and is in kernels that lack `fq`.
    """
    filters = f"filter add dev {device} parent 2: prio 1 protocol ip"
    commands = [
        _limit(device, None),
        f"qdisc add dev {device} parent 1:1 handle 2: htb default 1",
        f"{filters} handle 3: u32 divisor {QUEUES}",
        f"{filters} u32 match u32 0 0 hashkey mask {port:#010x} at 20 link 3:",
    ]
    for queue in range(QUEUES):
        name = f"2:{queue + 1:x}"
        commands += [
            f"class add dev {device} parent 2: classid {name} htb rate {UNLIMITED:.0f}bps "
            f"burst {2**26} cburst {2**26} quantum {MTU}",
            f"{filters} u32 ht 3:{queue:x}: match u32 0 0 flowid {name}",
        ]
    subprocess.run(
        ["tc", "-netns", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True
    )


class SwitchedLink(ShapedLink):
    """As a rank that `run_ranks` started in `switched_namespaces` sees it."""

    description = "shaped switch"

    def set_rate(self, rate: float | None, network: float | None = None) -> None:
        """`rate` is that of each rank's port, and `network` that of each node's uplink."""
        rank, in_switch = dist.get_rank(), f"tc -netns {os.environ[_SWITCH]}"
        ranks_in_node = int(os.environ["LOCAL_WORLD_SIZE"])
        self.settle()
        run(f"tc {_limit(INTERFACE, rate)}")
        run(in_switch, *_limit(f"port{rank}", rate).split())
        if ranks_in_node < dist.get_world_size() and rank % ranks_in_node == 0:
            for end in ("uplink", "downlink"):
                run(in_switch, *_limit(f"{end}{rank // ranks_in_node}", network).split())
        self.settle()
