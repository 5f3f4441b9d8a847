//! The costs of a run, grouped in each of the ways that people ask for.

use dltop_analysis::profile::{Cost, Profile, SiteCost};
use dltop_analysis::{DeviceSummary, Place, ProcessSummary, text};
use dltop_trace::{Capabilities, Phase};
use foldhash::HashMap;

use crate::flame::phase_name;
use crate::{Branch, File, Flame, Sampled, Tree, lines, regions, spans};

/// The costs of some processes together, over their whole run.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Breakdown {
    /// Each op, with those inside others, over the lines that call it.
    pub by_op: Tree,
    /// Each top-level op on each type of input.
    pub by_shape: Tree,
    /// Modules over their children and their ops. A module's self time is that of its own ops.
    pub by_module: Tree,
    /// Lines over their ops. A line's total time includes that of the lines that it calls.
    pub by_line: Tree,
    /// Phases over call stacks over ops.
    pub by_stack: Tree,
    /// What devices ran, and the waits for them.
    pub by_kernel: Tree,
    /// Compiled regions over their passes, their compilations and their lines.
    pub by_region: Tree,
    /// The flame graphs of `by_stack` and `by_module`.
    pub flames: [Flame; 2],
    /// All the time of their steps, if they were sampled.
    pub sampled: Option<Sampled>,
    /// The files that led to an op or a sample: the user's own first, and then the costliest.
    pub files: Vec<File>,
}

impl Breakdown {
    /// Groups what these processes' profiles hold.
    pub fn of<'a>(processes: impl IntoIterator<Item = &'a ProcessSummary>) -> Self {
        let (mut all, mut profiles) = (Self::default(), Vec::new());
        let mut of_spans = Vec::new();
        let processes: Vec<_> = processes.into_iter().collect();
        all.sampled = Sampled::of(&processes);
        for process in processes {
            let kind = if process.capabilities.contains(Capabilities::SPANS) {
                &mut of_spans
            } else {
                &mut profiles
            };
            kind.push(&*process.profile);
            process.compiled.regions.iter().for_each(|it| regions::add(&mut all.by_region, it));
            if let Some(device) = &process.device {
                all.add_device(device);
            }
        }
        let mut longest = HashMap::default();
        profiles.iter().for_each(|profile| all.add(profile, &mut longest));
        of_spans.iter().for_each(|profile| all.add_spans(profile));
        all.trees().into_iter().for_each(Tree::sum_up);
        for (op, cost) in profiles.iter().flat_map(|profile| &profile.inner) {
            let branch = all.by_op.op(0, op);
            let inside = all.by_op.heading(branch, "not at the top level");
            [0, branch, inside].iter().for_each(|&at| all.by_op.branches[at].cost.add(cost));
        }
        time_own_ops(&mut all.by_module);
        spans::nest(&mut all.by_module, &of_spans);
        time_own_ops(&mut all.by_line);
        all.files = lines::files(&all.by_stack);
        for line in all.files.iter().flat_map(|file| file.lines.values()) {
            let branch = all.by_line.line(0, &line.place);
            all.by_line.branches[branch].cost.total_ns = line.through.total_ns;
        }
        all.sampled.iter().for_each(|sampled| lines::add_samples(&mut all.files, sampled));
        all.trees().into_iter().for_each(Tree::order);
        all.flames = [&all.by_stack, &all.by_module].map(Flame::of);
        all
    }

    fn trees(&mut self) -> [&mut Tree; 7] {
        let Self { by_op, by_shape, by_module, by_line, by_stack, by_kernel, by_region, .. } = self;
        [by_op, by_shape, by_module, by_line, by_stack, by_kernel, by_region]
    }

    fn add_device(&mut self, device: &DeviceSummary) {
        let kernels = device
            .kernels
            .iter()
            .map(|it| (&it.name, it.calls, it.duration_ns, it.too_short, false));
        let waits = device.waits.iter().map(|it| (&it.name, it.calls, it.duration_ns, 0, true));
        for (name, calls, duration_ns, too_short, is_wait) in kernels.chain(waits) {
            let note = match too_short {
                _ if is_wait => "the host waits",
                0 => "",
                _ if too_short == calls => "too short to time",
                _ => "some too short to time",
            };
            let describe = || Branch {
                label: text::kernel(name).into(),
                note: note.into(),
                ..Branch::default()
            };
            let branch = self.by_kernel.child(0, (name, is_wait), describe);
            let mut cost = Cost::default();
            cost.calls = calls;
            cost.total_ns = duration_ns;
            cost.self_ns = if is_wait { 0 } else { duration_ns };
            self.by_kernel.branches[branch].cost.add(&cost);
        }
    }

    /// An op of a module shows the line of its costliest site. `longest` holds that site's time.
    fn add(&mut self, profile: &Profile, longest: &mut HashMap<usize, u64>) {
        let mut stacks = HashMap::default();
        for site in &profile.sites {
            let place = site.call.map(|call| &profile.calls[call].place);
            add_under_op(&mut self.by_op, site, place);
            let line = line_or_none(&mut self.by_line, 0, place);
            add_op(&mut self.by_line, line, site).place = place.cloned();

            let path = site.scope.as_deref().unwrap_or("(no module)").split('.');
            let module = path.fold(0, |parent, name| self.by_module.heading(parent, name));
            let time = longest.entry(self.by_module.op(module, &site.op)).or_default();
            let leaf = add_op(&mut self.by_module, module, site);
            if site.cost.total_ns >= *time {
                *time = site.cost.total_ns;
                leaf.place = place.cloned();
            }

            let frame = stack(&mut self.by_stack, profile, site.phase, site.call, &mut stacks);
            add_op(&mut self.by_stack, frame, site).place = place.cloned();
        }
        for shape in &profile.shapes {
            let (label, note) = (shape.op.clone(), shape.inputs.clone());
            let describe = || Branch { label, note, is_op: true, ..Branch::default() };
            let branch = self.by_shape.child(0, (&shape.op, &shape.inputs), describe);
            self.by_shape.branches[branch].cost.add(&shape.cost);
        }
    }

    /// Trees that sum their branches take a span's own time alone, or would count it many times.
    fn add_spans(&mut self, profile: &Profile) {
        let mut stacks = HashMap::default();
        for site in &profile.sites {
            let place = site.call.map(|call| &profile.calls[call].place);
            add_under_op(&mut self.by_op, site, place);
            let own = spans::own_part(site);
            let line = line_or_none(&mut self.by_line, 0, place);
            let frame = stack(&mut self.by_stack, profile, site.phase, site.call, &mut stacks);
            add_op(&mut self.by_line, line, &own).place = place.cloned();
            add_op(&mut self.by_stack, frame, &own).place = place.cloned();
            add_op(&mut self.by_shape, 0, &own);
        }
    }
}

