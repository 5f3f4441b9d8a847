//! The rule `python-time`: lines that take much of a step outside ops.

use std::collections::BTreeMap;

use dltop_trace::{SampleFlags, ThreadState, TimeKind};
use serde::Serialize;

use super::sampled::Suspect;
use super::{Category, Detector, FindingBuilder, Page, Rule, Spec};
use crate::finding::Details;
use crate::time::{Account, Entry, LineTime, SampledStack};
use crate::{Advice, Finding, Place, text};

const RULE: Rule = Rule(&Spec { category: Category::Time, ..Spec::sampled(PAGE, "line") });

const PAGE: Page = Page {
    name: "python-time",
    about: "A line takes a tenth of a step or more outside ops.",
    needs: "Four steps",
    fires: "Samples find a thread at one line, running Python or native code, sleeping, blocked or \
            waiting for the GIL, for a tenth of its steps' time. A function that runs no op counts as \
            one line, and so do a call into a library and all waits for the GIL. This rule depends on the clock.",
    quiet: "Python's overhead on the ops that a line runs. Time that has a kind of its own: the \
            collector, a loader, compiling, collectives and saving. A stall in one step.",
    saving: "None is claimed, since the work may be needed. Its share is the time that it takes.",
    before: "states = torch.as_tensor([memory[i] for i in picked])",
    after: "states = torch.as_tensor(np.stack([memory[i] for i in picked]))",
};

const MIN_SHARE: f64 = 0.1;

#[derive(Clone, Default)]
pub(super) struct PythonTimes;

impl Detector for PythonTimes {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.of_each_account(RULE, |builder, activity, account| {
            let finding = |suspect: Suspect<'_>| {
                let details = Time::of(&suspect, builder.beside_steps);
                builder.sampled_finding(RULE, activity, &suspect, details)
            };
            suspects(account).into_iter().filter_map(finding).collect()
        })
    }
}

/// A line, or with no number a function, in a file.
type Group<'a> = (&'a str, Option<&'a str>, Option<u32>);

/// The waits for the GIL, which have one cause wherever they fall. Then lines that take enough, then
/// functions of what is left, and then the user's calls into libraries.
fn suspects(account: &Account) -> Vec<Suspect<'_>> {
    fn line(at: &Place) -> Group<'_> {
        (&at.file, None, Some(at.line))
    }
    let groupings: [fn(&SampledStack) -> Option<Group<'_>>; 4] = [
        |_| Some(("", None, None)),
        |stack| stack.line().map(line),
        |stack| stack.line().map(|at| (&*at.file, at.function.as_deref(), None)),
        |stack| stack.user_line().map(line),
    ];
    let is_outside_ops = |entry: &Entry| {
        matches!(entry.kind, TimeKind::Python | TimeKind::Other)
            && !entry.is_dispatch
            && entry.state != ThreadState::WaitingForGpu
            && !entry.flags.contains(SampleFlags::ANOMALY_MODE)
    };
    let mut left = Suspect::new(account, is_outside_ops).entries;
    let mut suspects = Vec::new();
    for (level, grouping) in groupings.into_iter().enumerate() {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let is_grouped = |it: &mut &Entry| level > 0 || it.state == ThreadState::WaitingForGil;
        for entry in left.extract_if(.., is_grouped) {
            groups.entry(grouping(&entry.stack)).or_default().push(entry);
        }
        for (group, mut entries) in groups {
            entries.sort_by(|a, b| b.time_ns.total_cmp(&a.time_ns));
            let suspect = Suspect { account, entries };
            // A little Python on each of a model's lines is no one cause.
            let runs_ops = || {
                let ops = |it: &Entry| it.kind == TimeKind::Ops && grouping(&it.stack) == group;
                account.time_ns(ops) * 4.0 > suspect.time_ns()
            };
            if group.is_some()
                && suspect.share() >= MIN_SHARE
                && suspect.recurs()
                && (level < 2 || !runs_ops())
            {
                suspects.push(suspect);
            } else {
                left.extend(suspect.entries);
            }
        }
    }
    suspects
}

/// What most of the time goes to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Doing {
    Running,
    Sleeping,
    Blocked,
    WaitingForGil,
    /// Making a tensor of a list, which torch reads one number at a time.
    ConvertingAList,
}

