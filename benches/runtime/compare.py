"""Times dltop's runtime against its peers. A ratio is the peer's time over ours.

Each side is a process. It runs three passes of its workload and prints samples of their results as
one JSON list. Then, for each number that it reads, it runs that many passes and prints the seconds
that one took. The sides take turns on the same cores, and each time is the median of its turns.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TURN_SECONDS = 0.05
WITHOUT_CACHE = "pool,plans,fusion"


@dataclass
class Side:
    name: str
    command: list[str | Path]
    optimize: str = "all"


@dataclass
class Row:
    name: str
    target: float
    # Ours, and a peer. The row shows the pair with the lowest ratio.
    pairs: list[tuple[Side, Side]] = field(default_factory=list)
    threads: int = 1
    # For a watcher, which is no part of the program.
    spare_cores: int = 0
    # Where the two sides are close, short turns and many of them tell them apart.
    rounds: int = 21


def table(arguments: argparse.Namespace, trace: Path) -> list[Row]:
    def ours(workload: str, optimize: str = "all", name: str = "dltop") -> Side:
        return Side(name, [arguments.binaries / "dltop-bench", workload], optimize)

    def torch(workload: str) -> Side:
        return Side("PyTorch", [sys.executable, HERE / "peer_torch.py", workload])

    def against_torch(name: str, target: float, optimize: str = WITHOUT_CACHE) -> Row:
        return Row(name, target, [(ours(name, optimize), torch(name))])

    def against_jax(name: str, target: float) -> Row:
        jax = Side("JAX jit", [arguments.peer_python, HERE / "peer_jax.py", name])
        return Row(name, target, [(ours(name, WITHOUT_CACHE), jax)])

    if arguments.device == "cuda":
        aims = [
            ("fma-128", 1, WITHOUT_CACHE),
            ("attention", 1, "all"),
            ("transformer", 0.77, "all"),
        ]
        # PyTorch runs its backward pass on a thread of its own there.
        return [replace(against_torch(*aim), spare_cores=3) for aim in aims]

    dynet = Side("DyNet", [arguments.peer_python, HERE / "peer_dynet.py"])
    hoisted = ours("attention-hoisted", name="hoisted by hand")
    uncached = [
        (ours(name), ours(name, WITHOUT_CACHE, f"{name}, cache off"))
        for name in ("transformer", "attention-hoisted")
    ]
    candle = Side("candle", [arguments.candle])
    unwatched = ours("attention-1", name="not recorded")
    record = [arguments.binaries / "dltop", "record", "-o", trace, "--"]
    recorded = Side("dltop", record + unwatched.command)
    return [
        Row("attention", 6, [(ours("attention"), peer) for peer in (torch("attention"), dynet)]),
        Row("attention-vs-hoisted", 0.95, [(ours("attention"), hoisted)], rounds=61),
        Row("cache-tax", 0.98, uncached, rounds=101),
        against_torch("beam-search", 10, "all"),
        against_torch("inverse-3", 4),
        against_torch("inverse-16", 4),
        against_jax("fma-32", 1.2),
        against_jax("fma-128", 1.2),
        against_jax("tanh-32", 3),
        against_torch("softmax-small", 3),
        against_torch("softmax-large", 1.6),
        against_torch("batch-norm", 3),
        Row("dispatch", 4, [(ours("dispatch", "pool,plans"), candle)]),
        against_torch("matmul", 0.95),
        against_torch("mlp", 1.7, "all"),
        against_torch("transformer", 1.45, "all"),
        Row("transformer-2t", 1.4, [(ours("transformer"), torch("transformer"))], threads=2),
        Row("recording", 0.9, [(recorded, unwatched)], spare_cores=1, rounds=61),
    ]


@contextlib.contextmanager
def started(side: Side, row: Row) -> Iterator[subprocess.Popen[str]]:
    counts = dict.fromkeys(["RAYON", "OMP", "MKL", "OPENBLAS"], str(row.threads))
    environment = {
        **os.environ,
        **{f"{library}_NUM_THREADS": count for library, count in counts.items()},
        "DLTOP_OPTIMIZE": side.optimize,
        "JAX_PLATFORMS": "cpu",
    }
    # XLA has no setting for its threads, so each side is also held to its cores.
    cores = sorted(os.sched_getaffinity(0))[-(row.threads + row.spare_cores) :]
    with subprocess.Popen(
        side.command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    ) as process:
        yield process


def answer(process: subprocess.Popen[str], passes: int | None = None) -> list[float] | float:
    if passes is not None:
        print(passes, file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        sys.exit(f"{process.args} ended with status {process.wait()}")
    return json.loads(line)


def measure(row: Row, sides: tuple[Side, Side]) -> dict[str, str | float]:
    with started(sides[0], row) as own, started(sides[1], row) as peer:
        results, expected = np.array(answer(own)), np.array(answer(peer))
        error = np.abs(results - expected).max() / np.abs(expected).max()
        if not error < 1e-4:
            sys.exit(f"{row.name}: the results differ from those of {sides[1].name} by {error:.2g}")
        passes = {}
        for process in (own, peer):
            rough = max(1, round(TURN_SECONDS / answer(process, 1)))
            passes[process] = max(1, round(TURN_SECONDS / answer(process, rough)))
        times = {own: [], peer: []}
        for index in range(row.rounds):
            for process in (own, peer) if index % 2 else (peer, own):
                # Threads that spin after their work must not run into the other side's turn.
                time.sleep(0.03 if row.threads > 1 else 0)
                times[process].append(answer(process, passes[process]))
    ours, theirs = statistics.median(times[own]), statistics.median(times[peer])
    return {
        "name": row.name,
        "ours": ours,
        "peer": theirs,
        "peer_name": sides[1].name,
        "ratio": theirs / ours,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run runtime", description=__doc__)
    parser.add_argument("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--candle", help=argparse.SUPPRESS)
    parser.add_argument("--peer-python", help=argparse.SUPPRESS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", type=lambda text: text.split(","), metavar="ROW,...")
    arguments = parser.parse_args()

    os.environ["DLTOP_DEVICE"] = arguments.device
    results = []
    with tempfile.TemporaryDirectory() as folder:
        rows = table(arguments, Path(folder, "run.dltrace"))
        if unknown := set(arguments.only or []) - {row.name for row in rows}:
            parser.error(f"there is no row {', '.join(sorted(unknown))}")
        if not arguments.json:
            print(f"{'milliseconds':<22}{'ours':>10}{'peer':>10}{'ratio':>8}{'target':>8}")
        for row in (row for row in rows if not arguments.only or row.name in arguments.only):
            result = min((measure(row, pair) for pair in row.pairs), key=lambda it: it["ratio"])
            results.append(result)
            if not arguments.json:
                times = f"{result['ours'] * 1e3:>10.4g}{result['peer'] * 1e3:>10.4g}"
                verdict = "      " if result["ratio"] >= row.target else " miss "
                ratios = f"{result['ratio']:>8.2f}{row.target or 'none':>8}{verdict}"
                print(f"{row.name:<22}{times}{ratios}{result['peer_name']}", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
