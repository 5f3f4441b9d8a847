//! The rule `host-sync`: many waits for the device, or reads of single numbers, which could be one.

use std::collections::BTreeMap;

use dltop_frameworks::ops;
use dltop_trace::{OpFlags, Phase, StackId};
use foldhash::HashSet;
use serde::Serialize;

use super::tally::{self, Cause, Cost, Line};
use super::{Detector, FindingBuilder, Page, Rule, Spec};
use crate::definitions::Definitions;
use crate::finding::Details;
use crate::graph::{Graph, Node};
use crate::nesting::{self, Level};
use crate::{Advice, Finding, Remedy, text};

const RULE: Rule = Rule(&Spec::new(PAGE));

const PAGE: Page = Page {
    name: "host-sync",
    about: "Many numbers are read one by one, or many ops wait for the device.",
    needs: "One step",
    fires: "A loop inside the step, or a run of lines, reads six numbers or more by `item`, `float` \
            or a test, and none needs an earlier one. On a GPU each read waits for all the \
            work queued before it. So do `cpu` and `tolist`, which count as reads there. A line also \
            fires with six blocking uploads, or six results whose size depends on the data.",
    quiet: "One read a step. A loop that a read can end, as a convergence test does. A number that \
            goes back into the next pass. The framework's own optimisers, data loading, and \
            tensors that stay on the host while the model is on a GPU.",
    saving: "The measured time of all reads but one. On a CPU that is next to nothing. On a GPU it \
             is the time for which the queue runs dry between them, and not the waits themselves.",
    before: "squared = sum(g.norm().item() ** 2 for g in grads)",
    after: "squared = torch.stack([g.norm() for g in grads]).square().sum().item()",
};

const MIN_READS: usize = 6;

#[derive(Clone, Default)]
struct State {
    the_loop: Option<Level>,
    is_on_host: bool,
    reason: Reason,
}

/// Why an op waits for the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Reason {
    /// It hands a number to the program.
    #[default]
    Read,
    /// It copies a tensor to the host.
    Download,
    /// It copies one from the host.
    Upload,
    /// It needs to know something of the data, such as the size of its result.
    Data,
}

impl Reason {
    fn of(node: &Node, definitions: &Definitions) -> Option<Self> {
        if node.flags.contains(OpFlags::HOST_READ) {
            return Some(Self::Read);
        }
        node.wait_ns?;
        let is_copy = ops::is_transfer(definitions.op(node.name));
        Some(match node.outputs.first() {
            Some((result, _)) if is_copy && result.is_on_host => Self::Download,
            Some(_) if is_copy || node.inputs.iter().any(|it| it.tensor.is_on_host) => Self::Upload,
            _ => Self::Data,
        })
    }
}

/// Where the numbers that a loop reads come from.
#[derive(Default)]
struct Sources {
    /// Some pass builds on the tensors of an earlier one.
    earlier_pass: bool,
    /// Some pass takes a new tensor from the program, which may hold a number that it has read.
    program: bool,
    /// The numbers are computed from data, and are not counters or random draws.
    data: bool,
}

#[derive(Clone, Default)]
pub(super) struct HostSyncs {
    causes: BTreeMap<Line, Cause<State>>,
    has_a_device: bool,
}

impl Detector for HostSyncs {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn can_check(&self, graph: &Graph) -> bool {
        graph.interval.is_step()
    }

    fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        self.has_a_device |= graph.nodes.iter().any(|node| !node.is_on_host());
        let mut by_site = BTreeMap::<_, Vec<usize>>::new();
        for (position, node) in graph.nodes.iter().enumerate() {
            if Reason::of(node, definitions).is_some()
                && !(self.has_a_device && node.is_on_host())
                && is_the_programs_own(node, definitions)
                && let Some(site) = node.site()
            {
                // Requests that overlap fall in one step, and one cannot read another's numbers.
                by_site.entry((site, node.thread)).or_default().push(position);
            }
        }
        // A function may also make many reads with no loop, a few on each line.
        let mut by_function = BTreeMap::<_, Vec<usize>>::new();
        for ((site, thread), reads) in by_site {
            let reason = Reason::of(&graph.nodes[reads[0]], definitions);
            let is_read = matches!(reason, Some(Reason::Read | Reason::Download));
            if reads.len() >= MIN_READS {
                self.check_loop(graph, site.stack, &reads, is_read, definitions);
            } else if is_read
                && let Some(frame) = definitions.own_frames(Some(site.stack)).next()
                && !is_a_test(&graph.nodes[reads[0]], definitions)
            {
                let function = (frame.caller, frame.location.function, thread);
                by_function.entry(function).or_default().extend(reads);
            }
        }
        for mut reads in by_function.into_values().filter(|reads| reads.len() >= MIN_READS) {
            reads.sort_unstable();
            if let Sources { data: true, program: false, earlier_pass: false } =
                sources(graph, &reads)
            {
                self.count(graph, &reads, None, definitions);
            }
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let causes =
            self.causes.values().filter(|cause| !(self.has_a_device && cause.state.is_on_host));
        causes.filter_map(|cause| finding(cause, builder)).collect()
    }
}

impl HostSyncs {
    fn check_loop(
        &mut self,
        graph: &Graph,
        stack: StackId,
        reads: &[usize],
        is_read: bool,
        definitions: &Definitions,
    ) {
        let first = &graph.nodes[reads[0]];
        let last = &graph.nodes[reads[reads.len() - 1]];
        let levels = definitions.levels(stack);
        let is_inner =
            |level: &&Level| !graph.interval.step_loops.iter().any(|outer| outer.is(level));
        let outermost = nesting::innermost_shared(&first.entries, &last.entries).unwrap_or(0);
        let loops: Vec<_> = levels.iter().skip(outermost).filter(is_inner).collect();
        // Nothing is handed to the program, so no pass can need what an earlier one has waited for.
        if !is_read {
            return self.count(graph, reads, loops.first().map(|level| **level), definitions);
        }
        // With no loop in sight, a built-in such as `map` makes the reads.
        if loops.is_empty() && definitions.is_inside_framework(Some(stack))
            || loops.iter().any(|level| definitions.may_stop_early(level))
        {
            return;
        }
        let sources = sources(graph, reads);
        if sources.data
            && !sources.program
            && (!sources.earlier_pass || only_collects(first, definitions))
        {
            self.count(graph, reads, loops.first().map(|level| **level), definitions);
        }
    }

    fn count(
        &mut self,
        graph: &Graph,
        reads: &[usize],
        the_loop: Option<Level>,
        definitions: &Definitions,
    ) {
        let first = &graph.nodes[reads[0]];
        let line = Line::of(first.stack, definitions);
        let Some(cause) = line.and_then(|line| tally::entry(&mut self.causes, line)) else {
            return;
        };
        cause.state = State {
            the_loop,
            is_on_host: first.is_on_host(),
            reason: Reason::of(first, definitions).unwrap_or_default(),
        };
        cause.charge(graph, first, Cost::paid(0, 0));
        for node in reads[1..].iter().map(|&position| &graph.nodes[position]) {
            cause.charge(graph, node, Cost::paid(node.duration_ns, 0));
        }
    }
}

/// Whether the program's own code makes a read, in the model or in an optimiser of its own.
fn is_the_programs_own(read: &Node, definitions: &Definitions) -> bool {
    read.phase == Phase::Forward
        || read.phase == Phase::Optimizer && !definitions.is_inside_framework(read.stack)
}

/// Follows each read back, as far as the read before it.
fn sources(graph: &Graph, reads: &[usize]) -> Sources {
    let mut sources = Sources::default();
    let mut seen = HashSet::default();
    let first = reads[0];
    for pair in reads.windows(2) {
        let mut pending = vec![pair[1]];
        while let Some(position) = pending.pop() {
            let node = &graph.nodes[position];
            sources.program |= node.flags.contains(OpFlags::BLANK | OpFlags::IMPURE);
            for edge in &node.inputs {
                // One element with an offset is a view of a larger tensor.
                sources.data |= edge.tensor.elements > 1 || edge.offset > 0;
                match edge.from {
                    Some(from) if from > pair[0] => {
                        if seen.insert(from) {
                            pending.push(from);
                        }
                    }
                    Some(from) => sources.earlier_pass |= from > first,
                    None => sources.program |= edge.producer > graph.nodes[first].id,
                }
            }
        }
    }
    sources
}

