//! A step's graph in Graphviz's language.

use std::fmt::Write;

use dltop_analysis::text;

use crate::{Kind, Node, ROOT, StepView};

/// The graph of a step: a box for each site, inside a cluster for each module, function and loop.
pub fn dot(step: &StepView) -> String {
    let mut out =
        "digraph step {\n  node [shape=box, style=rounded, fontname=monospace];\n".to_owned();
    children(step, ROOT, 1, &mut out);
    let nodes = &step.graph.nodes;
    for &(from, to) in &step.graph.edges {
        let is_carried = nodes[from].first >= nodes[to].first;
        let style = if is_carried { " [style=dashed, constraint=false]" } else { "" };
        let _ = writeln!(out, "  n{from} -> n{to}{style};");
    }
    out + "}\n"
}

fn children(step: &StepView, parent: usize, depth: usize, out: &mut String) {
    let indent = "  ".repeat(depth);
    for &at in &step.graph.nodes[parent].children {
        let node = &step.graph.nodes[at];
        let label = label(step, node);
        if node.kind == Kind::Site {
            let mark = node.marks().next();
            let colour = mark
                .map_or("black", |(mark, _)| ["red", "orange", "purple", "green"][mark as usize]);
            let _ = writeln!(out, "{indent}n{at} [label=\"{label}\", color={colour}];");
        } else {
            let _ = writeln!(out, "{indent}subgraph cluster_{at} {{\n{indent}  label=\"{label}\";");
            children(step, at, depth + 1, out);
            let _ = writeln!(out, "{indent}}}");
        }
    }
}

fn label(step: &StepView, node: &Node) -> String {
    let times = if node.times > 1 { format!(" x{}", node.times) } else { String::new() };
    let mut lines = vec![format!("{}{times}", node.title)];
    if node.kind == Kind::Site {
        lines.extend(step.trace.ops[node.last].outputs.first().map(|(it, _)| it.text.to_string()));
        lines.extend(node.place.as_ref().map(ToString::to_string));
    }
    lines.push(format!(
        "{}, {}",
        text::duration(node.duration_ns as f64),
        text::bytes(node.bytes as f64)
    ));
    lines.extend(node.marks().map(|(mark, count)| format!("{}: {count}", mark.name())));
    // Graphviz reads entities in any label, as well as escapes.
    let escape =
        |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    lines.iter().map(escape).collect::<Vec<_>>().join("\\n")
}
