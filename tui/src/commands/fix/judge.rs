//! Tries each patch: first whether it keeps the results, and then what it gains.

use anyhow::Result;
use dltop_analysis::{Activity, ActivityKind, ProcessSummary, Summary, text};
use dltop_patch::{Edit, Patch};
use dltop_trial::{
    COUNTER, Counter, End, Exempt, Gain, MAX_ROUNDS, MIN_ROUNDS, Purpose, Reference, Run, Timed,
};

use super::files::Folder;
use super::outcome::{Entry, Trials, Tried};
use super::runner::{Runner, failure};
use crate::messages::say;

/// A trial makes fewer steps if they would take longer than this, but never under the second.
const MAX_NS: f64 = 10e9;
const MIN_STEPS: u64 = 4;

struct Bench<'a> {
    runner: &'a mut Runner,
    folder: &'a Folder,
    /// The edits that make the step loop count its passes.
    counting: Vec<Edit>,
    /// How the original ends when its loop is cut short.
    original_end: End,
    original: Vec<Timed>,
}

/// Gives each entry that has a patch its trial.
pub fn judge(
    entries: &mut [Entry],
    summary: &Summary,
    folder: &Folder,
    runner: &mut Runner,
) -> Result<Trials> {
    let mut trials = Trials { is_isolated: runner.usual.is_isolated, ..Trials::default() };
    let Some(greatest) = entries.iter().find(|entry| !entry.patches.is_empty()) else {
        return Ok(trials);
    };
    let lead = summary.lead();
    let own = lead.and_then(|lead| lead.activity(greatest.finding.activity?));
    let Some(activity) = own.or(lead.and_then(ProcessSummary::main_activity)) else {
        trials.no_verdict = Some("no step was found: name the loop with `--step`".to_owned());
        return Ok(trials);
    };
    // Trials count and time one loop, which would prove nothing of a patch to another.
    let is_elsewhere = |it: &&mut Entry| {
        !it.finding.activities.is_empty() && !it.finding.activities.contains(&activity.id)
    };
    for entry in entries.iter_mut().filter(|it| !it.patches.is_empty()).filter(is_elsewhere) {
        entry.left_out = Some(
            "it is in another loop, so run `fix` again once the others are applied, or name its loop with `--step`",
        );
    }
    let count = entries.iter().filter(|entry| entry.is_to_be_tried()).count();
    let Some(mut bench) =
        lead.and_then(|lead| Bench::new(lead, activity, folder, runner, &mut trials))
    else {
        return Ok(trials);
    };
    let forms = 1 + count + usize::from(count > 1);
    let candidates: usize = entries.iter().map(|entry| entry.patches.len()).sum();
    say(format_args!(
        "trying {}: the command will run {} to {} more times, for up to {} each",
        text::plural(count as u64, "fix"),
        2 + count + (1 + count) * MIN_ROUNDS,
        3 + candidates + forms * MAX_ROUNDS,
        text::plural(bench.runner.usual.steps, "step"),
    ));
    let reference = match bench.reference(&mut trials)? {
        Ok(reference) => reference,
        Err(reason) => return Ok(Trials { no_verdict: Some(reason), ..trials }),
    };
    for entry in entries.iter_mut().filter(|entry| entry.is_to_be_tried()) {
        for (index, patch) in entry.patches.iter().enumerate() {
            let tried = bench.check(&[patch], &reference)?;
            let is_right = tried.is_right();
            if is_right || entry.tried.is_none() {
                entry.tried = Some((index, tried));
            }
            if is_right {
                break;
            }
        }
    }
    let right = entries.iter_mut().filter_map(|Entry { patches, tried, .. }| {
        let (index, tried) = tried.as_mut().filter(|(_, tried)| tried.is_right())?;
        Some((vec![&patches[*index]], tried))
    });
    bench.time(right.collect())?;
    trials.together = bench.combine(entries, &reference)?;
    Ok(trials)
}

impl<'a> Bench<'a> {
    fn new(
        process: &ProcessSummary,
        main: &Activity,
        folder: &'a Folder,
        runner: &'a mut Runner,
        trials: &mut Trials,
    ) -> Option<Self> {
        let is_python = process.framework.starts_with("torch");
        if !is_python && !runner.usual.is_isolated {
            trials.no_verdict = Some("a trial would replace your own build".to_owned());
            return None;
        }
        // The runtime counts its own steps.
        let the_loop = main.site.as_ref().filter(|_| is_python && !main.is_requests);
        let counting =
            the_loop.and_then(|place| dltop_patch::count_steps(place, COUNTER, folder).ok());
        let has_optimizer = !process.training.optimizers.is_empty();
        runner.usual.counter = match (&counting, main.kind) {
            (Some(_), ActivityKind::Training) if has_optimizer => Counter::TrainingLoop,
            (Some(_), _) => Counter::Loop,
            (None, ActivityKind::Training) => Counter::Optimizer,
            (None, _) => Counter::Model,
        };
        let affordable = (MAX_NS / main.step_ns.unwrap_or(1.0).max(1.0)) as u64;
        // The recording counted updates, each of which may take several passes.
        let updates = process.training.optimizers.iter().map(|it| it.updates).max();
        let passes = updates.map_or(1, |updates| (main.steps / updates.max(1)).max(1));
        runner.usual.steps =
            runner.usual.steps.saturating_mul(passes).min(affordable.max(MIN_STEPS * passes));
        trials.the_loop = main.site.clone();
        Some(Self {
            runner,
            folder,
            counting: counting.unwrap_or_default(),
            original_end: End::Exited(0),
            original: Vec::new(),
        })
    }

