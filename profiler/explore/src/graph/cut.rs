//! The part of a folded graph that is drawn, and the edges between its nodes.

use std::cmp::Reverse;

use dltop_analysis::StepTrace;
use dltop_trace::Phase;
use foldhash::HashMap;

use super::{FoldedGraph, Kind, ROOT};

/// About as many nodes as a reader can follow at once.
const COMFORTABLE_NODES: usize = 12;
const MAX_EXTERNAL: usize = 3;
const MAX_EARLIER_INPUTS: usize = 4;
const MAX_EXTERNAL_AROUND_OPS: usize = 12;

/// A cut through the tree of nodes: no node in it holds another. It includes the nodes they read.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Cut {
    /// The external items, and then the nodes in the order in which they first ran.
    pub items: Vec<Item>,
    /// Pairs of positions in `items`. The first is the lower position, and the second item reads it.
    pub edges: Vec<(usize, usize)>,
    /// The items that also read a later item or themselves, from an earlier pass.
    pub carried: Vec<usize>,
}

/// One box of a [`Cut`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    /// A node.
    Node(usize),
    /// A node outside the cut, whose result is read inside.
    External(usize),
    /// An input of an op that no op of this step made.
    Earlier {
        /// The op.
        op: usize,
        /// Which of its inputs.
        input: usize,
        /// How many more such inputs it stands for.
        others: usize,
    },
}

impl Item {
    /// Its node, if it has one.
    pub fn node(self) -> Option<usize> {
        match self {
            Self::Node(node) | Self::External(node) => Some(node),
            Self::Earlier { .. } => None,
        }
    }
}

impl FoldedGraph {
    /// The nodes under `focus` to unfold at first: the largest, up to about a dozen boxes.
    pub fn worth_unfolding(&self, focus: usize) -> Vec<usize> {
        let (mut shown, mut unfolded) = (self.nodes[focus].children.clone(), Vec::new());
        loop {
            let plain = shown.iter().map(|&at| &self.nodes[at]).filter(|it| it.kind != Kind::Phase);
            let visible_ops: usize = plain.map(|node| node.ops).sum();
            let fits = |&(_, &at): &(usize, &usize)| {
                let node = &self.nodes[at];
                let is_alone = shown.len() == 1;
                let is_rolled = node.times > self.nodes[node.parent].times;
                let is_plain = !matches!(node.kind, Kind::Phase | Kind::Batch) && !is_rolled;
                let is_large = node.ops * 3 > visible_ops;
                !node.children.is_empty()
                    && (is_alone
                        || is_plain
                            && is_large
                            && shown.len() + node.children.len() <= COMFORTABLE_NODES + 1)
            };
            let candidates = shown.iter().enumerate().filter(fits);
            let Some((position, &node)) = candidates.max_by_key(|&(_, &at)| self.nodes[at].ops)
            else {
                return unfolded;
            };
            shown.splice(position..=position, self.nodes[node].children.iter().copied());
            unfolded.push(node);
        }
    }

    /// The children of `focus`, with each unfolded node replaced by its own children.
    pub fn cut(&self, trace: &StepTrace, focus: usize, is_unfolded: impl Fn(usize) -> bool) -> Cut {
        let (mut shown, mut pending) = (Vec::new(), self.nodes[focus].children.clone());
        while let Some(node) = pending.pop() {
            match &self.nodes[node].children[..] {
                children @ [_, ..] if is_unfolded(node) => pending.extend(children),
                _ => shown.push(node),
            }
        }
        let around: Vec<_> = self.ancestry(focus).collect();
        let external = |site: usize| {
            // A box for a whole phase would not show which result is read.
            let is_outermost = |&node: &usize| {
                let parent = self.nodes[node].parent;
                around.contains(&parent) || self.nodes[parent].kind == Kind::Phase
            };
            let is_same_phase =
                focus != ROOT && self.phase(site, trace) == self.phase(focus, trace);
            if !is_same_phase {
                return None;
            }
            self.ancestry(site).find(is_outermost).map(Item::External)
        };
        self.connect(trace, shown, external, Vec::new(), MAX_EXTERNAL)
    }

