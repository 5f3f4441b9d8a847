"""Pure functions that hold a report to what is known. Each yields the problems that it finds."""

from collections.abc import Iterator
from statistics import median

Problems = Iterator[str]
TOLERANCE = 0.05
SOURCES = {"default": "events", "all": "traced"}
BUSY = {"device": (0.9, 1), "launch": (0, 0.6), "input": (0, 0.2)}
MOST_SAMPLED_SLOWDOWN = 1.15


def main_process(report: dict) -> dict:
    return max(report["processes"], key=lambda it: (it["role"] == "main", it["steps"]))


def device(report: dict) -> dict:
    return main_process(report)["device"] or {}


def stood_down(report: dict) -> list[str]:
    return [spot for spot in report["blind_spots"] if "stood down" in spot]


def between(what: str, found: float | None, least: float, most: float) -> Problems:
    if found is None or not least <= found <= most:
        shown = "unknown" if found is None else f"{found:.4g}"
        yield f"{what} is {shown}, not {least:.4g} to {most:.4g}"


def near(what: str, found: float | None, truth: float, tolerance: float = TOLERANCE) -> Problems:
    return between(what, found, truth * (1 - tolerance), truth * (1 + tolerance))


def whole(report: dict, mode: str) -> Problems:
    yield from stood_down(report)
    if not report["complete"] or report["lost_events"]:
        yield f"the trace is not whole: {report['flaws']}"
    if mode != "none" and not report["totals"]["gpu_kernels"]:
        yield "no kernel was recorded"
    # A program with no steps has no figures for the device.
    elif mode != "none" and device(report) and device(report).get("source") != SOURCES[mode]:
        yield f"the source of its times is {device(report).get('source')}, not {SOURCES[mode]}"


def kernels(report: dict, profiler: dict, names: tuple[str, ...]) -> Problems:
    """Some kernel's name must hold each of `names`."""
    totals, seen = report["totals"], report["kernels"]
    yield from near("the number of kernels", totals["gpu_kernels"], profiler["calls"])
    yield from near("their time in ns", totals["gpu_kernel_ns"], profiler["duration_ns"])
    unplaced, calls = (sum(it[field] or 0 for it in seen) for field in ("unplaced", "calls"))
    yield from between("the share tied to no op or line", unplaced / max(calls, 1), 0, TOLERANCE)
    for name in names:
        if not any(name in it["name"] for it in seen):
            yield f"no kernel has {name!r} in its name"


def memory(report: dict, own: dict) -> Problems:
    gpu = (device(report).get("gpus") or [{}])[0]
    yield from near("the tensors' peak", report["memory"].get("on_device"), own["allocated"])
    for kind in ("allocated", "reserved"):
        yield from near(f"the peak {kind}", gpu.get(f"peak_{kind}_bytes"), own[kind])


def collectives(report: dict, least: int) -> Problems:
    groups = [it for it in main_process(report).get("groups", []) if "nccl" in it["backend"]]
    calls = sum(each["calls"] for group in groups for each in group["collectives"])
    if calls < least:
        yield f"{calls} of NCCL's collectives were seen, of {least} or more"


def verdict(report: dict, bound: str) -> Problems:
    found = device(report)
    if found["bound"] != bound:
        yield f"it is called bound by {found['bound']}, not by {bound}"
    busy, duration = found["measured"]["busy_ns"], found["measured"]["duration_ns"]
    if found["source"] == "traced":
        yield from between("the busy share", busy and busy / duration, *BUSY[bound])
    elif busy is not None:
        yield "it gives a busy time, which events cannot measure"
    saving = sum(it["share"] for it in report["findings"] if it["rule"] == "input-wait")
    yield from between(
        "input-wait's saving", saving, *((0.5, 1) if bound == "input" else (0, 0.03))
    )


def readings(report: dict, own: dict, is_busy: bool) -> Problems:
    """NVML looks back by up to a second, so the bounds on utilisation are wide."""
    gpu = (device(report).get("gpus") or [{}])[0]
    if not gpu.get("readings"):
        yield "NVML was not read"
        return
    yield from between("utilisation", gpu["utilisation"], *((0.3, 1) if is_busy else (0, 0.3)))
    yield from near("the card's memory", gpu["memory_total_bytes"], own["total"], 0.1)
    used = gpu["memory_used_bytes"]
    yield from between("the memory in use", used, own["allocated"] / 2, own["total"])
    yield from between("the power limit", gpu["power_limit_watts"], 10, 3000)
    yield from between("power", gpu["power_watts"], 1, 1.5 * (gpu["power_limit_watts"] or 3000))
    yield from between("the throttled share", gpu["throttled_share"], 0, 1)


def waits(report: dict, own: dict) -> Problems:
    """The program has up to eight waits of one length, so one that is missed takes over a tenth."""
    steps = device(report)["steps"]
    calls, duration = (median(it[field] for it in steps) for field in ("waits", "wait_ns"))
    yield from between("the number of waits in a step", calls, own["waits"], 3 * own["waits"])
    yield from near("their time in ns", duration, own["wait_ns"], 0.1)


def hand_over(report: dict, found: list[int], expected: list[int]) -> Problems:
    if found != expected:
        yield f"torch.profiler got {found} kernels, and {expected} without dltop"
    if not any("profiler" in spot for spot in stood_down(report)):
        yield "the report does not say that CUPTI was handed over"
    yield from (spot for spot in stood_down(report) if "profiler" not in spot)


def slowdown(sampled: dict, unwatched: list[dict]) -> Problems:
    """Against the slowest unwatched run, so that noise fails nothing."""
    for model, times in sampled.items():
        ratio = times["mean"] / max(it[model]["mean"] for it in unwatched)
        yield from between(f"the {model} model's slowdown", ratio, 0, MOST_SAMPLED_SLOWDOWN)


def trap(report: dict, file: str, marks: dict[int, str]) -> Problems:
    """`marks` gives the rules, as in `A|B`, that must not name each line. Empty means all."""
    for finding in report["findings"]:
        rule, sites = finding["rule"], filter(None, [*finding["sites"], finding["user_site"]])
        lines = {it["line"] for it in sites if it["file"].endswith(file)} & marks.keys()
        # Where time goes is no claim of waste.
        is_claim = rule != "python-time" and not finding["deliberate"]
        if is_claim and any(not marks[line] or rule in marks[line].split("|") for line in lines):
            yield f"a false {rule} at line {min(lines)}"
