"""Train on two nodes, cut the link between them, and resume. Nodes are network namespaces: run as root."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks.runs import ENVIRONMENT, JOB, LAUNCH, metrics, same_result, wait_until
from benchmarks.tables import table

ADDRESSES = ("10.0.0.1", "10.0.0.2")  # inside the namespaces, which are connected to nothing else
LINK, STEPS, TIMEOUT = "link0", 60, 15


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_nodes():
    nodes = [f"stretto-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            ip("netns", "add", node)
            stack.callback(ip, "netns", "delete", node)
        ip("-n", nodes[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", nodes[1])
        for node, address in zip(nodes, ADDRESSES, strict=True):
            ip("-n", node, "address", "add", f"{address}/24", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", node, "link", "set", link, "up")
        yield nodes


@contextlib.contextmanager
def training(nodes, run_dir):
    """The multi-node script, running on each node."""
    settings = {"NODES": "2", "HEAD": ADDRESSES[0], "RANKS": "1", "RESTARTS": "0", "GLOO_SOCKET_IFNAME": LINK}
    overrides = [*JOB, f"train.steps={STEPS}", f"parallel.timeout={TIMEOUT}", f"run_dir={run_dir}"]
    jobs = []
    try:
        for number, node in enumerate(nodes):
            environment = os.environ | ENVIRONMENT | settings | {"NODE": str(number)}
            command = ["ip", "netns", "exec", node, LAUNCH / "multi_node.sh", *overrides]
            with Path(f"{run_dir}.{number}.log").open("w") as log:
                jobs.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield jobs
    finally:
        for job in jobs:
            job.terminate()
            job.wait()


def logs(run_dir):
    return [Path(f"{run_dir}.{number}.log").read_text() for number in range(len(ADDRESSES))]


def finish(nodes, run_dir):
    with training(nodes, run_dir) as jobs:
        if any(job.wait(300) for job in jobs):
            sys.exit("\n".join(logs(run_dir)))


def cut(nodes, run_dir):
    """Returns the seconds from the cut until both nodes have ended, and whether both named the cause."""
    with training(nodes, run_dir) as jobs:
        wait_until(lambda: len(metrics(run_dir)) >= STEPS // 3, *jobs)
        ip("-n", nodes[1], "link", "set", LINK, "down")
        start = time.monotonic()
        failed = [job.wait(300) != 0 for job in jobs]
        seconds = time.monotonic() - start
    ip("-n", nodes[1], "link", "set", LINK, "up")
    return seconds, all(failed) and all("Lost contact with another rank" in log for log in logs(run_dir))


def main():
    with tempfile.TemporaryDirectory() as folder, two_nodes() as nodes:
        calm, troubled = Path(folder, "calm"), Path(folder, "cut")
        finish(nodes, calm)
        seconds, clear = cut(nodes, troubled)
        finish(nodes, troubled)
        resumed = "Resuming after step" in logs(troubled)[0]
        same = same_result(troubled, calm)
    header = ["parallel.timeout", "ended after", "clear error on both", "resumed", "same losses and weights"]
    print(table(header, [[f"{TIMEOUT} s", f"{seconds:.0f} s", clear, resumed, same]]))
    sys.exit(not (clear and resumed and same))


if __name__ == "__main__":
    main()