    /// The sites of some ops, and every input that none of those ops produced.
    pub fn cut_around(&self, trace: &StepTrace, ops: &[usize]) -> Cut {
        let mut sites: Vec<_> = ops.iter().filter_map(|&op| self.site_of(op)).collect();
        sites.sort_unstable();
        sites.dedup();
        let (mut earlier, mut known) = (Vec::new(), HashMap::default());
        for &site in &sites {
            let op = self.nodes[site].calls[0];
            for (input, operand) in trace.ops[op].inputs.iter().enumerate() {
                if operand.from.is_none_or(|from| from < trace.first) {
                    earlier.push((
                        *known.entry(operand.identity()).or_insert(Item::Earlier {
                            op,
                            input,
                            others: 0,
                        }),
                        site,
                    ));
                }
            }
        }
        // A box for each weight of a large model would hide its ops.
        if known.len() > MAX_EARLIER_INPUTS
            && let Some(&(Item::Earlier { op, input, .. }, site)) = earlier.first()
        {
            earlier = vec![(Item::Earlier { op, input, others: known.len() - 1 }, site)];
        }
        self.connect(
            trace,
            sites,
            |site| Some(Item::External(site)),
            earlier,
            MAX_EXTERNAL_AROUND_OPS,
        )
    }

    /// `external` returns the box for a site that is under none of `shown`. `earlier` holds further
    /// boxes, each with a site that reads it.
    fn connect(
        &self,
        trace: &StepTrace,
        mut shown: Vec<usize>,
        external: impl Fn(usize) -> Option<Item>,
        earlier: Vec<(Item, usize)>,
        max_external: usize,
    ) -> Cut {
        shown.sort_by_key(|&node| self.nodes[node].first);
        let mut holders = vec![None; self.nodes.len()];
        shown.iter().for_each(|&node| holders[node] = Some(node));
        for (position, node) in self.nodes.iter().enumerate().skip(1) {
            holders[position] = holders[position].or(holders[node.parent]);
        }
        let (mut links, mut crossings) = (Vec::new(), HashMap::default());
        for &(from, to) in &self.edges {
            let Some(reader) = holders[to] else { continue };
            let producer = holders[from].map(Item::Node).or_else(|| external(from));
            let (Some(producer), phase) = (producer, self.phase(from, trace)) else { continue };
            // The backward pass reads nearly all of the forward one. Only the latest read is drawn.
            if phase == Phase::Forward && self.phase(to, trace) == Phase::Backward {
                let latest = crossings.entry(reader).or_insert((from, producer));
                if self.nodes[from].last > self.nodes[latest.0].last {
                    *latest = (from, producer);
                }
            } else if producer != Item::Node(reader)
                || self.nodes[reader].times > 1 && self.nodes[from].first >= self.nodes[to].first
            {
                links.push((producer, reader));
            }
        }
        links.extend(crossings.into_iter().map(|(reader, (_, producer))| (producer, reader)));
        links.extend(earlier);

        let mut outside: Vec<_> =
            links.iter().filter(|(item, _)| !matches!(item, Item::Node(_))).collect();
        outside.sort_by_key(|&&(item, reader)| {
            (self.nodes[reader].first, Reverse(item.node().map(|node| self.nodes[node].last)))
        });
        let mut items = Vec::new();
        for &(item, _) in outside {
            if !items.contains(&item) && items.len() < max_external {
                items.push(item);
            }
        }
        items.extend(shown.into_iter().map(Item::Node));
        let positions: HashMap<_, _> =
            items.iter().zip(0..).map(|(&item, at)| (item, at)).collect();
        let mut cut = Cut { items, ..Cut::default() };
        for (producer, reader) in links {
            match (positions.get(&producer), positions[&Item::Node(reader)]) {
                (Some(&from), to) if from < to => cut.edges.push((from, to)),
                (Some(_), to) => cut.carried.push(to),
                (None, _) => {}
            }
        }
        cut.edges.sort_unstable();
        cut.edges.dedup();
        cut
    }
}
