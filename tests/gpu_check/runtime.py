"""The runtime's CUDA back end: its ops, its demos and its speed."""

import sys

from harness import ROOT, Check, Skipped, need

DEMOS = (
    "attention",
    "beam-search",
    "batched-inverse",
    "elementwise",
    "softmax",
    "warm-up",
    "transformer",
    "nan",
)


def ops(check: Check, *names: str) -> None:
    tests = [check.machine.binaries / "ops", *names, "--test-threads=1", "--skip"]
    output = check.run(*tests, "on_the_stand_in", on="runtime", DLTOP_DEVICE="cuda")
    check.note(output.strip().splitlines()[-1])
    check.require(" 0 passed" not in check.notes[-1], "no test ran")


def ops_against_the_cpu(check: Check) -> None:
    ops(check, "cuda::", "basics::", "errors::")


def ops_against_pytorch(check: Check) -> None:
    need("torch", "safetensors")
    ops(check, "pytorch::", "models::")


def demo(check: Check, name: str) -> None:
    steps = "3" if check.machine.is_stand_in else "20"
    # The wasteful form of `nan` has no loss to compare.
    fixed = ["--fixed"] if name == "nan" else []
    train = [check.dltop, "demo", name, "--train", "--steps", steps, *fixed, "--device"]
    expected = float(check.run(*train, "cpu", on="runtime").split()[-1])
    plain = check.run(*train, "cuda", on="runtime")
    watched, report = check.record([*train, "cuda"], on="runtime")
    found, kernels = float(plain.split()[-1]), report["totals"]["gpu_kernels"]
    check.note(f"{found}, and {expected} on the CPU; {kernels} kernels")
    check.require(abs(found - expected) < 2e-3 * max(1, abs(expected)), "the losses differ")
    check.require(watched == plain, f"recording changed its output to {watched!r}")
    check.require(kernels, "no kernel was recorded")


def speed(check: Check) -> None:
    need("torch", "numpy")
    check.need_a_card()
    binaries = check.machine.binaries
    if not (binaries / "dltop-bench").exists():
        raise Skipped(f"{binaries} has no dltop-bench")
    compare = [sys.executable, ROOT / "benches/runtime/compare.py", "--device", "cuda"]
    check.note("\n" + check.run(*compare, "--binaries", binaries).rstrip())
