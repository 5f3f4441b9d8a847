"""Real models: their results, memory and kernels, against what torch itself says."""

import judges
from harness import Check, Skipped, need, printed

# With what some of their kernels must be named after. The slowest to start is first.
MODELS = {
    "compiled": ("triton_", "squash_kernel"),
    "transformer": ("layer_norm",),
    "convolutions": (),
    "graph": (),
    "nccl": (),
    "streams": (),
}
LARGEST_EXAMPLE = 1 << 20


def command(check: Check, name: str, *options: str) -> list:
    if name != "streams":
        check.need_a_card()
    if name == "compiled":
        need("triton")
    return check.python("models.py", name, *options)


def unchanged(check: Check, name: str) -> None:
    program = command(check, name)
    expected = printed(check.run(*program))["results"]
    check.machine.has_run.add(name)
    for mode in judges.SOURCES:
        output, report = check.watch(program, mode=mode)
        own, found = printed(output), report["memory"].get("on_device") or 0
        check.figures[mode] = {"torch": own, "on_device": found}
        check.note(f"{mode}: {found / 2**20:.0f} MiB of torch's {own['allocated'] / 2**20:.0f}")
        check.judge(judges.memory(report, own), mode)
        if name == "nccl":
            check.judge(judges.collectives(report, len(expected)), mode)
        if own["results"] != expected and printed(check.run(*program))["results"] != expected:
            raise Skipped("two unwatched runs differ")
        check.require(own["results"] == expected, f"{mode}: watching changed its results")


def kernels(check: Check, name: str) -> None:
    """Each side sees the same seeded program from its start, with the compiler's caches full."""
    if name == "compiled" and name not in check.machine.has_run:
        check.run(*command(check, name))
    report = check.watch(command(check, name), mode="all")[1]
    profiled = command(check, name, "--profile", str(check.stem.with_suffix(".json")))
    truth, totals = printed(check.run(*profiled))["profiler"], report["totals"]
    check.figures = {"profiler": truth, "totals": totals, "kernels": report["kernels"]}
    if not truth["calls"]:
        raise Skipped("torch.profiler sees no kernel here")
    ours, theirs = (totals["gpu_kernel_ns"] or 0) / 1e6, truth["duration_ns"] / 1e6
    check.note(f"{totals['gpu_kernels']} kernels in {ours:.2f} ms")
    check.note(f"torch.profiler has {truth['calls']} in {theirs:.2f} ms")
    check.judge(judges.kernels(report, truth, MODELS[name]))
    if name == "transformer":
        size = check.trace.stat().st_size
        check.require(size <= LARGEST_EXAMPLE, f"its trace of {size} bytes is too large to store")


def hand_over(check: Check) -> None:
    program = check.python("hand_over.py", check.stem.with_suffix(".json"))
    expected = printed(check.run(*program))["kernels"]
    if not all(expected):
        raise Skipped("torch.profiler sees no kernel here")
    output, report = check.record(program, mode="all")
    found = printed(output)["kernels"]
    check.note(f"torch.profiler got {found} kernels")
    check.judge(judges.hand_over(report, found, expected))
