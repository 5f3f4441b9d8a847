"""Reads dltop's exports with other people's code, and prints what it finds as JSON."""

import collections
import json
import sys

import duckdb
import gprof2dot
import pydot


def chrome(path):
    with open(path, encoding="utf-8") as file:
        events = json.load(file)["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    ops = [event for event in slices if event["cat"].startswith("op")]
    starts = {(event["pid"], event["tid"], event["ts"]) for event in slices}
    arrows = [event for event in events if event["ph"] in "sf"]
    ends = collections.Counter(arrow["id"] for arrow in arrows)
    assert set(ends.values()) <= {2}, "an arrow lacks an end"
    assert all((it["pid"], it["tid"], it["ts"]) in starts for it in arrows), "an arrow is loose"

    # Perfetto drops a slice that sticks out of the one around it.
    stacks = collections.defaultdict(list)
    for op in sorted(ops, key=lambda op: (op["ts"], -op["dur"])):
        start, stack = round(op["ts"] * 1000), stacks[op["pid"], op["tid"]]
        end = start + round(op["dur"] * 1000)
        while stack and stack[-1] <= start:
            stack.pop()
        assert not stack or end <= stack[-1], f"{op} does not nest"
        stack.append(end)
    return {
        "ops": len(ops),
        "repeats": sum("repeats" in op["args"] for op in ops),
        "arrows": len(ends),
        "steps": sum(event["cat"] == "step" for event in slices),
        "names": sorted({event["name"] for event in slices}),
    }


def folded(path):
    with open(path, encoding="utf-8") as file:
        return {"self_ns": gprof2dot.CollapseParser(file).parse()[gprof2dot.SAMPLES]}


def parquet(folder):
    def query(columns, table):
        files = f"read_parquet('{folder}/{table}/*/*.parquet', hive_partitioning = true)"
        return duckdb.sql(f"select {columns} from {files}").fetchall()[0]

    ops, repeats, ranks = query(
        "count(*), count(repeats), list(distinct rank order by rank)", "ops"
    )
    return {
        "ops": ops,
        "repeats": repeats,
        "ranks": ranks,
        "allocations": query("count(*) filter (not is_free and heap = 'system')", "allocations")[0],
        "kernel_ns": query("sum(duration_ns)", "kernels")[0],
        "rules": query("list(rule order by rule)", "findings")[0],
        "files": query("list(distinct file order by file)", "ops")[0],
    }


def process(folder, pid):
    """The steps, the peak memory and the totals by module of one process in Parquet tables."""

    def query(columns, table, rest=""):
        files = f"read_parquet('{folder}/{table}/*/*.parquet')"
        return duckdb.sql(f"select {columns} from {files} where pid = {pid} {rest}").fetchall()

    steps = query("distinct step", "ops", "and step is not null order by step")
    [[peak]] = query("max(live_bytes)", "allocations")
    modules = query("scope, count(*), sum(duration_ns)", "ops", "and scope is not null group by 1")
    return [[step for (step,) in steps], peak, {name: totals for name, *totals in modules}]


def layers(folder, step):
    """The figures of one step, by name and figure."""
    files = f"read_parquet('{folder}/layers/*/*.parquet')"
    rows = duckdb.sql(f"select name, figure, value from {files} where step = {step}").fetchall()
    return {f"{name} {figure}": value for name, figure, value in rows}


def dot(path):
    """Each edge: the name and the line of its two ends, and its style."""

    def labels(graph):
        for node in graph.get_nodes():
            yield node.get_name(), (node.get("label") or "").strip('"').split("\\n")
        for cluster in graph.get_subgraphs():
            yield from labels(cluster)

    (graph,) = pydot.graph_from_dot_file(path, encoding="utf-8")
    names = {name: " ".join(lines[:1] + lines[2:3]) for name, lines in labels(graph)}
    return [
        [names[edge.get_source()], names[edge.get_destination()], edge.get("style") or ""]
        for edge in graph.get_edges()
    ]


readers = {"chrome": chrome, "dot": dot, "folded": folded, "parquet": parquet, "process": process}
readers |= {"folded-host": folded, "layers": layers}
print(json.dumps(readers[sys.argv[1]](*sys.argv[2:])))