#[derive(Debug, Serialize)]
struct Time {
    doing: Doing,
    samples: u64,
    /// Whether it is a native call that no captured step has run, and so may be a tensor's method.
    may_be_an_op: bool,
    /// The framework's or the standard library's function that takes half of the time or more.
    callee: Option<String>,
    /// The line at which other threads hold the GIL longest.
    gil_holder: Option<Place>,
}

impl Time {
    fn of(suspect: &Suspect<'_>, beside_steps: &Account) -> Self {
        let is_most = |is_wanted: &dyn Fn(&Entry) -> bool| {
            let wanted = suspect.entries.iter().filter(|entry| is_wanted(entry));
            wanted.map(|entry| entry.time_ns).sum::<f64>() * 2.0 >= suspect.time_ns()
        };
        let states = [
            (ThreadState::Sleeping, Doing::Sleeping),
            (ThreadState::Blocked, Doing::Blocked),
            (ThreadState::WaitingForGil, Doing::WaitingForGil),
        ];
        let doing = match states.into_iter().find(|(state, _)| is_most(&|it| it.state == *state)) {
            Some((_, doing)) => doing,
            None if is_most(&converts_a_list) => Doing::ConvertingAList,
            None => Doing::Running,
        };
        let mut callees = suspect.entries.iter().take(8).filter_map(|it| it.stack.callee_name());
        let holders =
            beside_steps.entries.iter().filter(|it| it.flags.contains(SampleFlags::HOLDS_GIL));
        let holder = || Some(LineTime::group(holders, SampledStack::line).first()?.place.clone());
        Self {
            doing,
            samples: suspect.samples(),
            may_be_an_op: is_most(&Entry::is_native)
                && !suspect.entries.iter().any(|it| it.flags.contains(SampleFlags::CAPTURED)),
            callee: callees
                .find(|name| is_most(&|it| it.stack.callee_name().as_ref() == Some(name))),
            gil_holder: (doing == Doing::WaitingForGil).then(holder).flatten(),
        }
    }
}

/// Whether an entry is within the call of a tensor's constructor, which holds the GIL only to read a list.
fn converts_a_list(entry: &Entry) -> bool {
    entry.stack.callee.is_none()
        && entry.stack.expression().is_some_and(dltop_frameworks::ops::constructs_a_tensor)
}

impl Details for Time {
    fn advice(&self, finding: &Finding) -> Advice {
        let time = text::duration(finding.paid_ns);
        let (title, hint, help) = match self.doing {
            Doing::Running => (
                "runs outside ops",
                "do less here, or do it ahead",
                "do this once before the loop if its inputs do not change, less often if it only \
                 reports, or in a `DataLoader`'s workers if it prepares data; replace a loop over \
                 elements with one call on an array",
            ),
            Doing::ConvertingAList => (
                "turns a list into a tensor",
                "stack the arrays first",
                "torch reads a list one number at a time: join NumPy arrays with `np.stack` or \
                 `np.array` first, and tensors with `torch.stack`",
            ),
            Doing::Sleeping => {
                ("sleeps", "sleep less", "remove the sleep, or wait on another thread")
            }
            Doing::Blocked => (
                "is blocked",
                "wait on another thread",
                "it waits for a file, a socket, a lock or another process: start that work ahead \
                 on another thread, or ask for it less often",
            ),
            Doing::WaitingForGil => (
                "waits for the GIL",
                "move the other thread's work to a process",
                "another thread runs Python, and each op must wait for it as it returns: move that \
                 thread's work to another process",
            ),
        };
        let label = match &self.callee {
            Some(callee) => format!("{time} a step, most of it in {callee}"),
            None => format!("{time} a step"),
        };
        let steps = text::plural(finding.evidence.steps, "step");
        let mut advice = Advice::new(format!("a step {title} for {time}"), label);
        if self.may_be_an_op {
            let sentence = "the call is no op of torch's: no captured step was seen to run it, and \
                            `--capture all` would tell";
            advice = advice.note("assumes", sentence);
        }
        advice
            .help(hint, help)
            .mark(&self.gil_holder, "another thread holds the GIL here")
            .note("evidence", format!("{} in {steps}", text::plural(self.samples, "sample")))
    }
}
