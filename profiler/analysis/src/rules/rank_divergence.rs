//! The rule `rank-divergence`: replicas of a weight that began equal and have drifted apart.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::ParameterFlags;
use serde::Serialize;

use super::learning::{self, SAVING, has_onset, listed};
use super::replicas::{self, Exchanges};
use super::{Detector, FindingBuilder, Lifetime, Page, ProcessView, Rule, Spec};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::training::Parameter;
use crate::{Advice, Definitions, Finding, Place, text};

const RULE: Rule = Rule(&Spec::of_training(PAGE, "parameter"));

const PAGE: Page = Page {
    name: "rank-divergence",
    about: "Replicas that began equal have drifted apart.",
    needs: "Two ranks, and four updates",
    fires: "A parameter was equal in two ranks of a job, and differs after each of the last three updates \
            at which both were read.",
    quiet: "Shards, and weights that began different or as one constant. Jobs whose ranks send tensors to \
            each other, as pipelines and experts do. Ranks that average their weights now and then.",
    saving: SAVING,
    before: "loss = criterion(model.module(x), y)",
    after: "loss = criterion(model(x), y)",
};

const MIN_READINGS: usize = 3;
/// Kernels that are not deterministic can part replicas by less than this share.
const MIN_DISTANCE: f32 = 1e-6;
/// The least that one exchange of a model takes for each element.
const BYTES_AN_ELEMENT: u64 = 2;

#[derive(Clone, Default)]
pub(super) struct RankDivergences(Exchanges);

impl Detector for RankDivergences {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = Exchanges;

    #[inline]
    fn event(&mut self, event: &Event, _: Part, _: &Context) {
        self.0.observe(event);
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_training(RULE);
        Vec::new()
    }

    fn share(&self, _: &Definitions) -> Exchanges {
        self.0.clone()
    }

    fn check_run(processes: &mut [ProcessView<'_, Exchanges>]) {
        for job in replicas::jobs(processes) {
            let found =
                job[1..].iter().find_map(|&other| finding(&processes[job[0]], &processes[other]));
            processes[job[0]].summary.findings.extend(found);
        }
    }
}

enum Course {
    InStep,
    /// From this step on, in so many readings.
    Apart(u64, usize),
}

fn course(own: &Parameter, other: &Parameter) -> Option<Course> {
    let theirs =
        |number| other.kept.get(other.kept.binary_search_by_key(&number, |it| it.number).ok()?);
    let common: Vec<_> = own
        .kept
        .iter()
        .filter_map(|it| Some((it.step, it.weight?, theirs(it.number)?.weight?)))
        .collect();
    let apart = common.iter().rev().take_while(|(_, a, b)| a.checksum != b.checksum).count();
    let (earlier, later) = common.split_at(common.len() - apart);
    let initial = own.initial.zip(other.initial).filter(|(a, b)| a.checksum == b.checksum);
    let was_equal = initial
        .into_iter()
        .map(|(it, _)| it)
        .chain(earlier.last().map(|it| it.1))
        .any(|it| !it.is_constant);
    let (_, a, b) =
        common.last().filter(|_| was_equal && !own.flags.contains(ParameterFlags::SHARD))?;
    match later {
        [] => own.changed_in.map(|_| Course::InStep),
        [(step, ..), ..] => (apart >= MIN_READINGS && (a.rms - b.rms).abs() > MIN_DISTANCE * a.rms)
            .then_some(Course::Apart(*step, apart)),
    }
}

fn finding(
    own: &ProcessView<'_, Exchanges>,
    other: &ProcessView<'_, Exchanges>,
) -> Option<Finding> {
    let training = &own.summary.training;
    let theirs: BTreeMap<_, _> =
        other.summary.training.parameters.iter().map(|it| (&it.name, it)).collect();
    let (mut apart, mut in_step, mut onset) = (Vec::new(), 0, None::<(u64, usize)>);
    for (position, parameter) in training.parameters.iter().enumerate() {
        match theirs.get(&parameter.name).and_then(|it| course(parameter, it)) {
            Some(Course::InStep) => in_step += 1,
            Some(Course::Apart(step, readings)) => {
                apart.push(position);
                onset = onset.into_iter().chain([(step, readings)]).min();
            }
            None => {}
        }
    }
    let ((first_step, readings), first) = (onset?, &training.parameters[apart[0]]);
    let optimizer = &training.optimizers[first.optimizer?];
    let elements = training
        .parameters
        .iter()
        .filter(|it| it.is_trained())
        .fold(0_u64, |sum, it| sum.saturating_add(it.elements));
    let exchanges = own.shared.bytes / elements.saturating_mul(BYTES_AN_ELEMENT).max(1);
    let exchanges_every_step = exchanges >= optimizer.updates.saturating_sub(1);
    if in_step == 0 && exchanges > 0 && !exchanges_every_step {
        return None;
    }
    let forward = training
        .outwards(first.layer)
        .find_map(|it| training.layers[it].call.places.last().cloned());
    let details = Divergence {
        parameters: training.names_of(&apart),
        modules: training.paths_of(&apart),
        ranks: [own, other].map(|it| it.summary.rank),
        first_step,
        parameters_in_step: in_step,
        exchanges_every_step,
        use_site: forward,
    };
    let (evidence, process) =
        ((readings as u64, details), (own.summary.pid, own.summary.capabilities));
    let mut finding = learning::fault(RULE, evidence, &optimizer.call.places, &[], process)?;
    finding.pids.push(other.summary.pid);
    finding.set_keys(training.sites_of(&apart));
    Some(finding)
}

#[derive(Debug, Serialize)]
struct Divergence {
    parameters: Vec<Arc<str>>,
    modules: Vec<Arc<str>>,
    ranks: [Option<u32>; 2],
    first_step: u64,
    parameters_in_step: u64,
    exchanges_every_step: bool,
    use_site: Option<Place>,
}

has_onset!(Divergence);

impl Details for Divergence {
    fn advice(&self, finding: &Finding) -> Advice {
        let [own, other] = self.ranks.map(Option::unwrap_or_default);
        let (hint, suggestion) = match (self.parameters_in_step, self.exchanges_every_step) {
            (0, false) => (
                "reduce the gradients",
                "their gradients are not reduced: call the `DistributedDataParallel` wrapper, and not the module in it, \
                 and leave `no_sync` before the last backward pass",
            ),
            (0, true) => (
                "update every rank alike",
                "the ranks exchange gradients, so look for clipping or a learning rate that differs by rank, or for steps that bypass the wrapper",
            ),
            _ => (
                "reduce these gradients too",
                "the other parameters stay equal, so look for a layer outside the wrapper, or a change that only some ranks make",
            ),
        };
        let count = text::plural(self.parameters.len() as u64, "parameter");
        Advice::new(
            format!(
                "the weights of {} drift apart in ranks {own} and {other}",
                listed(&self.modules)
            ),
            "updates each rank differently",
        )
        .mark(
            self.use_site.as_ref().filter(|it| !it.same_line(&finding.site().place)),
            "they are applied here",
        )
        .help(hint, suggestion)
        .note(
            "evidence",
            format!("{count} began equal, and have differed from step {} on", self.first_step),
        )
        .note("assumes", "the ranks are meant to train one model")
    }
}
