//! Turns a cause of dead work into a finding, at the line that has to change.

use dltop_frameworks::ops;
use dltop_trace::{Frame, StackId};

use super::advice::DeadWork;
use super::{ChainEnd, Kind, MIN_STEPS, RULE, State};
use crate::definitions::Definitions;
use crate::rules::FindingBuilder;
use crate::rules::tally::Cause;
use crate::{Evidence, Finding, Place, Remedy, Site};

pub(super) fn finding(
    kind: Kind,
    cause: &Cause<State>,
    builder: &mut FindingBuilder<'_>,
) -> Option<Finding> {
    let State { dead_calls, live_calls, fraction_read, draws_random_numbers, .. } = cause.state;
    let dead_steps = cause.steps.count;
    // An actor may be updated only in every second step.
    let checked_steps =
        cause.state.steps_with_the_call.unwrap_or_else(|| builder.basis.steps(cause.activity));
    if dead_steps < MIN_STEPS || dead_steps * 5 < checked_steps * 4 || dead_calls < live_calls {
        return None;
    }
    let definitions = builder.definitions;
    let ChainEnd { site: end, tensor } = cause.state.end.clone()?;
    let end_place = builder.place(end.stack)?;
    let remedy = match kind {
        Kind::Gradients => {
            let detach = cause.state.detachable.and_then(|it| beside(it, end.stack, definitions));
            Remedy::SkipGradients { detach }
        }
        Kind::AttentionWeights => Remedy::SkipAttentionWeights,
        Kind::Unread => Remedy::Skip { result: end_place.clone(), is_conditional: live_calls > 0 },
        Kind::Sliced => {
            let start = cause.state.start?;
            Remedy::SliceFirst {
                op: definitions.op(start.site.op).into(),
                site: builder.place(start.site.stack)?,
                scope: start.scope.map(|scope| definitions.name(scope)),
                needs_split: start.is_inside_a_call,
            }
        }
    };
    let mut details = DeadWork {
        kind,
        last_op: definitions.op(end.op).into(),
        last_site: end_place.clone(),
        tensor,
        fraction_read,
        dead_calls,
        live_calls,
        checked_steps,
        draws_random_numbers,
        shared_site: None,
    };
    let mut finding = if kind == Kind::Gradients {
        // A backward op shares its site with its forward op, which is no waste.
        let mut finding = builder.finding_without_claim(RULE, cause, details.clone())?;
        finding.sites.retain(|site| !site.place.same_line(&end_place));
        finding.sites.insert(0, Site::of_cause(end_place, ops::BACKWARD));
        set_stack(&mut finding, end.stack, definitions);
        finding
    } else {
        builder.finding(RULE, cause, details.clone())?
    };
    if let Some(caller) = &cause.state.caller {
        details.shared_site = Some(finding.site().place.clone());
        finding.evidence = Evidence::new(dead_steps, details);
        move_to_caller(&mut finding, caller, definitions);
    }
    Some(Finding { remedy, ..finding })
}

/// The line on the way to `op` in the function that calls `backward`. A deeper line serves other
/// passes too, which a detach there would stop from training.
fn beside(op: StackId, backward: StackId, definitions: &Definitions) -> Option<Place> {
    let call = |it: &Frame| (it.caller, it.location.file, it.location.function);
    let own = call(definitions.own_frames(Some(backward)).next()?);
    let frame = definitions.own_frames(Some(op)).find(|frame| call(frame) == own)?;
    Some(definitions.place(&frame.location))
}

/// Makes a finding be about one call of the function that does the work.
fn move_to_caller(finding: &mut Finding, caller: &Frame, definitions: &Definitions) {
    let max_redundant_ops = finding.sites.iter().map(|site| site.max_redundant_ops).sum();
    let place = definitions.place(&caller.location);
    finding.sites = vec![Site { place, max_redundant_ops, ..finding.site().clone() }];
    set_stack(finding, caller.id, definitions);
    finding.user_sites = finding.user_site.iter().cloned().collect();
}

fn set_stack(finding: &mut Finding, stack: StackId, definitions: &Definitions) {
    finding.stack = definitions.own_places(stack);
    finding.user_site = definitions.user_places([stack].into_iter()).pop();
}
