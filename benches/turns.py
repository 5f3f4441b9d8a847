"""Runs a workload under several watchers in short turns, so that all meet the same noise."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
WORKLOADS = {
    "rnn": FOLDER / "workloads/attention_rnn.py",
    "gpt2": FOLDER / "workloads/gpt2_train.py",
    "generate": FOLDER / "workloads/decoder_generate.py",
}
ENVIRONMENT = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
STEPS_A_TURN = 3
LOOP_SECONDS, STRETCH_SECONDS = 40, 0.5


def command(workload, schedule="in-turns", watcher="none"):
    return [sys.executable, FOLDER / "workload.py", workload, schedule, watcher]


class Job:
    def __init__(self, words):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        self.process = subprocess.Popen(words, **pipes, text=True, bufsize=1, env=ENVIRONMENT)

    def read(self):
        """The workload's next line. py-spy writes to the same output."""
        return next(it for it in self.process.stdout if it.strip() and not it.startswith("py-spy"))

    def ask(self, steps):
        print(steps, file=self.process.stdin)

    def times(self):
        return [float(seconds) for seconds in self.read().split()]


def finish(jobs):
    for job in jobs:
        job.ask(0)
    if len({job.read() for job in jobs}) > 1:
        sys.exit("the results differ between the runs")
    for job in jobs:
        job.process.communicate()


def one_at_a_time(commands, turns, clock=0):
    """For each command, the time of a step in each turn. `clock` 1 gives processor times."""
    jobs = {kind: Job(words) for kind, words in commands.items()}
    times = {kind: [] for kind in jobs}
    for job in jobs.values():
        job.read()
    for _ in range(1 + turns):
        for kind, job in jobs.items():
            job.ask(STEPS_A_TURN)
            times[kind].append(job.times()[clock] / STEPS_A_TURN)
    finish(jobs.values())
    return {kind: each[1:] for kind, each in times.items()}


def side_by_side(commands, at_the_end=None):
    """For each of two commands, the times of the stretches of one long loop.

    The two change cores after each. Taking turns would bring the sampler's windows, which go by the
    clock, closer together in steps. `at_the_end` is given the workloads' process ids.
    """
    jobs = [Job(words) for words in commands]
    pids = [int(job.read()) for job in jobs]
    cores, times, steps = sorted(os.sched_getaffinity(0))[:2], ([], []), STEPS_A_TURN
    while sum(times[1]) < LOOP_SECONDS:
        cores.reverse()
        for job, pid, core in zip(jobs, pids, cores, strict=True):
            os.sched_setaffinity(pid, {core})
            job.ask(steps)
        for job, own in zip(jobs, times, strict=True):
            own.append(job.times()[0])
        steps = max(1, round(steps * STRETCH_SECONDS / times[1][-1]))
    if at_the_end:
        at_the_end(pids)
    finish(jobs)
    return times


def row(name, ours, peer, peer_name):
    return {"name": name, "ours": ours, "peer": peer, "peer_name": peer_name, "ratio": peer / ours}


def paired_row(name, ours, peer, peer_name):
    """A row from turns, whose ratio is the median of each turn's."""
    ratio = statistics.median(theirs / own for own, theirs in zip(ours, peer, strict=True))
    return row(name, statistics.median(ours), statistics.median(peer), peer_name) | {"ratio": ratio}


def parser(description, workloads=WORKLOADS):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("dltop")
    options.add_argument("--json", action="store_true")
    options.add_argument("--only", choices=workloads)
    return options


def chosen(arguments, workloads=WORKLOADS):
    return [(name, path) for name, path in workloads.items() if arguments.only in (None, name)]


def show(rows, as_json):
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'seconds or bytes':<28}{'ours':>12}{'peer':>12}{'ratio':>8}")
    for each in rows:
        print("{name:<28}{ours:>12.4g}{peer:>12.4g}{ratio:>8.3f}  {peer_name}".format(**each))
