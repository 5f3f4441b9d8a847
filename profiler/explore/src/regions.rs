//! Compiled regions as a tree of costs.

use dltop_analysis::{Place, Region, text};

use crate::{Branch, Tree};

/// Adds a region over its forward pass, its backward pass, its compilations and its lines. Only
/// running counts as self time.
pub(crate) fn add(tree: &mut Tree, region: &Region) {
    let (name, place, figures) = (region.name(), region.place(), &region.figures);
    let describe = || Branch {
        label: name.as_str().into(),
        note: place.map(Place::to_string).unwrap_or_default().into(),
        place: place.cloned(),
        ..Branch::default()
    };
    let branch = tree.child(0, (&name, place.map(|at| (&at.file, at.line))), describe);
    let versions = text::plural(figures.versions, "version");
    let versions = if figures.is_at_limit { versions + ", the limit" } else { versions };
    let backward_calls = text::plural(figures.backward_calls, "call");
    for (label, note, calls, self_ns, total_ns) in [
        ("forward", "", figures.calls, figures.forward_ns, figures.forward_ns),
        ("backward", &backward_calls, 0, figures.backward_ns, figures.backward_ns),
        ("compiling", &versions, 0, 0, figures.compile_ns),
    ] {
        if total_ns > 0 {
            let part = tree.heading(branch, label);
            let part = &mut tree.branches[part];
            (part.note, part.place) = (note.into(), place.cloned());
            part.cost.calls += calls;
            part.cost.self_ns = part.cost.self_ns.saturating_add(self_ns);
            part.cost.total_ns = part.cost.total_ns.saturating_add(total_ns);
        }
    }
    for (first, last_line) in &region.lines {
        let line = tree.line(branch, first);
        tree.branches[line].label = text::lines(first, *last_line).into();
    }
}
