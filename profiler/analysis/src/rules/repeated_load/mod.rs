//! The rule `repeated-load`: an unchanged file or resource that is loaded again.
//!
//! Each process keeps its [`Loads`], and the rule is checked for each main process together with
//! its workers.

mod advice;
mod loads;
mod waste;

use std::collections::BTreeMap;

use dltop_frameworks::Optimization;
use dltop_trace::Role;

use super::{Detector, Lifetime, Needs, Page, ProcessView, Rule, Spec, Spent};
use crate::definitions::Definitions;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use loads::{Loaded, Loads};

const RULE: Rule = Rule(&Spec {
    spent: Spent::AtLines,
    needs: Needs::empty(),
    absorber: Some(Optimization::WarmUp),
    subject: "load",
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "repeated-load",
    about: "An unchanged file or resource is loaded again.",
    needs: "Three loads, or two epochs",
    fires: "One line reads most of the same unchanged file three times or more: for each item, in \
            each step, in each epoch's new workers, or in workers after their parent. On the \
            runtime, also on a resource that is loaded twice, or warmed up in a process that never \
            uses it.",
    quiet: "A file that has been rewritten. A line that goes through many files, as samples are \
            read once an epoch. A file that stays open while the program goes on. Imports. One load \
            in each rank or lasting worker. Files that native code opens are not seen.",
    saving: "The measured time from each needless opening to its closing, so parsing that comes \
             later is left out. For workers, no more than the steps wait for their batches.",
    before: "def __getitem__(self, index):\n    vocabulary = json.load(open(self.path))",
    after: "def __init__(self, path):\n    self.vocabulary = json.load(open(path))",
};

/// A line that reads more files than this reads samples.
const MAX_RESOURCES: usize = 3;
/// Such a line reads shards, if it loads the same file this many times in a row.
const MIN_RUN: u64 = 4;

type Process<'a> = ProcessView<'a, Vec<Loaded>>;

#[derive(Clone, Default)]
pub(super) struct RepeatedLoads(Loads);

impl Detector for RepeatedLoads {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = Vec<Loaded>;

    #[inline]
    fn event(&mut self, event: &Event, part: Part, context: &Context) {
        match event {
            Event::Load(load) => self.0.add(load, part, &context.definitions),
            Event::FirstUse(used) => self.0.used(used.resource),
            _ => {}
        }
    }

    fn share(&self, definitions: &Definitions) -> Vec<Loaded> {
        self.0.list(definitions)
    }

    fn fold_worker(worker: &Vec<Loaded>, later_workers: &mut [&mut Vec<Loaded>]) {
        for loaded in worker {
            for later in later_workers.iter_mut().flat_map(|worker| worker.iter_mut()) {
                if later.absorb(loaded) {
                    break;
                }
            }
        }
    }

    /// Gives each main process the findings on its own loads and on its workers'.
    fn check_run(processes: &mut [Process<'_>]) {
        let mut families = BTreeMap::<usize, Vec<usize>>::new();
        for (index, process) in processes.iter().enumerate() {
            families.entry(parent(process, processes).unwrap_or(index)).or_default().push(index);
        }
        for (lead, members) in families {
            let members: Vec<_> = members.into_iter().map(|index| &processes[index]).collect();
            let findings = waste::findings(&members, processes[lead].summary);
            processes[lead].summary.findings.extend(findings);
        }
    }
}

/// The main process that a worker serves: the last of its rank to begin before it. One that has
/// steps is preferred.
fn parent(worker: &Process<'_>, processes: &[Process<'_>]) -> Option<usize> {
    if worker.summary.role == Role::Main {
        return None;
    }
    let mains = processes.iter().take_while(|it| it.summary.role == Role::Main).enumerate();
    let candidates = mains.filter(|(_, main)| {
        main.summary.rank == worker.summary.rank && main.began_unix_ns <= worker.began_unix_ns
    });
    let (index, _) = candidates.max_by_key(|(_, it)| (it.summary.steps > 0, it.began_unix_ns))?;
    Some(index)
}
