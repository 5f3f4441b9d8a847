//! Which activity of each run is compared, and how the runs' activities differ.

use std::collections::BTreeMap;

use dltop_analysis::profile::SiteCost;
use dltop_analysis::{Activity, Place, ProcessSummary, StepLoop, text};
use dltop_gate::{Project, Review, measured_sites};

use super::ENOUGH_STEPS;
use crate::activities::{self, Activities, Row};

/// A warning names this many activities, and counts the rest.
const MAX_NAMED: usize = 3;

/// The steps of one run that are compared: those of an activity, or a run with none as a whole.
pub(super) struct Subject<'a> {
    pub process: &'a ProcessSummary,
    pub activity: Option<&'a Activity>,
    /// Whether the run has other activities.
    pub is_one_of_several: bool,
    pub steps: StepLoop,
    pub peak_bytes: u64,
    pub sites: Vec<SiteCost>,
}

impl<'a> Subject<'a> {
    fn new(review: &Review<'a>, all: &Activities<'a>, row: Option<Row<'a>>) -> Option<Self> {
        let process = row.map(|row| row.process).or(review.summary.lead())?;
        let activity = row.map(|row| row.activity);
        Some(Self {
            process,
            activity,
            is_one_of_several: all.rows.len() > 1,
            steps: activity.map_or_else(|| process.measured_of(None), |it| it.measured),
            peak_bytes: activity.map_or(process.measured_peak_bytes, |it| it.peak_bytes),
            sites: measured_sites(process, activity),
        })
    }

    /// The times of its latest steps, without the warm-up.
    pub fn times(&self) -> Vec<u64> {
        let Some(activity) = self.activity else { return Vec::new() };
        let warm_up = activity.captured_steps.saturating_sub(activity.measured.steps);
        let later = activity.timeline.iter().rev().take((activity.steps - warm_up) as usize);
        later.filter(|step| step.is_timed).map(|step| step.figures.duration_ns).collect()
    }
}

/// The old run's main activity and its like in the new run, and how the runs' activities differ.
/// A change can make another activity the longest, so the new run's main one is only the fallback.
pub(super) fn choose<'a>(reviews: [&Review<'a>; 2]) -> ([Option<Subject<'a>>; 2], Vec<String>) {
    let project = reviews[1].project;
    let [old, new] = reviews.map(|review| Activities::of_run(review.summary));
    // A suite's longest test may be one call, which has no spread to compare.
    let loops = old.rows.iter().filter(|row| row.activity.measured.steps >= ENOUGH_STEPS as u64);
    let longest_loop = loops.max_by_key(|row| row.activity.total_ns).copied();
    let main = longest_loop.filter(|_| old.tests() > 0).or(old.main());
    let like = main.and_then(|main| {
        let wanted = identity(project, main.activity);
        let code = |at: &Option<Place>| at.as_ref().map(|at| project.key(at).code);
        let lines = |it: &Activity| [code(&it.site), code(&it.user_site)];
        let likes = new.rows.iter().rev().filter(|row| identity(project, row.activity) == wanted);
        likes.copied().max_by_key(|Row { activity, .. }| {
            (activity.is_judged, lines(activity) == lines(main.activity), activity.total_ns)
        })
    });
    let mut warnings = Vec::new();
    // A lone loop may move, and the other warnings tell of a different program.
    let kind = |row: &Row<'a>| (row.activity.kind, row.activity.test.as_deref());
    if old.rows.len() > 1 || !old.rows.iter().map(kind).eq(new.rows.iter().map(kind)) {
        for (name, own, other) in [("old", &old, &new), ("new", &new, &old)] {
            let extra = without_a_like(project, own, other);
            let named = extra.iter().take(MAX_NAMED).map(|it| activities::name(it));
            let more = extra.len().checked_sub(MAX_NAMED).filter(|&more| more > 0);
            let more = more.map(|more| text::plural(more as u64, "other"));
            let list = named.chain(more).collect::<Vec<_>>().join(", ");
            if !list.is_empty() {
                warnings.push(format!("the activities differ: only the {name} run has {list}"));
            }
        }
    }
    let subjects =
        [Subject::new(reviews[0], &old, main), Subject::new(reviews[1], &new, like.or(new.main()))];
    (subjects, warnings)
}

/// What stays of an activity when its lines move or are edited.
fn identity<'a>(project: &Project, activity: &'a Activity) -> impl Ord + use<'a> {
    let site = activity.site.as_ref().filter(|_| activity.test.is_none());
    let function = site.map(|site| (project.path(&site.file), site.function.as_deref()));
    (activity.kind, activity.test.as_deref(), function)
}

fn without_a_like<'a>(
    project: &Project,
    own: &Activities<'a>,
    other: &Activities<'a>,
) -> Vec<&'a Activity> {
    let mut unpaired = BTreeMap::<_, usize>::new();
    for row in &other.rows {
        *unpaired.entry(identity(project, row.activity)).or_default() += 1;
    }
    let has_no_like = |activity: &&'a Activity| {
        let left = unpaired.entry(identity(project, activity)).or_default();
        std::mem::replace(left, left.saturating_sub(1)) == 0
    };
    own.rows.iter().map(|row| row.activity).filter(has_no_like).collect()
}
