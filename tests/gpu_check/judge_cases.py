"""Shows that each judge passes a right report, and fails it with any one value made wrong.

It needs neither a GPU nor torch: `python3 tests/gpu_check/judge_cases.py`.
"""

import copy
import sys

import judges

OWN = {"allocated": 100, "reserved": 200, "total": 1000, "waits": 8, "wait_ns": 80}
GPU = {"readings": 9, "utilisation": 0.9, "throttled_share": 0, "power_watts": 400}
GPU |= {"power_limit_watts": 700, "memory_used_bytes": 300, "memory_total_bytes": 1000}
GPU |= {"peak_allocated_bytes": 100, "peak_reserved_bytes": 200}
TIME = {"duration_ns": 100, "busy_ns": 97, "waits": 8, "wait_ns": 78}
DEVICE = {"source": "traced", "bound": "device", "measured": TIME, "steps": [TIME], "gpus": [GPU]}
PROFILER = {"calls": 100, "duration_ns": 1000}
GROUP = {"backend": "nccl", "collectives": [{"calls": 5}]}
TOTALS = {"gpu_kernels": 104, "gpu_kernel_ns": 960}
KERNEL = {"name": "triton_poi_0", "calls": 104, "unplaced": 1}
SITE, MEMORY, SAMPLED = {"file": "trap.py", "line": 1}, {"on_device": 98}, {"mean": 1.1}
FINDING = {"rule": "input-wait", "share": 0.01, "deliberate": False}
FINDING |= {"sites": [SITE], "user_site": None}
REPORT = {"complete": True, "lost_events": 0, "flaws": [], "blind_spots": [], "totals": TOTALS}
REPORT |= {"kernels": [KERNEL], "memory": MEMORY, "findings": [FINDING]}
REPORT |= {"processes": [{"role": "main", "steps": 5, "device": DEVICE, "groups": [GROUP]}]}
HANDED, COUNTS = {"blind_spots": ["stood down: torch.profiler began"]}, [20]

# A judge, its arguments, and wrong values by where they go.
CASES = [
    (judges.whole, (REPORT, "all"), REPORT, {"complete": False, "blind_spots": ["stood down"]}),
    (judges.whole, (REPORT, "all"), TOTALS, {"gpu_kernels": None}),
    (judges.whole, (REPORT, "all"), DEVICE, {"source": "events"}),
    (judges.kernels, (REPORT, PROFILER, ()), TOTALS, {"gpu_kernels": 106, "gpu_kernel_ns": 940}),
    (judges.kernels, (REPORT, PROFILER, ("triton",)), KERNEL, {"name": "", "unplaced": 9}),
    (judges.memory, (REPORT, OWN), MEMORY, {"on_device": 94}),
    (judges.memory, (REPORT, OWN), GPU, {"peak_allocated_bytes": None, "peak_reserved_bytes": 100}),
    (judges.collectives, (REPORT, 5), GROUP, {"backend": "gloo", "collectives": []}),
    (judges.verdict, (REPORT, "device"), DEVICE, {"bound": "input", "source": "events"}),
    (judges.verdict, (REPORT, "device"), TIME, {"busy_ns": 2.5}),
    (judges.verdict, (REPORT, "device"), FINDING, {"share": 0.29}),
    (judges.readings, (REPORT, OWN, True), GPU, {"readings": 0, "utilisation": 90}),
    (judges.readings, (REPORT, OWN, True), GPU, {"power_watts": 4e5, "memory_used_bytes": 1}),
    (judges.waits, (REPORT, OWN), TIME, {"waits": 7, "wait_ns": 70}),
    (judges.hand_over, (HANDED, COUNTS, [20]), COUNTS, {0: 0}),
    (judges.hand_over, (HANDED, COUNTS, [20]), HANDED, {"blind_spots": []}),
    (judges.slowdown, ({"small": SAMPLED}, [{"small": {"mean": 1}}]), SAMPLED, {"mean": 1.2}),
    (judges.trap, (REPORT, "trap.py", {1: "host-sync", 2: ""}), SITE, {"line": 2}),
    (judges.trap, (REPORT, "trap.py", {1: "host-sync"}), FINDING, {"rule": "host-sync"}),
]


def problems() -> judges.Problems:
    for judge, arguments, place, wrong in CASES:
        yield from (f"{judge.__name__} fails a right report: {it}" for it in judge(*arguments))
        for key, value in wrong.items():
            spoilt, there = copy.deepcopy((arguments, place))
            there[key] = value
            if not any(judge(*spoilt)):
                yield f"{judge.__name__} passes {key} = {value}"


def check(check) -> None:
    check.judge(problems())
    check.note(f"tried on {sum(len(case[-1]) for case in CASES)} wrong reports")


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
