//! The rule `wrong-mode`: training in evaluation mode, or validation in training mode.

use std::collections::BTreeMap;
use std::sync::Arc;

use dltop_trace::{ModeFlags, ModelCall, NameId, Owner, StackId};
use serde::Serialize;

use super::learning::{SAVING, has_onset};
use super::tally;
use super::{Detector, FindingBuilder, Lifetime, Page, Rule, Spec};
use crate::finding::Details;
use crate::resolve::{Context, Event};
use crate::timeline::Part;
use crate::{Advice, Finding, Place, text};

const RULE: Rule = Rule(&Spec::of_training(PAGE, "mode"));

const PAGE: Page = Page {
    name: "wrong-mode",
    about: "Training goes on in evaluation mode, or validation moves running statistics.",
    needs: "Three updates",
    fires: "A model with dropout or batch norm is updated three times in a row in evaluation mode, after it \
            was trained in training mode, or after your code's `eval()` and a validation. Or a trained model \
            with batch norm is called three times in a row in training mode, with no gradients.",
    quiet: "A model that is in evaluation mode from the start, or only some of whose layers are. One that is \
            not being trained, such as a teacher. Passes with no gradients in most steps, and `update_bn`.",
    saving: SAVING,
    before: "for epoch in epochs:\n    train(model)\n    model.eval()\n    validate(model)",
    after: "for epoch in epochs:\n    model.train()\n    train(model)\n    model.eval()\n    validate(model)",
};

const MIN_UPDATES: u64 = 3;
const MODAL: ModeFlags = ModeFlags::HAS_DROPOUT.union(ModeFlags::HAS_STATISTICS);
const ACTIVE: ModeFlags =
    ModeFlags::TRAINING.union(ModeFlags::DROPS).union(ModeFlags::MOVES_STATISTICS);

#[derive(Clone, Default)]
struct Model {
    has_trained: bool,
    has_had_gradients: bool,
    /// Its latest call with no gradients in evaluation mode.
    validation: Option<StackId>,
    /// The call since which it has had gradients in evaluation mode, and each optimiser's updates since.
    evaluating: Option<(ModelCall, BTreeMap<NameId, u64>)>,
    /// For each optimiser, the first such call that enough updates followed, and how many did.
    trained_so: BTreeMap<NameId, (ModelCall, u64)>,
    /// The first of its rows of calls that moved statistics with no gradients, and how many there were.
    rows: Option<(ModelCall, u64)>,
}

#[derive(Clone, Default)]
pub(super) struct WrongModes {
    models: BTreeMap<NameId, Model>,
}

impl Detector for WrongModes {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match *event {
            Event::ModelCall(call) if call.flags.intersects(MODAL) => {
                let averages = call
                    .stack
                    .is_some_and(|it| context.definitions.passes_through(it, "swa_utils.py"));
                if let Some(model) =
                    tally::entry(&mut self.models, call.model).filter(|_| !averages)
                {
                    model.called(*call);
                }
            }
            Event::Update(update) => {
                self.models.values_mut().for_each(|it| it.updated(update.optimizer));
            }
            _ => {}
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_training(RULE);
        self.models
            .iter()
            .flat_map(|(&name, model)| model.findings(builder.definitions.name(name), builder))
            .flatten()
            .collect()
    }
}

impl Model {
    fn called(&mut self, call: ModelCall) {
        let is_evaluating = !call.flags.intersects(ACTIVE);
        if call.flags.contains(ModeFlags::GRADIENTS) {
            let follows_a_switch =
                self.has_trained || self.validation.is_some() && !self.has_had_gradients;
            self.evaluating = (is_evaluating && follows_a_switch).then(|| (call, BTreeMap::new()));
            self.has_trained |= !is_evaluating;
            self.has_had_gradients = true;
        } else if is_evaluating {
            self.validation = call.stack;
        } else if call.flags.contains(ModeFlags::IN_A_ROW | ModeFlags::MOVES_STATISTICS) {
            self.rows.get_or_insert((call, 0)).1 += 1;
        }
    }

    fn updated(&mut self, optimizer: NameId) {
        let Some((call, updates)) = &mut self.evaluating else { return };
        let Some(count) = tally::entry(updates, optimizer) else { return };
        *count += 1;
        if *count >= MIN_UPDATES {
            self.trained_so.entry(optimizer).or_insert((*call, 0)).1 +=
                if *count == MIN_UPDATES { MIN_UPDATES } else { 1 };
        }
    }

