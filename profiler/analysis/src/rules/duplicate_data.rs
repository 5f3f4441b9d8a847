//! The rule `duplicate-data`: a loader's workers, or a job's ranks, deliver the same batches.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use dltop_trace::{Batch, ParameterFlags, StackId};
use serde::Serialize;

use super::learning::{self, SAVING, has_onset, listed};
use super::replicas::{self, Exchanges};
use super::tally;
use super::{Detector, FindingBuilder, Lifetime, Page, ProcessView, Rule, Spec};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::training::Training;
use crate::{Advice, Definitions, Finding, ProcessSummary, text};

const RULE: Rule = Rule(&Spec::of_training(PAGE, "batch"));

const PAGE: Page = Page {
    name: "duplicate-data",
    about: "Workers or ranks deliver the same batches within an epoch.",
    needs: "Three different batches",
    fires: "Among an epoch's first 64 batches, three different ones each come from two of a `DataLoader`'s \
            workers. Or in two ranks that train equal copies, the models' first 16 inputs are the same.",
    quiet: "One constant batch, as in a benchmark. Ranks that each hold a part of the model. It misses the \
            same samples in another order, or under other augmentations.",
    saving: SAVING,
    before: "def __iter__(self):\n    return iter(self.rows)",
    after: "def __iter__(self):\n    worker = get_worker_info()\n    return iter(self.rows[worker.id :: worker.num_workers])",
};

const MIN_BATCHES: usize = 3;
const MAX_BATCHES: usize = 64;

/// The batches that are fetched at one call.
#[derive(Clone, Default)]
struct Loader {
    /// The checksums of its latest, one from each worker.
    round: VecDeque<u32>,
    repeated: BTreeSet<u32>,
    /// The first batch that another worker had delivered.
    first: Option<Batch>,
}

#[derive(Clone, Default)]
pub(super) struct DuplicateData {
    loaders: BTreeMap<Option<StackId>, Loader>,
    exchanges: Exchanges,
}

impl Detector for DuplicateData {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = Exchanges;

    #[inline]
    fn event(&mut self, event: &Event, _: Part, _: &Context) {
        self.exchanges.observe(event);
        if let Event::Batch(batch) = *event
            && batch.model.is_none()
            && let Some(loader) = tally::entry(&mut self.loaders, batch.stack)
        {
            let others = (batch.workers as usize)
                .saturating_sub(1)
                .min(batch.index as usize)
                .min(MAX_BATCHES);
            loader.round.truncate(others);
            if loader.round.contains(&batch.checksum) && loader.repeated.len() < MAX_BATCHES {
                loader.repeated.insert(batch.checksum);
                loader.first.get_or_insert(*batch);
            }
            loader.round.push_front(batch.checksum);
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_training(RULE);
        let finding = |loader: &Loader| {
            let (first, batches) = (loader.first?, loader.repeated.len() as u64);
            let details = Duplicates {
                source: Source::Workers { workers: first.workers },
                batches,
                first_step: first.step,
            };
            builder.fault(
                RULE,
                (batches, details),
                &[&builder.callers(first.stack)],
                first_op(builder.training),
            )
        };
        self.loaders
            .values()
            .filter(|it| it.repeated.len() >= MIN_BATCHES)
            .filter_map(finding)
            .collect()
    }

    fn share(&self, _: &Definitions) -> Exchanges {
        self.exchanges.clone()
    }

    fn check_run(processes: &mut [ProcessView<'_, Exchanges>]) {
        for job in replicas::jobs(processes) {
            let found = job[1..]
                .iter()
                .find_map(|&other| between(processes[job[0]].summary, processes[other].summary));
            processes[job[0]].summary.findings.extend(found);
        }
    }
}

/// The site of the first layer that a batch meets.
fn first_op(training: &Training) -> Option<crate::graph::SiteKey> {
    training.layers.iter().filter(|it| it.site.is_some()).min_by_key(|it| it.op)?.site
}

fn between(own: &ProcessSummary, other: &ProcessSummary) -> Option<Finding> {
    let (training, theirs) = (&own.training, &other.training);
    let weights = |it: &Training| {
        Vec::from_iter(
            it.parameters
                .iter()
                .filter(|it| it.root.is_some())
                .map(|it| it.initial.map(|it| it.checksum)),
        )
    };
    let is_whole = training.parameters.iter().all(|it| !it.flags.contains(ParameterFlags::SHARD));
    let inputs: Vec<_> =
        training.inputs.iter().filter(|((_, has_gradients), _)| *has_gradients).collect();
    let mut batches = 0;
    for (key, own) in &inputs {
        let theirs = &theirs.inputs.get(key)?.checksums;
        let pairs = own
            .checksums
            .iter()
            .filter_map(|(index, checksum)| Some((checksum, theirs.get(index)?)));
        let same: Option<BTreeSet<_>> = pairs.map(|(a, b)| (a == b).then_some(a)).collect();
        batches = batches.max(same?.len());
    }
    if batches < MIN_BATCHES || !is_whole || weights(training) != weights(theirs) {
        return None;
    }
    let (_, first) = inputs.iter().min_by_key(|(_, it)| it.order)?;
    let source = Source::Ranks {
        ranks: [own.rank, other.rank],
        models: inputs.iter().map(|((name, _), _)| name.clone()).collect(),
    };
    let evidence = (
        batches as u64,
        Duplicates { source, batches: batches as u64, first_step: first.first_step },
    );
    let mut finding =
        learning::fault(RULE, evidence, &first.call.places, &[], (own.pid, own.capabilities))?;
    finding.pids.push(other.pid);
    finding.set_keys(first_op(training));
    Some(finding)
}

#[derive(Debug, Serialize)]
#[serde(tag = "cause", rename_all = "kebab-case")]
enum Source {
    Workers { workers: u32 },
    Ranks { ranks: [Option<u32>; 2], models: Vec<Arc<str>> },
}

#[derive(Debug, Serialize)]
struct Duplicates {
    #[serde(flatten)]
    source: Source,
    batches: u64,
    first_step: u64,
}

has_onset!(Duplicates);

impl Details for Duplicates {
    fn advice(&self, _: &Finding) -> Advice {
        let advice = match &self.source {
            Source::Workers { workers } => Advice::new(format!("the loader's {workers} workers deliver the same batches"), "gets each batch more than once").help(
                "give each worker its own part",
                "in an `IterableDataset`, give each worker its own part by `get_worker_info()`; if samples are drawn at random, seed each worker's generator differently",
            ),
            Source::Ranks { ranks, models } => {
                let [own, other] = ranks.map(Option::unwrap_or_default);
                Advice::new(format!("ranks {own} and {other} train {} on the same batches", listed(models)), "gets the same batch in both").help(
                    "give each rank its own part",
                    "give each rank its own part, as by a `DistributedSampler`; if samples are drawn at random, add the rank to the seed",
                )
            }
        };
        let batches = text::plural(self.batches, "different batch");
        advice.note("evidence", format!("{batches} came twice, from step {} on", self.first_step))
    }
}
