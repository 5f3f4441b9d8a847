"""What sampling Python's stacks costs: the program's time with it and without, and its own."""

import tempfile
import time
from pathlib import Path

from probe import WORKLOADS, parse_arguments, run, sampled_and_alone, show


def sampler_seconds(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    sampler = next(each for each in threads if "dltop-sampler" in (each / "comm").read_text())
    return int((sampler / "schedstat").read_text().split()[0]) / 1e9


def measure(dltop, name, workload, folder):
    step, started, own = run(workload, "none")["step"], time.time(), []
    peer = ["env", "DLTOP_SAMPLER=0", dltop, "record", "--capture", "sampled"]
    peer += ["-o", folder / "peer.dltrace", "--"]

    def read_its_time(pid):
        own.extend([sampler_seconds(pid), time.time() - started])

    wall, _ = sampled_and_alone(dltop, workload, step, folder / "run.dltrace", peer, read_its_time)
    rows = [("steps", *wall, "DLTOP_SAMPLER=0"), ("thread", *own, "one core")]
    return [
        {"name": f"{row}-{name}", "ours": a, "peer": b, "peer_name": who, "ratio": b / a}
        for row, a, b, who in rows
    ]


def main():
    arguments, rows = parse_arguments(__doc__, rounds=1), []
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else WORKLOADS:
            workload = arguments.workloads / WORKLOADS[name]
            rows += measure(arguments.dltop, name, workload, Path(folder))
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
