"""What the PyTorch probe costs, against torch.profiler. A ratio is the peer's figure over ours."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = {"rnn": "attention_rnn.py", "gpt2": "gpt2_train.py", "generate": "decoder_generate.py"}
RECORDED_STEPS = 32
SAMPLED_SECONDS, STRETCH_SECONDS = 40, 0.5
FULL, PLAIN = "torch.profiler with shapes, stacks and memory", "torch.profiler"


def run(workload, mode, watcher=()):
    """The workload's own figures, when the whole command ended, and the watcher's peak."""
    command = [*watcher, sys.executable, Path(__file__).with_name("workload.py"), workload, mode]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        own_peak = 0
        while process.poll() is None:
            own_peak = max(own_peak, peak_of(process.pid))
            time.sleep(0.02)
        finished = time.time()
        output.seek(0)
        lines = output.read().splitlines()
    if process.returncode != 0:
        sys.exit("\n".join(lines))
    figures = json.loads(next(line for line in lines if line.startswith('{"step"')))
    return {**figures, "finished": finished, "watcher_peak": own_peak}


def peak_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)


def sampled_and_alone(dltop, workload, step, trace, peer=(), after=None):
    """The time of one long loop, sampled and unwatched, and the same in processor time.

    The two run side by side in short stretches, and change cores after each. Taking turns would
    slow the sampler's clock, and so bring its windows closer together. `peer` goes before the other
    command. `after` is given the watched process's id at the end.
    """
    command = [sys.executable, Path(__file__).with_name("workload.py"), workload, "in-turns"]
    watcher = [dltop, "record", "--capture", "sampled", "-o", trace, "--"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    jobs = [subprocess.Popen(each, **pipes) for each in ([*watcher, *command], [*peer, *command])]
    pids = [int(job.stdout.readline()) for job in jobs]
    cores, totals = sorted(os.sched_getaffinity(0))[:2], [[0.0, 0.0], [0.0, 0.0]]
    for _ in range(round(SAMPLED_SECONDS / STRETCH_SECONDS)):
        cores.reverse()
        for job, pid, core in zip(jobs, pids, cores, strict=True):
            os.sched_setaffinity(pid, {core})
            print(max(1, round(STRETCH_SECONDS / step)), file=job.stdin)
        for side, job in enumerate(jobs):
            for total, spent in zip(totals, job.stdout.readline().split(), strict=True):
                total[side] += float(spent)
    if after:
        after(pids[0])
    if len({job.communicate("0\n")[0] for job in jobs}) > 1:
        sys.exit(f"{workload}: the results differ under sampling")
    return totals


def measure(dltop, name, workload, rounds, trace):
    kinds = {
        "alone": ("none", ()),
        "ours": ("none", (dltop, "record", "-o", trace, "--")),
        "plain": ("plain", ()),
        "full": ("full", ()),
    }
    runs = [{kind: run(workload, *how) for kind, how in kinds.items()} for _ in range(rounds)]
    checksums = {each[kind]["checksum"] for each in runs for kind in ("alone", "ours", "plain")}
    if len(checksums) > 1:
        sys.exit(f"{name}: the results differ between runs: {checksums}")
    step = {kind: statistics.median(each[kind]["step"] for each in runs) for kind in kinds}
    ours, peer = run(workload, "none", (dltop, "report", "--")), run(workload, "plain-answer")
    baseline = runs[0]["alone"]["peak"]
    sampled, sampled_cpu = sampled_and_alone(dltop, workload, step["alone"], f"{trace}.2")
    rows = [
        ("full", step["ours"], step["full"], FULL),
        ("plain", step["ours"], step["plain"], PLAIN),
        ("unwatched", step["ours"], step["alone"], "no profiler"),
        ("sampled", *sampled, "no profiler"),
        ("sampled-cpu", *sampled_cpu, "no profiler"),
        ("answer", ours["finished"] - ours["ended"], peer["answer"], PLAIN),
        (
            "size",
            trace.stat().st_size / RECORDED_STEPS,
            run(workload, "full-size")["bytes_per_step"],
            FULL,
        ),
        (
            "memory",
            max(ours["peak"] - baseline, 0) + ours["watcher_peak"],
            peer["peak"] - baseline,
            PLAIN,
        ),
    ]
    return [
        {
            "name": f"{row}-{name}",
            "ours": own,
            "peer": other,
            "peer_name": who,
            "ratio": other / own,
        }
        for row, own, other, who in rows
    ]


def parse_arguments(description, rounds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("dltop")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--workloads", type=Path, default=Path("../shared/programs/workloads"))
    arguments = parser.parse_args()
    if not arguments.workloads.is_dir():
        parser.error(f"there is no folder {arguments.workloads}")
    return arguments


def show(rows, as_json):
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'seconds or bytes':<24}{'ours':>12}{'peer':>12}{'ratio':>8}")
    for row in rows:
        print("{name:<24}{ours:>12.4g}{peer:>12.4g}{ratio:>8.2f}  {peer_name}".format(**row))


def main():
    arguments, rows = parse_arguments(__doc__, rounds=3), []
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else WORKLOADS:
            workload, trace = arguments.workloads / WORKLOADS[name], Path(folder, "run.dltrace")
            rows += measure(arguments.dltop, name, workload, arguments.rounds, trace)
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
