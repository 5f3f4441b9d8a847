//! Dead work as a finding, in words.

use dltop_trace::Frame;

use super::{Detail, Kind, MIN_STEPS};
use crate::definitions::Definitions;
use crate::rules::judge::Judge;
use crate::rules::tally::Cause;
use crate::{Advice, Finding, Rule, Site, text};

pub(super) fn finding(kind: Kind, cause: &Cause<Detail>, judge: &mut Judge<'_>) -> Option<Finding> {
    let Detail { end, part_read, draws_random_numbers, dead_calls, live_calls, caller, .. } =
        &cause.detail;
    let (dead_steps, steps) = (cause.steps.count, judge.basis.steps(cause.step_loop));
    if dead_steps < MIN_STEPS || dead_steps * 5 < steps * 4 || dead_calls < live_calls {
        return None;
    }
    let (definitions, (end, tensor)) = (judge.definitions, end.as_ref()?);
    let end_place = definitions.place(&definitions.own_location(Some(end.stack))?);
    // A backward op shares its site with its forward op, which is no waste.
    let mut finding = match kind {
        Kind::Gradients => judge.finding_beside(Rule::DeadResult, cause)?,
        _ => judge.finding(Rule::DeadResult, cause)?,
    };
    let (op, at) = (definitions.op(end.op), finding.near(&end_place));
    let which = if *live_calls == 0 {
        String::new()
    } else {
        let dead_part = *dead_calls as f64 / (dead_calls + live_calls) as f64;
        format!(" in {} of its calls", text::percent(dead_part.min(0.99)))
    };
    let mut advice = match kind {
        Kind::Gradients => {
            let call = Site::of_cause(end_place.clone(), "backward");
            finding.sites.retain(|site| !site.place.same_line(&end_place));
            finding.sites.insert(0, call);
            finding.stack = definitions.own_places(end.stack);
            finding.user_site = definitions.user_places([end.stack].into_iter()).pop();
            let mut suggestion = "freeze the parameters that this pass does not train, or name those that it does, as in `backward(inputs=...)`".to_owned();
            if let Some(at) = definitions.own_location(cause.detail.detachable) {
                suggestion = format!(
                    "detach what it gets from {}; or {suggestion}",
                    finding.near(&definitions.place(&at))
                );
            }
            Advice {
                title: "`backward` computes gradients that are thrown away".to_owned(),
                label: "nothing reads some of its gradients".to_owned(),
                suggestion,
                hint: "skip the discarded gradients".to_owned(),
                ..Advice::default()
            }
        }
        Kind::AttentionWeights => Advice {
            title: "attention weights are computed, and nothing reads them".to_owned(),
            label: format!("returns {tensor} weights too"),
            suggestion:
                "pass `need_weights=False`; that also allows a fused kernel, which may save \
                         more than is shown here"
                    .to_owned(),
            hint: "pass need_weights=False".to_owned(),
            ..Advice::default()
        },
        Kind::Sliced => Advice {
            title: format!(
                "only {} of the result of `{}` is read{which}",
                text::percent(*part_read),
                finding.site().op
            ),
            label: format!("computes all of {tensor}"),
            suggestion: how_to_slice(&finding, &cause.detail, definitions)?,
            hint: "slice before computing".to_owned(),
            ..Advice::default()
        },
        Kind::Unread => Advice {
            title: format!("nothing reads the result of `{op}`{which}"),
            label: if finding.site().place.same_line(&end_place) {
                format!("its {tensor} is freed unread")
            } else {
                format!("is computed only for {at}")
            },
            suggestion: match live_calls {
                0 => format!(
                    "remove what {at} computes, with the work that feeds only it, or run it only when its result is wanted"
                ),
                _ => format!(
                    "run {at}, with the work that feeds only it, only when its result is wanted: some calls do read it"
                ),
            },
            hint: "skip it unless it is read".to_owned(),
            ..Advice::default()
        },
    };
    if *live_calls > 0 && kind != Kind::Unread {
        advice.suggestion += "; do so only for the calls that do not need it all";
    }
    if let Some(caller) = caller {
        move_to_caller(&mut finding, &mut advice, kind, caller, definitions);
        advice.marks.push((end_place, "other callers need this as it is".to_owned()));
    } else if !finding.site().place.same_line(&end_place) {
        let label = if kind == Kind::Sliced {
            "a slice of this is all that is read"
        } else {
            "this is freed unread"
        };
        advice.marks.push((end_place, label.to_owned()));
    }
    advice.notes.push((
        "evidence",
        format!("freed with no such read in {dead_steps} of {}", text::plural(steps, "step")),
    ));
    advice.notes.push(("assumes", "no branch that this run did not take reads it".to_owned()));
    if *draws_random_numbers {
        advice.notes.push((
            "note",
            "it draws random numbers, so later draws will differ without it".to_owned(),
        ));
    }
    Some(Finding { advice, ..finding })
}

/// Makes a finding be about one call of the function that does the work.
fn move_to_caller(
    finding: &mut Finding,
    advice: &mut Advice,
    kind: Kind,
    caller: &Frame,
    definitions: &Definitions,
) {
    let work = finding.site().clone();
    let most_redundant_ops = finding.sites.iter().map(|site| site.most_redundant_ops).sum();
    let place = definitions.place(&caller.location);
    finding.sites = vec![Site { place, most_redundant_ops, ..work.clone() }];
    finding.stack = definitions.own_places(caller.id);
    finding.user_sites = definitions.user_places([caller.id].into_iter());
    finding.user_site = finding.user_sites.first().cloned();
    let (label, change) = match kind {
        Kind::Sliced => ("reads only a slice", "compute only the slice that it reads"),
        Kind::AttentionWeights => ("drops the attention weights", "pass `need_weights=False`"),
        _ => ("drops a result", "skip the work"),
    };
    advice.label = format!("this call {label}");
    advice.suggestion = format!(
        "let this call alone {change} on {}, by an argument or a function of its own; other callers need that line as it is",
        finding.near(&work.place)
    );
    advice.hint = "spare this call the work".to_owned();
}

/// Where to take the slice.
fn how_to_slice(finding: &Finding, detail: &Detail, definitions: &Definitions) -> Option<String> {
    let (site, scope, is_inside_a_call) = detail.start?;
    let (op, at) = (
        definitions.op(site.op),
        finding.near(&definitions.place(&definitions.own_location(Some(site.stack))?)),
    );
    let module =
        scope.map(|scope| format!(" of `{}`", definitions.name(scope))).unwrap_or_default();
    Some(match is_inside_a_call {
        true => format!(
            "split the `{op}`{module} off the call on {at}, and give only it the slice: what comes before needs the whole"
        ),
        false => format!(
            "give the `{op}` on {at} only the part of its inputs that is wanted, and so compute only what is read"
        ),
    })
}