/// Whether a read's line only adds the number to a sum or a list.
fn only_collects(read: &Node, definitions: &Definitions) -> bool {
    line_contains(read, &[" += ", ".append(", ".push("], definitions)
        && !is_a_test(read, definitions)
}

fn is_a_test(read: &Node, definitions: &Definitions) -> bool {
    line_contains(read, &["if ", "while ", "assert"], definitions)
}

fn line_contains(node: &Node, signs: &[&str], definitions: &Definitions) -> bool {
    let place = definitions.own_location(node.stack).map(|at| definitions.place(&at));
    place
        .as_ref()
        .and_then(|place| place.text())
        .is_some_and(|line| signs.iter().any(|sign| line.contains(sign)))
}

fn finding(cause: &Cause<State>, builder: &mut FindingBuilder<'_>) -> Option<Finding> {
    let State { is_on_host, reason, .. } = cause.state;
    Some(Finding {
        remedy: if matches!(reason, Reason::Read | Reason::Download) {
            Remedy::ReadOnce
        } else {
            Remedy::Manual
        },
        the_loop: builder.loop_place(cause.state.the_loop),
        ..builder.finding(RULE, cause, HostReads { is_on_host, reason })?
    })
}

#[derive(Debug, Serialize)]
struct HostReads {
    /// Whether the tensors are in the CPU's memory.
    is_on_host: bool,
    #[serde(rename = "wait")]
    reason: Reason,
}

impl Details for HostReads {
    fn advice(&self, finding: &Finding) -> Advice {
        match self.reason {
            Reason::Read => self.of_reads(finding, "number"),
            Reason::Download => self.of_reads(finding, "tensor"),
            Reason::Upload => of_waits(
                finding,
                "upload",
                "copies from the host, and waits for the device",
                "upload once",
                "make the values on the device, or upload them together ahead of these calls; from pinned memory, `non_blocking=True` does not wait",
            ),
            Reason::Data => of_waits(
                finding,
                "op",
                "waits for the device, to learn something of the data",
                "keep sizes fixed",
                "use an op whose result's size does not depend on the data: `torch.where` or `masked_fill` for a mask, `output_size=` for `repeat_interleave`, `nonzero_static` for `nonzero`",
            ),
        }
    }
}

fn of_waits(finding: &Finding, noun: &str, label: &str, hint: &str, help: &str) -> Advice {
    let title =
        format!("{} wait for the device in each step", text::counted(finding.redundant_ops, noun));
    Advice::new(title, label)
        .help(hint, help)
        .mark(finding.the_loop(), "each pass empties the device's queue")
        .note(
            "evidence",
            format!("a synchronisation inside each call, in {}", finding.periods_seen()),
        )
}

impl HostReads {
    fn of_reads(&self, finding: &Finding, noun: &str) -> Advice {
        let numbers = text::counted(finding.redundant_ops, noun);
        let within = match finding.the_loop() {
            Some(_) => format!(" in {}", finding.loop_name()),
            None => String::new(),
        };
        let suggestion = format!(
            "keep the values as tensors{within}, then stack or sum them and read the result once"
        );
        let cost = if self.is_on_host {
            "on a CPU these reads cost little; the cost comes on a GPU, where each waits for the \
             device"
        } else {
            "each read waits for the device, so that nothing more is queued meanwhile"
        };
        let has_source = !finding.is_imported();
        let basis = if has_source { "the source and the dataflow" } else { "the dataflow" };
        let title = format!("{numbers} are read one by one in each step");
        Advice::new(title, format!("reads one {noun} at a time"))
            .help("read them once", suggestion)
            .mark(finding.the_loop(), "no pass of this loop needs an earlier read")
            .note("note", cost)
            .note("evidence", format!("{basis}, in {}", finding.periods_seen()))
            .note_if(!has_source, "assumes", "no read ends the loop; the source was not seen")
    }
}
