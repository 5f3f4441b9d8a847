//! What became of the results of every site, so that advice about one caller breaks no other.

use dltop_trace::{Capabilities, Frame, Location, NameId, Phase};
use foldhash::HashMap;

use super::Kind;
use crate::definitions::Definitions;
use crate::graph::needs::{MAX_SLICE, Need};
use crate::graph::{Graph, SiteKey, UseFlags};
use crate::rules::callers::Callers;

const MAX_SITES: usize = 1 << 17;

/// The calls at one site, by how much of their results was read.
#[derive(Clone, Copy, Default)]
pub(super) struct Calls {
    pub unread: u64,
    pub sliced: u64,
    pub read: u64,
    /// Whether any call gave no result, as an op that raises an error does.
    pub has_failed: bool,
}

impl Calls {
    /// The calls that are waste of this kind.
    pub fn dead(&self, kind: Kind) -> u64 {
        self.unread + if kind == Kind::Sliced { self.sliced } else { 0 }
    }

    /// The other calls.
    pub fn live(&self, kind: Kind) -> u64 {
        self.unread + self.sliced + self.read - self.dead(kind)
    }
}

#[derive(Clone, Default)]
pub(super) struct Uses(HashMap<SiteKey, Calls>);

/// The sites of each op in the source, whichever call path reaches it.
pub(super) struct ByExpression<'a> {
    sites: HashMap<(Location, NameId), Vec<(SiteKey, Calls)>>,
    definitions: &'a Definitions,
    capabilities: Capabilities,
}

impl Uses {
    /// Counts a graph's forward ops. If it `is_checked`, a result that is still alive counts as
    /// read. Otherwise that says nothing, as a variable holds its last value to the end.
    pub fn count(&mut self, graph: &Graph, needs: &[Need], is_checked: bool) {
        for (position, (node, need)) in graph.nodes.iter().zip(needs).enumerate() {
            let Some(site) = node.site() else { continue };
            if node.phase == Phase::Backward {
                continue;
            }
            if self.0.len() >= MAX_SITES && !self.0.contains_key(&site) {
                continue;
            }
            let calls = self.0.entry(site).or_default();
            let is_read = || {
                node.uses.intersects(UseFlags::USED_ELSEWHERE)
                    || graph.readers(position).any(|(reader, _)| needs[reader].fraction > 0.0)
            };
            calls.has_failed |= node.outputs.is_empty();
            match need.fraction {
                _ if graph.has_unseen_reads && !is_read() => {}
                0.0 => calls.unread += 1,
                ..=MAX_SLICE => calls.sliced += 1,
                _ => calls.read += u64::from(is_checked || is_read()),
            }
        }
    }

    pub fn count_one(&mut self, site: SiteKey, is_read: bool) {
        let calls = self.0.entry(site).or_default();
        calls.read += u64::from(is_read);
        calls.unread += u64::from(!is_read);
    }

    pub fn at(&self, site: SiteKey) -> Calls {
        self.0.get(&site).copied().unwrap_or_default()
    }

    pub fn by_expression<'a>(
        &self,
        definitions: &'a Definitions,
        capabilities: Capabilities,
    ) -> ByExpression<'a> {
        let mut sites = HashMap::<_, Vec<_>>::default();
        for (&site, &calls) in &self.0 {
            if let Some(at) = definitions.own_location(Some(site.stack)) {
                sites.entry((at, site.op)).or_default().push((site, calls));
            }
        }
        ByExpression { sites, definitions, capabilities }
    }
}

impl ByExpression<'_> {
    /// The call to give advice at, if other callers of the site's op may need what it computes.
    pub fn caller_to_blame(&self, site: SiteKey, kind: Kind) -> Option<Frame> {
        let definitions = self.definitions;
        let all = self.sites.get(&(definitions.own_location(Some(site.stack))?, site.op))?;
        let may_need_it = all.iter().filter(|(_, calls)| calls.dead(kind) <= calls.live(kind));
        Callers::new(may_need_it.map(|(other, _)| other.stack), definitions, self.capabilities)
            .parting_frame(site.stack, definitions)
    }
}
