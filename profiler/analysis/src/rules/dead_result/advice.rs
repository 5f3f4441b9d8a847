//! The evidence of `dead-result`, and its wording.

use std::sync::Arc;

use serde::Serialize;

use super::Kind;
use crate::finding::Details;
use crate::{Advice, Finding, Place, Remedy, text};

#[derive(Clone, Debug, Serialize)]
pub(super) struct DeadWork {
    pub kind: Kind,
    /// The last op of the chain whose result is unused.
    pub last_op: Arc<str>,
    pub last_site: Place,
    /// The type of that result.
    pub tensor: Arc<str>,
    pub fraction_read: f64,
    pub dead_calls: u64,
    pub live_calls: u64,
    pub checked_steps: u64,
    pub draws_random_numbers: bool,
    /// The line that does the work, if other callers need it as it is. The finding is then at the
    /// one call that does not.
    pub shared_site: Option<Place>,
}

impl Details for DeadWork {
    fn advice(&self, finding: &Finding) -> Advice {
        let advice = match &self.shared_site {
            Some(shared_site) => self.at_a_caller(finding, shared_site),
            None => self.at_its_own_line(finding),
        };
        let steps = text::plural(self.checked_steps, "step");
        let evidence = format!("freed with no such read in {} of {steps}", finding.evidence.steps);
        let draws = "it draws random numbers, so later draws will differ without it";
        advice
            .note("evidence", evidence)
            .note("assumes", "no branch that this run did not take reads it")
            .note_if(self.draws_random_numbers, "note", draws)
    }
}

impl DeadWork {
    fn title(&self, finding: &Finding) -> String {
        let which = if self.live_calls == 0 {
            String::new()
        } else {
            let fraction = self.dead_calls as f64 / (self.dead_calls + self.live_calls) as f64;
            format!(" in {} of its calls", text::percent(fraction.min(0.99)))
        };
        match self.kind {
            Kind::Gradients => {
                format!("`{}` computes gradients that are thrown away", finding.op())
            }
            Kind::AttentionWeights => {
                "attention weights are computed, and nothing reads them".to_owned()
            }
            Kind::Sliced => {
                let read = text::percent(self.fraction_read);
                format!("only {read} of the result of `{}` is read{which}", finding.op())
            }
            Kind::Unread => format!("nothing reads the result of `{}`{which}", self.last_op),
        }
    }

    fn at_its_own_line(&self, finding: &Finding) -> Advice {
        let tensor = &self.tensor;
        let ends_here = finding.site().place.same_line(&self.last_site);
        let pass = format!("pass {}", finding.framework().idioms().no_attention_weights);
        let (label, hint) = match self.kind {
            Kind::Gradients => {
                ("nothing reads some of its gradients".to_owned(), "skip the discarded gradients")
            }
            Kind::AttentionWeights => (format!("returns {tensor} weights too"), &*pass),
            Kind::Sliced => (format!("computes all of {tensor}"), "slice before computing"),
            Kind::Unread if ends_here => {
                (format!("its {tensor} is freed unread"), "skip it unless it is read")
            }
            Kind::Unread => (
                format!("is computed only for {}", finding.near(&self.last_site)),
                "skip it unless it is read",
            ),
        };
        let mut suggestion = self.suggestion(finding);
        if self.live_calls > 0 && self.kind != Kind::Unread {
            suggestion += "; do so only for the calls that do not need it all";
        }
        let advice = Advice::new(self.title(finding), label).help(hint, suggestion);
        match self.kind {
            _ if ends_here => advice,
            Kind::Sliced => advice.mark(&self.last_site, "a slice of this is all that is read"),
            _ => advice.mark(&self.last_site, "this is freed unread"),
        }
    }

    fn suggestion(&self, finding: &Finding) -> String {
        let idioms = finding.framework().idioms();
        let end = finding.near(&self.last_site);
        match &finding.remedy {
            Remedy::SkipGradients { detach } => {
                let detach = detach.as_ref().map_or(String::new(), |at| {
                    format!("; detaching the result of {} skips those before it", finding.near(at))
                });
                format!(
                    "if those parameters should learn, give them to an optimiser. If not, name the ones that \
                     this pass trains, as in `{}`, or freeze the others{detach}",
                    idioms.backward_for_some
                )
            }
            Remedy::SkipAttentionWeights => format!(
                "pass `{}`; that also allows a fused kernel, which may save more than is shown here",
                idioms.no_attention_weights
            ),
            Remedy::SliceFirst { op, site, scope, needs_split: true } => {
                let module = scope.as_ref().map_or(String::new(), |scope| format!(" of `{scope}`"));
                format!(
                    "split the `{op}`{module} off the call on {}, and give only it the slice: what \
                     comes before needs the whole",
                    finding.near(site)
                )
            }
            Remedy::SliceFirst { op, site, .. } => format!(
                "give the `{op}` on {} only the part of its inputs that is wanted, and so compute \
                 only what is read",
                finding.near(site)
            ),
            _ if self.live_calls == 0 => format!(
                "remove what {end} computes, with the work that feeds only it, or run it only when \
                 its result is wanted"
            ),
            _ => format!(
                "run {end}, with the work that feeds only it, only when its result is wanted: some \
                 calls do read it"
            ),
        }
    }

    fn at_a_caller(&self, finding: &Finding, shared_site: &Place) -> Advice {
        let pass = format!("pass `{}`", finding.framework().idioms().no_attention_weights);
        let (label, change) = match self.kind {
            Kind::Sliced => ("reads only a slice", "compute only the slice that it reads"),
            Kind::AttentionWeights => ("drops the attention weights", &*pass),
            Kind::Gradients | Kind::Unread => ("drops a result", "skip the work"),
        };
        let suggestion = format!(
            "let this call alone {change} on {}, by an argument or a function of its own; other \
             callers need that line as it is",
            finding.near(shared_site)
        );
        Advice::new(self.title(finding), format!("this call {label}"))
            .help("spare this call the work", suggestion)
            .mark(&self.last_site, "other callers need this as it is")
    }
}
