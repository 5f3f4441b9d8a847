"""The cases that the tests run on the stand-in: findings, device time, graphs and NaNs."""

import judges
from harness import ROOT, Check

CASES = ROOT / "tests/programs/gpu.py"


def findings_of_unchanged(check: Check, case: str) -> list[dict]:
    program = check.python(CASES, case)
    output, report = check.watch(program)
    check.require(output == check.run(*program), "watching changed its output")
    return report["findings"]


def train(check: Check) -> None:
    lines = CASES.read_text().splitlines()
    repeats = [it for it in findings_of_unchanged(check, "train") if it["rule"] == "repeated-op"]
    order = [lines[it["sites"][0]["line"] - 1].partition("# ")[2] for it in repeats]
    check.require(order == ["costly on the device", "costly to launch"], f"it found {order}")


def busy(check: Check) -> None:
    output, report = check.watch(check.python(CASES, "busy"))
    share = (report["totals"]["gpu_kernel_ns"] or 0) / 1e9 / float(output)
    check.note(f"kernels took {share:.0%} of the time of a busy device")
    check.judge(judges.between("that share", share, 0.7, 1.3))


def unseen(check: Check) -> None:
    rules = {it["rule"] for it in findings_of_unchanged(check, "unseen")}
    check.require(not rules & {"repeated-op", "step-invariant", "dead-result"}, f"it found {rules}")


def nan(check: Check) -> None:
    report = check.watch(check.python(CASES, "nan"), "--watch", "nan")[1]
    rules = [it["rule"] for it in report["findings"]]
    check.require("nan-origin" in rules, f"it found {rules}")
