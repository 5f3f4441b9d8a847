"""What sampling Python's stacks costs, against py-spy. A ratio is the peer's figure over ours."""

import tempfile
import time
from pathlib import Path

import turns
from turns import row


def processor_seconds(threads):
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads) / 1e9


def threads_of(pid):
    return list(Path(f"/proc/{pid}/task").iterdir())


def measure(dltop, py_spy, workload, folder):
    ours = [dltop, "record", "--capture", "sampled", "-o", folder / "ours", "--"]
    peer = [py_spy, "record", "--format", "raw", "-o", folder / "peer", "--"]
    started, shares = time.time(), []

    def read_times(pids):
        own = [it for it in threads_of(pids[0]) if "dltop-sampler" in (it / "comm").read_text()]
        parent = Path(f"/proc/{pids[1]}/stat").read_text().rpartition(")")[2].split()[1]
        for threads in (own, threads_of(parent)):
            shares.append(processor_seconds(threads) / (time.time() - started))

    commands = [[*watcher, *turns.command(workload)] for watcher in (ours, peer)]
    yield "loop", *map(sum, turns.side_by_side(commands, read_times))
    yield "core", *shares


def main():
    parser = turns.parser(__doc__)
    parser.add_argument("--py-spy", default="py-spy")
    arguments, rows = parser.parse_args(), []
    for name, workload in turns.chosen(arguments):
        with tempfile.TemporaryDirectory() as folder:
            measured = measure(arguments.dltop, arguments.py_spy, workload, Path(folder))
            rows += [row(f"{kind}-{name}", ours, peer, "py-spy") for kind, ours, peer in measured]
    turns.show(rows, arguments.json)


if __name__ == "__main__":
    main()