    /// The inner error says how the run failed.
    fn run(
        &mut self,
        patches: &[&Patch],
        purpose: Purpose,
    ) -> Result<Result<dltop_trial::Log, String>> {
        let changes = match dltop_patch::changes(patches, &self.counting) {
            Ok(changes) => changes,
            Err(conflict) => return Ok(Err(format!("cannot be tried: {conflict}"))),
        };
        let files =
            changes.into_iter().map(|it| (self.folder.real_path(&it.path), it.new)).collect();
        let what = match patches {
            [] => "the original",
            [patch] => &patch.summary,
            _ => "the patches together",
        };
        let verb = if purpose == Purpose::Values { "checking" } else { "timing" };
        let run = Run { files, purpose, ..self.runner.usual.clone() };
        let (outcome, log) = self.runner.run(run, &format!("{verb}: {what}"))?;
        if !patches.is_empty() && log.is_an_old_build() {
            return Ok(Err("is not built: the command must do that, as `cargo run` does".into()));
        }
        // What follows a loop may fail if that is cut short. The patched program may then fail alike.
        let was_cut_short =
            log.steps() as u64 == self.runner.usual.steps && matches!(outcome.end, End::Exited(_));
        if patches.is_empty() && purpose == Purpose::Values {
            self.original_end = outcome.end.clone();
        }
        let is_excused =
            was_cut_short && (outcome.end == self.original_end || purpose == Purpose::Times);
        Ok(failure(&outcome, &log).filter(|_| !is_excused).map_or(Ok(log), Err))
    }

    fn reference(&mut self, trials: &mut Trials) -> Result<Result<Reference, String>> {
        let [first, second] =
            match [self.run(&[], Purpose::Values)?, self.run(&[], Purpose::Values)?] {
                [Ok(first), Ok(second)] => [first, second],
                [Err(failure), _] | [_, Err(failure)] => {
                    return Ok(Err(format!("the original {failure}")));
                }
            };
        trials.steps = first.steps();
        if trials.steps < 2 {
            return Ok(Err("a trial sees fewer than two steps of the loop".to_owned()));
        }
        let reference = Reference::new(first, &second);
        if let Ok(reference) = &reference {
            trials.unsteady = reference.unsteady().map(str::to_owned).collect();
            trials.sees_the_end = reference.has_ended() && self.original_end == End::Exited(0);
        }
        Ok(reference)
    }

    fn check(&mut self, patches: &[&Patch], reference: &Reference) -> Result<Tried> {
        let exempt = Exempt {
            dropped: patches.iter().flat_map(|patch| patch.dropped.clone()).collect(),
            deferred: patches.iter().flat_map(|patch| patch.deferred.clone()).collect(),
        };
        let results =
            self.run(patches, Purpose::Values)?.map(|log| reference.compare(&log, &exempt));
        Ok(Tried { results, gains: None })
    }

    /// Runs the original and each form in turns, until each gain is clear or hopeless.
    fn time(&mut self, mut forms: Vec<(Vec<&Patch>, &mut Tried)>) -> Result<()> {
        let mut times = vec![Vec::new(); forms.len()];
        for round in 1..=MAX_ROUNDS {
            let is_open = |tried: &Tried| {
                tried.is_right()
                    && (round <= MIN_ROUNDS
                        || !tried.is_accepted()
                            && tried.gains.is_some_and(|[time, _]| time.is_open()))
            };
            if !forms.iter().any(|(_, tried)| is_open(tried)) {
                break;
            }
            if self.original.len() < round {
                match self.run(&[], Purpose::Times)? {
                    Ok(log) => self.original.push(log.timed()),
                    Err(failure) => anyhow::bail!("the original {failure}"),
                }
            }
            for ((patches, tried), times) in
                forms.iter_mut().zip(&mut times).filter(|((_, it), _)| is_open(it))
            {
                match self.run(patches, Purpose::Times)? {
                    Ok(log) => times.push(log.timed()),
                    Err(failure) => tried.results = Err(failure),
                }
                tried.gains =
                    Some([Gain::in_time, Gain::in_memory].map(|of| of(&self.original, times)));
            }
        }
        Ok(())
    }

    /// Tries the accepted patches together. One that does not go with those before it is left out.
    fn combine(&mut self, entries: &mut [Entry], reference: &Reference) -> Result<Option<Tried>> {
        let mut chosen: Vec<&Patch> = Vec::new();
        let mut left_out = Vec::new();
        for (index, patch) in
            entries.iter().enumerate().filter_map(|(at, it)| Some((at, it.accepted()?)))
        {
            chosen.push(patch);
            if dltop_patch::changes(&chosen, &self.counting).is_err() {
                chosen.pop();
                left_out.push((index, "it changes the same code as a patch above"));
            }
        }
        let mut together = None;
        if chosen.len() > 1 {
            let mut tried = self.check(&chosen, reference)?;
            self.time(vec![(chosen, &mut tried)])?;
            if !tried.is_right() {
                let later = entries
                    .iter()
                    .enumerate()
                    .filter(|(_, entry)| entry.accepted().is_some())
                    .skip(1);
                left_out
                    .extend(later.map(|(index, _)| (index, "the patches do not work together")));
            }
            together = Some(tried);
        }
        for (index, reason) in left_out {
            entries[index].left_out.get_or_insert(reason);
        }
        Ok(together)
    }
}
