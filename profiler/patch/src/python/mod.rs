//! The patches for Python, by remedy.

mod cache;
mod concat;
mod contexts;
mod dead;
mod fuse;
mod gradients;
mod hoist;
mod late_changes;
mod load;
mod module;
mod names;
mod share;

use dltop_analysis::{Finding, Place, Remedy};

pub(crate) use cache::{CACHE_MODULE, CACHE_SOURCE};
use module::Module;

use crate::{Edit, Patch, Refusal, Sources};

type Attempt = Result<Patch, Refusal>;

pub(crate) fn propose(finding: &Finding, sources: &dyn Sources) -> Result<Vec<Patch>, Refusal> {
    let one = |write: fn(&Finding, &Module) -> Attempt| {
        write(finding, &Module::to_edit(&finding.site().place, sources)?)
    };
    let repetition = finding.repetition();
    let cached = || cache::guard(finding, sources);
    let attempts = match &finding.remedy {
        Remedy::Hoist { .. } | Remedy::Keep if finding.rule.subject() == "load" => {
            vec![one(load::once)]
        }
        Remedy::Hoist { .. } | Remedy::Keep | Remedy::KeepUntilChanged
            if repetition.is_some_and(|it| it.is_a_deep_copy) =>
        {
            vec![one(share::shallow_copy)]
        }
        Remedy::Hoist { .. } if repetition.is_some_and(|it| it.derived_weight.is_some()) => {
            vec![contexts::cache_weights(finding, sources), cached()]
        }
        Remedy::Hoist { distinct_results: ..=1, .. } => {
            vec![hoist::repeats(finding, sources), cached()]
        }
        Remedy::Hoist { .. } | Remedy::Keep | Remedy::KeepUntilChanged
            if finding.rule.finds_repeats() =>
        {
            vec![cached()]
        }
        Remedy::Share { first, second } => vec![share::reuse(first, second, sources), cached()],
        Remedy::HoistBuffer { .. } => vec![one(hoist::buffer)],
        Remedy::Skip { is_conditional: false, .. } => vec![one(dead::remove)],
        Remedy::SliceFirst { .. } => vec![one(dead::slice_first)],
        Remedy::SkipAttentionWeights => vec![one(dead::skip_attention_weights)],
        Remedy::SkipGradients { .. } => {
            vec![one(gradients::of_the_model), one(gradients::of_the_optimizer)]
        }
        Remedy::Detach { site } => vec![gradients::detach(finding, site.as_ref(), sources)],
        Remedy::JoinOnce => vec![one(concat::join_once)],
        Remedy::Fuse { .. } => vec![one(fuse::in_place)],
        Remedy::NoGrad { is_conditional: false } => vec![one(contexts::no_grad)],
        _ if finding.rule.name() == "redundant-collective" => vec![one(contexts::no_sync)],
        _ if finding.rule.name() == "slow-setting" => vec![one(contexts::switch_off)],
        _ => vec![Err("the change needs a decision that the run does not show".to_owned())],
    };
    if attempts.iter().all(Result::is_err) {
        let mut reasons: Vec<_> = attempts.into_iter().filter_map(Result::err).collect();
        reasons.dedup();
        return Err(reasons.join(", and "));
    }
    Ok(attempts.into_iter().flatten().collect())
}

/// The edits with which the loop at `place` tells a trial of each pass. They keep every line's number.
/// `counter` is an expression for an object with the methods `passes(iterable)` and `goes_on()`.
pub fn count_steps(
    place: &Place,
    counter: &str,
    sources: &dyn Sources,
) -> Result<Vec<Edit>, Refusal> {
    let module = Module::to_edit(place, sources)?;
    let the_loop = module.loop_at(place)?;
    let (head, before) = match the_loop.child_by_field_name("right") {
        _ if module.text(the_loop).starts_with("async") => return Err("the loop awaits".to_owned()),
        Some(iterable) => (iterable, format!("{counter}.passes((")),
        None => {
            let test = the_loop.child_by_field_name("condition").ok_or("the loop has no test")?;
            (test, format!("({counter}.goes_on() and ("))
        }
    };
    Ok(vec![module.insert(head.start_byte(), before), module.insert(head.end_byte(), "))")])
}
