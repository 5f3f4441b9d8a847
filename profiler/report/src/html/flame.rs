//! The page's flame graphs.
//!
//! A bar holds those beneath it, and its width is a share of its parent's. So the style sheet alone
//! can zoom in on one, when its radio button is checked.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, HashSet};

use dltop_analysis::{Summary, text, time};
use dltop_explore::{Bar, Breakdown, Flame, Mark, Tint, Tree, phase_name};
use maud::{Markup, html};

use super::words::name;
use super::{colour_of, legend, width};

/// A graph keeps its longest bars.
const MAX_BARS: usize = 600;
/// A browser flattens elements that are nested much deeper.
const MAX_DEPTH: usize = 96;

pub(super) fn graphs(summary: &Summary) -> Markup {
    let all = Breakdown::of(&summary.processes);
    let is_on_device = all.by_stack.whole().device_ns > 0;
    let mut graphs = Vec::new();
    if let Some(sampled) = &all.sampled {
        let Tree { branches, .. } = &sampled.steps;
        let title = match is_on_device {
            true => "The host's time in the steps, sampled",
            false => "All the time of the steps, sampled",
        };
        graphs.push((title, &sampled.steps, &sampled.flame, 0));
        graphs.push(("Other threads and workers", &sampled.beside, &sampled.flame, branches.len()));
    }
    let [by_stack, by_module] = &all.flames;
    let titles = match is_on_device {
        true => ["GPU time by call stack, as recorded", "GPU time by module, as recorded"],
        false => ["Ops by call stack, as recorded", "Ops by module, as recorded"],
    };
    graphs.push((titles[0], &all.by_stack, by_stack, 0));
    graphs.push((titles[1], &all.by_module, by_module, 0));
    let graphs = graphs
        .into_iter()
        .filter_map(|(title, tree, flame, first)| Some((title, Graph::new(tree, flame, first)?)));
    let graphs = Vec::from_iter(graphs);
    html! {
        @if !graphs.is_empty() {
            p.dim {
                "Callers are on top, and a bar is as wide as its time"
                @if summary.processes.len() > 1 { ", summed over " (summary.processes.len()) " processes" }
                ". Click one to zoom in, and the top one to zoom out. "
                "The graphs that are “as recorded” include the set-up and the warm-up, "
                "and put a backward op under the line of its forward op."
            }
        }
        @for (at, (title, graph)) in graphs.iter().enumerate() {
            details open[at == 0 || *title == titles[0]] { summary { (title) } (graph.draw(at)) }
        }
    }
}

struct Graph<'a> {
    tree: &'a Tree,
    /// By the position of their branch.
    bars: HashMap<usize, &'a Bar>,
    kept: HashSet<usize>,
}

impl<'a> Graph<'a> {
    /// `first` is the item of the tree's root in the flame. `None` if the tree has no time.
    fn new(tree: &'a Tree, flame: &'a Flame, first: usize) -> Option<Self> {
        let own = |bar: &'a Bar| {
            let position = bar.item?.checked_sub(first)?;
            (position < tree.branches.len() && bar.length_ns > 0).then_some((position, bar))
        };
        let bars: HashMap<_, _> =
            flame.rows.iter().flat_map(|it| &it.bars).filter_map(own).collect();
        let mut waiting = BinaryHeap::from([(bars.get(&0)?.length_ns, Reverse(0), 1)]);
        let mut kept = HashSet::new();
        while kept.len() < MAX_BARS
            && let Some((_, Reverse(position), depth)) = waiting.pop()
        {
            kept.insert(position);
            let children = tree.branches[position].children.iter().filter(|_| depth < MAX_DEPTH);
            let entry = |&child| Some((bars.get(&child)?.length_ns, Reverse(child), depth + 1));
            waiting.extend(children.filter_map(entry));
        }
        Some(Self { tree, bars, kept })
    }

    fn draw(&self, number: usize) -> Markup {
        let keys = BTreeSet::from_iter(self.kept.iter().filter_map(|at| key(self.bars[at].tint)));
        let left_out = (self.bars.len() - self.kept.len()) as u64;
        html! {
            div.flame { (self.bar(0, self.bars[&0].length_ns, number)) }
            (legend(keys))
            @if left_out > 0 { p.dim { "Left out: " (text::plural(left_out, "short or deep bar")) "." } }
        }
    }

    fn bar(&self, position: usize, parent_ns: u64, number: usize) -> Markup {
        let bar = self.bars[&position];
        let share = |whole_ns: u64| bar.length_ns as f64 / whole_ns as f64;
        let time = text::duration(bar.length_ns as f64);
        let hint = format!("{time}, {}", text::percent(share(self.bars[&0].length_ns)));
        let (label, branch) = (name(&bar.label), &self.tree.branches[position]);
        html! {
            div style=(width(share(parent_ns))) {
                label class=[key(bar.tint).map(|(colour, _)| colour)] title={ (label) ": " (hint) } {
                    input type="radio" name={ "flame" (number) };
                    (label) " " small { (hint) }
                }
                @for &child in branch.children.iter().filter(|child| self.kept.contains(child)) {
                    (self.bar(child, bar.length_ns, number))
                }
            }
        }
    }
}

/// The colour of a bar, and what that stands for.
fn key(tint: Tint) -> Option<(&'static str, &'static str)> {
    match tint {
        Tint::Work(phase) => Some((phase_name(phase), phase_name(phase))),
        Tint::Time(kind) => Some((colour_of(kind), time::kind_name(kind))),
        Tint::Marked(mark @ Mark::CacheHit) => Some(("python", mark.name())),
        Tint::Marked(mark) => Some(("wasted", mark.name())),
        Tint::Group | Tint::Within(_) | Tint::Waiting => None,
    }
}
