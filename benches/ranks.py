"""How long the diagnosis of a hang takes, and its memory, for 128 ranks and for 1,024.

Four real ranks hang, and their trace is copied to make the larger jobs.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = Path(__file__).resolve().parent.parent / "tests/programs/ranks.py"


def report(dltop, path):
    """The headline of the hang, if there is one, with the seconds and megabytes that it took."""
    with tempfile.TemporaryFile() as out:
        started = time.perf_counter()
        child = subprocess.Popen([dltop, "report", "--format", "json", path], stdout=out)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        standstill = json.load(out)["standstill"] if status == 0 else None
    headline = standstill["headline"] if standstill and standstill["hang"] else None
    return headline, seconds, usage.ru_maxrss / 1000


def record_a_hang(dltop, folder):
    command = [dltop, "record", "-o", "small.dltrace", "--", sys.executable, PROGRAM, "asleep"]
    job = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, start_new_session=True)
    trace = folder / "small.dltrace.partial"
    try:
        while not trace.exists() or not report(dltop, trace)[0]:
            assert job.poll() is None
            time.sleep(1)
    finally:
        os.killpg(job.pid, signal.SIGKILL)
    return trace


def main():
    dltop, rows = Path(sys.argv[1]).resolve(), []
    with tempfile.TemporaryDirectory() as name:
        trace = record_a_hang(dltop, Path(name))
        for ranks in (128, 1024):
            folder = Path(name, str(ranks))
            folder.mkdir()
            copy = [dltop.parent / "examples/many_ranks", trace, folder, str(ranks), "77"]
            subprocess.run(copy, check=True)
            runs = sorted((report(dltop, folder) for _ in range(5)), key=lambda run: run[1])
            headline, seconds, megabytes = runs[2]
            assert headline.startswith("rank 77 is missing"), headline
            rows.append({"ranks": ranks, "seconds": seconds, "megabytes": megabytes})
    lines = ("{ranks:5} ranks  {seconds:.2f} s  {megabytes:.0f} MB".format(**row) for row in rows)
    print(json.dumps(rows) if "--json" in sys.argv else "\n".join(lines))


main()
