"""What `--watch nan` costs, against torch's anomaly detection. A ratio is the peer's over ours.

Times are the processor's, and include the recorder's own thread.
"""

import tempfile
from pathlib import Path

import turns

PEERS = {"anomaly": "torch.autograd.detect_anomaly", "recorded": "dltop record", "alone": "nothing"}


def step_times(dltop, workload, rounds, folder):
    record, alone = [dltop, "record", "-o"], turns.command(workload)
    commands = {
        "ours": [*record, folder / "ours", "--watch", "nan", "--", *alone],
        "anomaly": turns.command(workload, watcher="anomaly"),
        "recorded": [*record, folder / "recorded", "--", *alone],
        "alone": alone,
    }
    return turns.one_at_a_time(commands, rounds, clock=1)


def main():
    parser = turns.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    arguments, rows = parser.parse_args(), []
    for name, workload in turns.chosen(arguments):
        with tempfile.TemporaryDirectory() as folder:
            step = step_times(arguments.dltop, workload, arguments.rounds, Path(folder))
        for kind, peer in PEERS.items():
            rows.append(turns.paired_row(f"nan-{kind}-{name}", step["ours"], step[kind], peer))
    turns.show(rows, arguments.json)


if __name__ == "__main__":
    main()