    fn findings(&self, model: Arc<str>, builder: &FindingBuilder<'_>) -> [Option<Finding>; 2] {
        let training = builder.training;
        let Some(layer) = training.layer_named(&model) else { return [None, None] };
        let trained = training.parameters_in(layer).filter(|it| it.is_trained());
        let optimizers =
            || trained.clone().filter_map(|it| Some(&training.optimizers[it.optimizer?]));
        let finding = |cause, call: &ModelCall, count, switch_site| {
            let [has_dropout, has_statistics] = [ModeFlags::HAS_DROPOUT, ModeFlags::HAS_STATISTICS]
                .map(|it| call.flags.contains(it));
            let details = Mode {
                cause,
                model: model.clone(),
                first_step: call.step,
                has_dropout,
                has_statistics,
                switch_site,
            };
            let ops = training.sites_of(&training.layers[layer].parameters);
            builder.fault(RULE, (count, details), &[&builder.callers(call.stack)], ops)
        };
        let is_its_own =
            |name: &NameId| optimizers().any(|it| it.name == builder.definitions.name(*name));
        let in_evaluation = self.trained_so.iter().find(|(name, _)| is_its_own(name)).and_then(
            |(_, (call, updates))| {
                let switch = builder
                    .callers(self.validation.or(call.stack))
                    .iter()
                    .rev()
                    .find_map(switch_before);
                // A pretrained model comes in evaluation mode, which some methods want.
                (self.has_trained || switch.is_some())
                    .then(|| finding(Cause::TrainsInEvaluation, call, *updates, switch))?
            },
        );
        let updates = optimizers().map(|it| it.updates).max().unwrap_or(0);
        let in_training = self.rows.filter(|(_, rows)| rows * 2 <= updates);
        [
            in_evaluation,
            in_training
                .and_then(|(call, rows)| finding(Cause::ValidatesInTraining, &call, rows, None)),
        ]
    }
}

/// The nearest line of the user's at or above a place that calls `eval()`. No record shows that call.
fn switch_before(place: &Place) -> Option<Place> {
    let source = place.source.as_deref().filter(|_| place.owner == Owner::User)?;
    let lines = (1..=place.line).zip(source.lines());
    let (line, _) = lines
        .filter(|(_, text)| text.split('#').next().is_some_and(|code| code.contains(".eval()")))
        .last()?;
    Some(Place { line, column: 0, end_column: 0, function: None, ..place.clone() })
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Cause {
    TrainsInEvaluation,
    ValidatesInTraining,
}

#[derive(Debug, Serialize)]
struct Mode {
    cause: Cause,
    model: Arc<str>,
    first_step: u64,
    has_dropout: bool,
    has_statistics: bool,
    /// The last `eval()` above its validation.
    switch_site: Option<Place>,
}

has_onset!(Mode);

impl Details for Mode {
    fn advice(&self, finding: &Finding) -> Advice {
        let (model, step, count) = (&self.model, self.first_step, finding.evidence.steps);
        match self.cause {
            Cause::TrainsInEvaluation => {
                let label = match (self.has_dropout, self.has_statistics) {
                    (true, true) => "runs with no dropout, and with fixed batch statistics",
                    (true, false) => "runs with no dropout",
                    _ => "runs with fixed batch statistics",
                };
                Advice::new(format!("`{model}` is trained in evaluation mode"), label)
                    .mark(self.switch_site.as_ref(), "this may be what leaves it so")
                    .help("call `train()` again", "call `train()` on it after each validation, or at the start of each epoch")
                    .note("evidence", format!("{} followed such calls, from step {step} on", text::plural(count, "update")))
            }
            Cause::ValidatesInTraining => Advice::new(
                format!("validation moves the running statistics of `{model}`"),
                "runs in training mode, with no gradients",
            )
            .help("call `eval()` first", "call `eval()` on it before this loop and `train()` after it: these batches now leak into the model")
            .note("evidence", format!("{} made three or more such calls, from step {step} on", text::plural(count, "loop")))
            .note("assumes", "the loop is not there to estimate those statistics"),
        }
    }
}
