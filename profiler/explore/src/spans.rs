//! The costs of a program whose ops are its spans, which hold one another.

use dltop_analysis::profile::{Profile, SiteCost};

use crate::Tree;

/// A span without the time of those inside it.
pub(crate) fn own_part(span: &SiteCost) -> SiteCost {
    let mut own = span.clone();
    own.cost.total_ns = own.cost.self_ns;
    own
}

/// Adds each span under those around it, with its own calls, to a tree that has been summed up.
pub(crate) fn nest(tree: &mut Tree, profiles: &[&Profile]) {
    for profile in profiles {
        for span in &profile.sites {
            let own = own_part(span).cost;
            let mut at = 0;
            tree.branches[at].cost.add(&own);
            // Totals are sums of own times, so that a span which has not ended has one too.
            for name in span.scope.as_deref().unwrap_or(&span.op).split('.') {
                if at > 0 {
                    let total_ns = &mut tree.branches[at].cost.total_ns;
                    *total_ns = total_ns.saturating_add(own.total_ns);
                }
                at = tree.heading(at, name);
            }
            tree.branches[at].cost.add(&own);
            tree.branches[at].place = span.call.map(|call| profile.calls[call].place.clone());
        }
    }
}
