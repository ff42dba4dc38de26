"""Run the check, the GPU tests and the headline benchmarks, and write their tables to OUT/report.md.

Without a GPU it is a rehearsal at small sizes, which goes to OUT/rehearsal. See docs/gpu-report.md.
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.parts import PARTS
from benchmarks.gpu_report.runner import merge, run_part


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the check and for one device's training")
    parser.add_argument(
        "--parts", nargs="+", choices=[*PARTS, "merge"], default=list(PARTS), help="merge runs nothing"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-report"))
    options = parser.parse_args(arguments)
    out = options.out.resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running command is ended too

    chosen, failed = [name for name in options.parts if name != "merge"], []
    if chosen:
        machine = Machine.here()
        out = out if machine.cards else out / "rehearsal"
        print(machine, flush=True)
    for name in chosen:
        part = PARTS[name](machine.cards, options.overrides, out / f"{name}.log")
        try:
            if not run_part(name, part, str(machine), out):
                failed.append(name)
        finally:
            merge(PARTS, out)
    print(f"Wrote {merge(PARTS, out)}." + (f" Something failed in: {', '.join(failed)}." if failed else ""))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
