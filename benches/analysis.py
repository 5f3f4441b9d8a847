"""How fast dltop reads traces, against orjson. A ratio is the peer's figure over ours.

The rows after the first two have a stated target, or dltop on a shorter run, for their peer.
"""

import argparse
import json
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COUNT = """import orjson, sys
events = orjson.loads(open(sys.argv[1], 'rb').read())['traceEvents']
print(sum(event.get('cat') == 'cpu_op' for event in events))"""
PEER = """import orjson, os, sys, time
text = open(sys.argv[1], 'rb').read()
began = time.perf_counter()
trace = orjson.loads(text)
print(time.perf_counter() - began, flush=True)
os._exit(0)"""
COPIES, RANKS = 10, 256


def run(*command):
    """A command's seconds, peak bytes and output."""
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, 0
        if status != 0:
            sys.exit(f"{command} failed")
        output.seek(0)
        return seconds, usage.ru_maxrss * 1024, output.read()


def report(dltop, trace):
    seconds, peak, output = run(dltop, "report", "--no-config", "--format", "json", trace)
    return seconds, peak, json.loads(output)


def lengthen(trace, longer):
    """Writes the events of a Kineto trace ten times over, each copy later than the last."""
    with open(trace, "rb") as file, open(longer, "wb") as out:
        head, tail_at = file.read(1 << 16), file.seek(-(1 << 16), os.SEEK_END)
        tail = file.read()
        start = head.index(b"[", head.index(b'"traceEvents"')) + 1
        end = tail.rindex(b"]", 0, tail.rindex(b'"traceName"'))
        out.write(head[:start])
        for copy in range(COPIES):
            out.write(b"," if copy else b"")
            file.seek(start)
            # A child's peak starts from this process's, so the file is never held whole.
            while (left := tail_at + end - file.tell()) > 0:
                lines = (file.read(1 << 20) + file.readline())[:left]
                # Every time has as many digits as the others, so two more in front move it.
                out.write(lines.replace(b'"ts": ', b'"ts": %d' % (10 + copy)))
        out.write(tail[end:])
        # Otherwise the kernel writes it to the disk while dltop is timed.
        out.flush()
        os.fsync(out.fileno())


def first_screen(dltop, trace):
    """The seconds until the screens have drawn something."""
    terminal, program = pty.openpty()
    began = time.perf_counter()
    command = ["sh", "-c", 'stty rows 40 cols 120; exec "$0" "$1"', dltop, trace]
    process = subprocess.Popen(command, stdin=program, stdout=program, start_new_session=True)
    shown = b""
    while b"Overview" not in shown:
        if not select.select([terminal], [], [], 60)[0]:
            sys.exit("no screen came")
        shown += os.read(terminal, 1 << 16)
    seconds = time.perf_counter() - began
    process.kill()
    process.wait()
    return seconds


def events_in(trace):
    """The number of events in a native trace, from the headers of its chunks."""
    events = 0
    with open(trace, "rb") as file:
        file.seek(12)
        while header := file.read(56):
            kind, records, stored = struct.unpack_from("<4xI12xI20xI", header)
            events += records if kind == 1 else 0
            file.seek(stored, os.SEEK_CUR)
    return events


def rows_of_import(dltop, peer, trace, rounds):
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(report(dltop, trace))
        theirs.append(run(peer, "-c", PEER, trace))
    if ours[0][2]["totals"]["ops"] != int(run(peer, "-c", COUNT, trace)[2]):
        sys.exit("dltop and orjson count different ops")
    seconds, peak = (statistics.median(each[at] for each in ours) for at in (0, 1))
    yield "import", seconds, statistics.median(float(each[2]) for each in theirs), "orjson.loads"
    yield "import-memory", peak, statistics.median(each[1] for each in theirs), "orjson.loads"


def rows_of_size(dltop, trace, folder, rounds):
    longer = folder / "longer.json"
    lengthen(trace, longer)
    shorts, longs = [], []
    for _ in range(rounds):
        # Both sides run for as long, so that a slow spell of the machine is as likely in either.
        runs = [report(dltop, trace) for _ in range(COPIES)]
        shorts.append(sum(each[0] for each in runs))
        longs.append(report(dltop, longer))
    few, many = runs[0][2], longs[0][2]
    if many["totals"]["ops"] != few["totals"]["ops"] * COPIES or not many["complete"]:
        sys.exit("the longer trace was misread")
    seconds, peak = (statistics.median(each[at] for each in longs) for at in (0, 1))
    yield "long-import", seconds, statistics.median(shorts), "dltop on a tenth, ten times"
    yield "long-import-memory", peak, 500e6, "the target"
    yield "first-screen", first_screen(dltop, longer), 1.0, "the target"
    longer.unlink()


def rows_of_ranks(dltop, trace, folder):
    """Ranks of 4 MB each, which are the first events of the trace."""
    with open(trace, "rb") as file:
        text = file.read(4_000_000)
    text = text[: text.rfind(b"},\n") + 1] + b'], "distributedInfo": {"rank": %d}}'
    (folder / "ranks").mkdir()
    for rank in range(RANKS):
        (folder / f"ranks/{rank}.json").write_bytes(text.replace(b"%d}}", b"%d}}" % rank))
    seconds, _, job = report(dltop, folder / "ranks")
    if len(job["processes"]) != RANKS or not job["complete"]:
        sys.exit("the ranks were misread")
    one = statistics.median(report(dltop, folder / "ranks/0.json")[0] for _ in range(5))
    yield "ranks-256", seconds, one * RANKS, "dltop on each in turn"


def rows_of_native(dltop, steps, folder, rounds):
    figures = []
    for length in (steps, steps * COPIES):
        trace, program = folder / f"{length}.dltrace", Path(__file__).with_name("long_run.py")
        run(dltop, "record", "-o", trace, "--", sys.executable, program, str(length))
        runs = [report(dltop, trace) for _ in range(rounds)]
        figures.append([statistics.median(each[at] for each in runs) for at in (0, 1)])
    (short, small), (seconds, peak) = figures
    yield "native", seconds, events_in(trace) / 5e6, "5 million events a second"
    yield "long-native", seconds, short * COPIES, "ten times dltop on a tenth"
    yield "long-native-memory", peak, small, "dltop on a tenth"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dltop")
    parser.add_argument("--peer-python", required=True, help="an interpreter that has orjson")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trace", type=Path, help="what big_trace.py wrote, if it is at hand")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        dltop, folder, trace = arguments.dltop, Path(name), arguments.trace
        if not trace:
            trace = folder / "big.json"
            run(sys.executable, Path(__file__).parent / "workloads/big_trace.py", trace)
        figures = [
            *rows_of_import(dltop, arguments.peer_python, trace, arguments.rounds),
            *rows_of_native(dltop, 200, folder, arguments.rounds),
            *rows_of_ranks(dltop, trace, folder),
            *rows_of_size(dltop, trace, folder, arguments.rounds),
        ]
    rows = [
        {"name": name, "ours": ours, "peer": peer, "peer_name": who, "ratio": peer / ours}
        for name, ours, peer, who in figures
    ]
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'seconds or bytes':<20}{'ours':>12}{'peer':>12}{'ratio':>8}")
    for row in rows:
        print("{name:<20}{ours:>12.4g}{peer:>12.4g}{ratio:>8.2f}  {peer_name}".format(**row))


if __name__ == "__main__":
    main()
