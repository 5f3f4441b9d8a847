"""Compares how dltop and Holistic Trace Analysis divide a GPU's time, on Kineto traces."""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from hta.trace_analysis import TraceAnalysis

TRACES = ("kineto-2022-a100-nccl", "kineto-h100-bert", "kineto-b200-nccl")
# HTA's time runs from the first kernel to the last, and it rounds each to whole microseconds.
MAX_DIFFERENCE = 0.02


def theirs(trace: Path) -> dict[str, float]:
    analysis = TraceAnalysis({0: str(trace)}, "/", include_last_profiler_step=True)
    times = analysis.get_temporal_breakdown(visualize=False).iloc[0]
    shares = {"idle": times["idle_time(us)"] / times["kernel_time(us)"]}
    # HTA knows only NCCL's kernels as communication, and counts a copy beside one as no overlap.
    overlap = analysis.get_comm_comp_overlap(visualize=False).iloc[0]["comp_comm_overlap_pctg"]
    return shares | ({"overlapped": overlap / 100} if overlap > 0 else {})


def ours(dltop: str, trace: Path) -> tuple[dict[str, float], str]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write("warm-up-steps = 0")
        config.flush()
        line = [dltop, "report", "--format", "json", "--config", config.name, trace]
        device = json.loads(subprocess.check_output(line))["processes"][0]["device"]
    time = device["measured"]
    exposed = time["exposed_communication_ns"] / max(time["communication_ns"], 1)
    shares = {"idle": time["idle_ns"] / time["duration_ns"], "overlapped": 1 - exposed}
    return shares, device["bound"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dltop")
    parser.add_argument("--traces", type=Path, required=True)
    arguments, misses = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    logging.disable()
    print(f"{'trace':<24}{'bound by':<10}{'share':<12}{'dltop':>8}{'HTA':>8}")
    for name in TRACES:
        trace = (arguments.traces / f"{name}.json.gz").resolve()
        own, bound = ours(arguments.dltop, trace)
        for share, value in theirs(trace).items():
            is_miss = abs(own[share] - value) > MAX_DIFFERENCE
            misses += is_miss
            mark = "  miss" if is_miss else ""
            print(f"{name:<24}{bound:<10}{share:<12}{own[share]:>8.1%}{value:>8.1%}{mark}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
