"""How much each way of watching slows a model that is bound by launching, and one that is not."""

import judges
from harness import Check, printed

# Sampled ones first: the default's is judged.
MODES = [(mode, capture) for capture in ("sampled", "all") for mode in ("default", "all", "none")]


def table(rows: dict[str, dict]) -> str:
    """Most steps of a sampled run lie between windows, so its median is what remains there."""
    base = rows["unwatched"]
    columns = [(model, figure) for model in base for figure in ("mean", "median")]
    lines = [" " * 52 + "".join(f"{f'{model} {figure}':>14}" for model, figure in columns)]
    times = "".join(f"{base[model][figure] * 1e3:>11.2f} ms" for model, figure in columns)
    lines.append(f"{'a step':<52}{times}")
    for name, row in list(rows.items())[1:]:
        ratios = (row[model][figure] / base[model][figure] for model, figure in columns)
        lines.append(f"{name:<52}" + "".join(f"{ratio:>14.3f}" for ratio in ratios))
    return "".join(f"\n  {line}" for line in lines)


def measure(check: Check) -> None:
    check.need_a_card()
    plain, profiled = check.python("cost.py"), check.python("cost.py", "--profile")
    rows = check.figures
    rows["unwatched"] = printed(check.run(*plain))["plain"]
    try:
        own = printed(check.run(*profiled))
        rows["unwatched again"] = own["plain"]
        rows["torch.profiler"], rows["after torch.profiler"] = own["during"], own["after"]
        for mode, capture in MODES:
            output, report = check.watch(plain, "--capture", capture, mode=mode)
            process, times = judges.main_process(report), printed(output)["plain"]
            steps = f"{process['captured_steps']} of {process['steps']} steps"
            rows[f"{mode}, {'in full' if capture == 'all' else capture} ({steps})"] = times
            if (mode, capture) == MODES[0]:
                check.judge(judges.slowdown(times, [rows["unwatched"], own["plain"]]), mode)
        output, _ = check.record(profiled, "--capture", "sampled", mode="all")
        rows["all, sampled, after a hand-over"] = printed(output)["after"]
    finally:
        check.note(table(rows))