fn add_under_op(tree: &mut Tree, site: &SiteCost, place: Option<&Place>) {
    let op = tree.op(0, &site.op);
    let leaf = line_or_none(tree, op, place);
    tree.branches[leaf].cost.add(&site.cost);
}

fn line_or_none(tree: &mut Tree, parent: usize, place: Option<&Place>) -> usize {
    match place {
        Some(place) => tree.line(parent, place),
        None => tree.heading(parent, "(no line)"),
    }
}

fn add_op<'a>(tree: &'a mut Tree, parent: usize, site: &SiteCost) -> &'a mut Branch {
    let leaf = tree.op(parent, &site.op);
    tree.branches[leaf].cost.add(&site.cost);
    &mut tree.branches[leaf]
}

/// The branch for a call stack in a phase. `known` caches the branches of this profile.
fn stack(
    tree: &mut Tree,
    profile: &Profile,
    phase: Phase,
    call: Option<usize>,
    known: &mut HashMap<(Phase, usize), usize>,
) -> usize {
    let callers = std::iter::successors(call, |&call| profile.calls[call].caller);
    let unknown: Vec<_> = callers.take_while(|&call| !known.contains_key(&(phase, call))).collect();
    let outer = unknown.last().map_or(call, |&outermost| profile.calls[outermost].caller);
    let start = outer.map(|outer| known[&(phase, outer)]).unwrap_or_else(|| {
        let label = phase_name(phase).into();
        tree.child(0, phase, || Branch { label, phase: Some(phase), ..Branch::default() })
    });
    unknown.into_iter().rev().fold(start, |parent, call| {
        let branch = tree.line(parent, &profile.calls[call].place);
        known.insert((phase, call), branch);
        branch
    })
}

/// Makes each heading's self time the whole time of the ops directly under it.
fn time_own_ops(tree: &mut Tree) {
    tree.branches.iter_mut().skip(1).for_each(|branch| branch.cost.self_ns = 0);
    for position in 1..tree.branches.len() {
        let Branch { is_op: true, parent, ref cost, .. } = tree.branches[position] else {
            continue;
        };
        let total_ns = cost.total_ns;
        for at in [position, parent] {
            let time = &mut tree.branches[at].cost.self_ns;
            *time = time.saturating_add(total_ns);
        }
    }
    tree.branches[0].cost.self_ns = tree.whole().total_ns;
}
