//! Places a finding about a whole pass through a model at the calls of that model.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dltop_frameworks::layers;
use dltop_trace::{Frame, NameId, Owner};

use super::tally::{Cause, Cost};
use super::{FindingBuilder, Rule};
use crate::finding::Details;
use crate::{Finding, Site};

/// A function of the user's with more lines in the pass than this is the model, and not its caller.
const MAX_LINES: usize = 3;

/// The ops that are reached through one line.
struct CallLine {
    cost: Cost,
    max_ops: u64,
    /// The time and bytes of the costliest, the call that leads to it, and its name.
    weight: (u64, u64),
    frame: Frame,
    op: NameId,
}

impl FindingBuilder<'_> {
    /// Like [`Self::finding`], but its sites are the few lines through which all its ops are reached.
    pub(super) fn finding_at_calls<State>(
        &mut self,
        rule: Rule,
        cause: &Cause<State>,
        details: impl Details,
    ) -> Option<Finding> {
        let finding = self.finding(rule, cause, details)?;
        Some(self.move_to_calls(finding, cause))
    }

    pub(super) fn move_to_calls<State>(
        &self,
        mut finding: Finding,
        cause: &Cause<State>,
    ) -> Finding {
        let definitions = self.definitions;
        let path = |stack| {
            let mut frames: Vec<&Frame> = definitions.own_frames(Some(stack)).collect();
            frames.reverse();
            frames
        };
        let paths: Vec<_> = finding.keys.iter().map(|key| (path(key.stack), key)).collect();
        let lines_at = |depth: usize| {
            let mut lines = BTreeMap::<_, CallLine>::new();
            for (path, key) in &paths {
                let Some(&&frame) = path.get(depth).or(path.last()) else { continue };
                let waste = &cause.sites[*key];
                let weight = (waste.cost.total_ns(), waste.cost.bytes);
                let new = CallLine { cost: Cost::default(), max_ops: 0, weight, frame, op: key.op };
                let line = lines.entry((frame.location.file, frame.location.line)).or_insert(new);
                line.cost.add(waste.cost);
                line.max_ops = line.max_ops.saturating_add(waste.max_ops);
                if weight > line.weight {
                    (line.weight, line.frame, line.op) = (weight, frame, key.op);
                }
            }
            lines
        };
        let Some((first, _)) = paths.first() else { return finding };
        let is_shared = |depth: &usize| {
            paths
                .iter()
                .all(|(path, _)| path.get(*depth).is_some_and(|it| it.id == first[*depth].id))
        };
        let parting = (0..first.len()).take_while(is_shared).count();
        let is_a_caller = |&depth: &usize| {
            let place = definitions.place(&first[depth].location);
            let is_the_model = match place.owner {
                Owner::User => lines_at(depth).len() > MAX_LINES,
                _ => true,
            };
            !(place.only_forwards()
                || is_the_model && place.function.as_deref().is_some_and(layers::runs_a_model))
        };
        let depth =
            (0..=parting.min(first.len().saturating_sub(1))).rfind(is_a_caller).unwrap_or(0);
        let mut lines: Vec<_> = lines_at(depth).into_values().collect();
        lines.sort_by_key(|line| Reverse((line.cost.total_ns(), line.cost.bytes)));
        let Some(costliest) = lines.first().map(|line| line.frame) else { return finding };
        let site = |line: &CallLine| Site {
            max_redundant_ops: line.max_ops,
            ..Site::of_cause(definitions.place(&line.frame.location), definitions.op(line.op))
        };
        finding.sites = lines.iter().map(site).collect();
        finding.stack = definitions.own_places(costliest.id);
        finding.user_site = definitions.user_places([costliest.id].into_iter()).pop();
        finding.user_sites = definitions.user_places(lines.iter().map(|line| line.frame.id));
        finding.spans.clear();
        finding.scope = None;
        finding
    }
}
