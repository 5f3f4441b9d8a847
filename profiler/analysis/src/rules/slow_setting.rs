//! The rule `slow-setting`: a setting for debugging that was left on, or one that does not fit the machine.

use std::collections::BTreeMap;

use dltop_trace::{Capabilities, SampleFlags, SettingKind, SlowSetting};
use serde::Serialize;

use super::sampled::{self, Suspect};
use super::{Detector, FindingBuilder, Page, Rule, Spec, Spent};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Advice, Evidence, Finding};

const RULE: Rule = Rule(&Spec { spent: Spent::InStalls, ..Spec::sampled(PAGE, "setting") });

const PAGE: Page = Page {
    name: "slow-setting",
    about: "A setting slows every step.",
    needs: "Three steps",
    fires: "Steps run in anomaly mode, on more threads than the process has cores, with \
            `CUDA_LAUNCH_BLOCKING` or `PYTORCH_NO_CUDA_MEMORY_CACHING` on a GPU, or with \
            `TORCH_DISTRIBUTED_DEBUG=DETAIL`. The line is the one that set it, or else the loop. This \
            rule depends on the machine.",
    quiet: "A setting that holds for one step only. Threads that OpenMP binds to cores.",
    saving: "Only a run without the setting can show it. Anomaly mode's share is the sampled time in \
             noting stacks, and leaves out its checks.",
    before: "torch.autograd.set_detect_anomaly(True)",
    after: "torch.autograd.set_detect_anomaly(args.debug)",
};

const MIN_STEPS: u64 = 2;

#[derive(Clone, Copy)]
struct Seen {
    setting: SlowSetting,
    steps: u64,
    last_step: Option<u64>,
}

#[derive(Clone, Default)]
pub(super) struct SlowSettings {
    /// By the setting's code.
    seen: BTreeMap<u8, Seen>,
}

impl Detector for SlowSettings {
    const RULES: &[Rule] = &[RULE];
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        if let Event::SlowSetting(&setting) = *event {
            let new = Seen { setting, steps: 0, last_step: None };
            let seen = self.seen.entry(setting.kind.into()).or_insert(new);
            seen.steps +=
                u64::from(std::mem::replace(&mut seen.last_step, context.step) != context.step);
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        if !builder.scale.capabilities.contains(Capabilities::SAMPLES) {
            builder.unchecked.push((RULE, "the trace does not record settings"));
        }
        let lasting = self.seen.values().filter(|seen| seen.steps >= MIN_STEPS);
        lasting.filter_map(|seen| finding(seen, builder)).collect()
    }
}

fn finding(seen: &Seen, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let SlowSetting { kind, stack, threads_and_cores } = seen.setting;
    let activity = builder.activities.iter().max_by_key(|activity| activity.total_ns)?;
    let callers = stack.map(|stack| builder.definitions.own_places(stack)).unwrap_or_default();
    let place = callers.last().or(activity.site.as_ref())?.clone();
    let (threads, cores) = threads_and_cores.unzip();
    let details =
        Setting { setting: Name::of(kind)?, is_set_in_code: !callers.is_empty(), threads, cores };
    let callers =
        if callers.is_empty() { Vec::from_iter(activity.user_site.clone()) } else { callers };
    let (evidence, scale) = (Evidence::new(seen.steps, details), builder.scale);
    let finding = Finding::new(
        RULE,
        evidence,
        vec![sampled::site(place)],
        callers,
        scale.pid,
        scale.capabilities,
    );
    let finding = Finding { has_unmeasured_cost: true, ..finding };
    Some(match activity.time.as_deref().filter(|_| kind == SettingKind::AnomalyMode) {
        Some(account) => {
            let suspect = Suspect::new(account, |it| it.flags.contains(SampleFlags::ANOMALY_MODE));
            builder.with_time(finding, activity, &suspect)
        }
        None => finding,
    })
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Name {
    AnomalyMode,
    TooManyThreads,
    BlockingLaunches,
    NoMemoryCaching,
    DistributedDebug,
}

impl Name {
    fn of(kind: SettingKind) -> Option<Self> {
        Some(match kind {
            SettingKind::AnomalyMode => Self::AnomalyMode,
            SettingKind::TooManyThreads => Self::TooManyThreads,
            SettingKind::BlockingLaunches => Self::BlockingLaunches,
            SettingKind::NoMemoryCaching => Self::NoMemoryCaching,
            SettingKind::DistributedDebug => Self::DistributedDebug,
            _ => return None,
        })
    }
}

#[derive(Debug, Serialize)]
struct Setting {
    setting: Name,
    is_set_in_code: bool,
    threads: Option<u32>,
    cores: Option<u32>,
}

impl Details for Setting {
    fn advice(&self, _: &Finding) -> Advice {
        let label = if self.is_set_in_code { "it is set here" } else { "this loop runs under it" };
        let unset = |variable: &str, effect: &str| {
            Advice::new(format!("`{variable}` is set, so {effect}"), label).help(
                format!("unset {variable}"),
                format!("unset `{variable}`, which is meant for debugging"),
            )
        };
        let [threads, cores] = [self.threads, self.cores].map(Option::unwrap_or_default);
        match self.setting {
            Name::AnomalyMode => Advice::new(
                "anomaly mode notes a stack for every op, and checks every gradient",
                label,
            )
            .help(
                "switch anomaly mode off",
                "switch it off, and use `dltop record --watch nan` when a NaN appears",
            )
            .note("also", "the checks cost more, which is not measured"),
            Name::TooManyThreads => {
                let title = format!(
                    "ops are split over {threads} threads, on {}",
                    crate::text::plural(cores.into(), "core")
                );
                let how = match self.is_set_in_code {
                    true => format!("pass {cores} or fewer to `torch.set_num_threads`"),
                    false => format!("set `OMP_NUM_THREADS={cores}`"),
                };
                Advice::new(title, label)
                    .help("use no more threads than cores", format!("{how}: each op waits for threads that have no core"))
                    .note("evidence", "the cores are those that the process's affinity and its cgroup's quota allow")
            }
            Name::BlockingLaunches => {
                unset("CUDA_LAUNCH_BLOCKING", "each launch waits for its kernel")
            }
            Name::NoMemoryCaching => unset(
                "PYTORCH_NO_CUDA_MEMORY_CACHING",
                "each tensor on the GPU is allocated by the driver",
            ),
            Name::DistributedDebug => unset(
                "TORCH_DISTRIBUTED_DEBUG",
                "each collective is checked across the ranks first",
            ),
        }
    }
}
