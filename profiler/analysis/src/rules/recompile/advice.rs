//! What `recompile` has measured, and its wording.

use dltop_frameworks::dynamo::Varied;
use dltop_trace::Owner;
use serde::Serialize;

use crate::compiled::name_of;
use crate::finding::Details;
use crate::{Advice, Finding, Place, text};

#[derive(Debug, Serialize)]
pub(super) struct Recompiles {
    pub function: Place,
    pub varied: Varied,
    pub guard: Option<String>,
    pub subject: Option<String>,
    pub axis: Option<u32>,
    pub also_varied: Vec<Varied>,
    pub has_static_shapes: bool,
    pub regions: usize,
    /// These two are of all the regions, after the warm-up.
    pub recompilations: u64,
    pub compile_ns: u64,
    pub versions_at_limit: Option<u32>,
}

impl Details for Recompiles {
    fn advice(&self, finding: &Finding) -> Advice {
        let is_own = self.function.owner != Owner::Framework;
        let function =
            format!("{}`{}`", if is_own { "" } else { "torch's " }, name_of(&self.function));
        let change = self.change();
        let (title, label) = match self.versions_at_limit {
            Some(_) => (
                format!("{function} hit the recompile limit and now runs uncompiled, as {change}"),
                "falls back to eager here",
            ),
            None => {
                let steps = text::plural(finding.evidence.steps, "step");
                (format!("{function} is compiled again in {steps}, as {change}"), "compiles again")
            }
        };
        let is_elsewhere = is_own && !finding.has_site_at(&self.function);
        let mut advice = Advice::new(title, label)
            .mark(Some(&self.function).filter(|_| is_elsewhere), "the function that is compiled");
        if let Some(guard) = &self.guard {
            advice = advice.note("guard", guard);
        }
        if self.recompilations > 0 {
            let count = text::plural(self.recompilations, "recompilation");
            let time = text::duration(self.compile_ns as f64);
            let regions = match self.regions {
                1 => String::new(),
                regions => format!(" of {regions} regions"),
            };
            advice =
                advice.note("evidence", format!("{count}{regions} after the warm-up took {time}"));
        }
        if let Some(versions) = self.versions_at_limit {
            let sentence = format!(
                "after {}, torch compiles no more: each call that fits none of them runs eagerly, \
                 and what that costs is not measured",
                text::plural(versions.into(), "version")
            );
            advice = advice.note("limit", sentence);
        }
        if !self.also_varied.is_empty() {
            let others: Vec<_> = self.also_varied.iter().map(|&it| unnamed(it)).collect();
            advice = advice
                .note("also", format!("it was compiled again as {}", others.join(", and as ")));
        }
        let (hint, mut suggestion) = self.help();
        if self.versions_at_limit.is_some() {
            suggestion += "; if it needs only a few more versions, raise \
                           `torch._dynamo.config.cache_size_limit`";
        }
        advice.help(hint, suggestion)
    }
}

impl Recompiles {
    fn change(&self) -> String {
        let Some(subject) = &self.subject else { return unnamed(self.varied).to_owned() };
        match self.varied {
            Varied::Shape => format!("the shape of `{subject}` changes"),
            Varied::Strides => format!("the strides of `{subject}` change"),
            Varied::Length => format!("the length of `{subject}` changes"),
            Varied::Number | Varied::Value => format!("the value of `{subject}` changes"),
            Varied::Type => format!("the type of `{subject}` changes"),
            Varied::Object => format!("`{subject}` is another object each time"),
            Varied::Mode | Varied::Other => unnamed(self.varied).to_owned(),
        }
    }

    fn help(&self) -> (&'static str, String) {
        let it = self.subject.as_ref().map_or("it".to_owned(), |subject| format!("`{subject}`"));
        match self.varied {
            Varied::Shape => {
                let option = match self.has_static_shapes {
                    true => "compile without `dynamic=False`",
                    false => "compile with `dynamic=True`",
                };
                let axis = self.axis.map_or("axis".to_owned(), |axis| axis.to_string());
                let suggestion = format!(
                    "{option}, or call `torch._dynamo.mark_dynamic(tensor, {axis})` on the input \
                     first; where the code needs fixed sizes, pad the input to one or a few"
                );
                ("make the shape dynamic", suggestion)
            }
            Varied::Strides => {
                ("pass one layout", format!("call `.contiguous()` on {it} before the call"))
            }
            Varied::Length => (
                "pass a fixed number of items",
                format!(
                    "pass only the items of {it} that the function reads, or keep them in one \
                     tensor: `dynamic=True` does not cover a list or a dict"
                ),
            ),
            Varied::Number => (
                "pass a tensor",
                format!(
                    "make {it} a tensor, or move the code that reads it out of the compiled \
                     function: a Python number becomes a constant of the graph"
                ),
            ),
            Varied::Value => (
                "keep the value out",
                format!("move the code that reads {it} out of the compiled function"),
            ),
            Varied::Type => (
                "pass one type",
                format!("give {it} one type, dtype, device and number of axes before the call"),
            ),
            Varied::Object => (
                "reuse the object",
                "make the function, module or backend once and reuse it; if it must differ, \
                 compile only the code that all have in common"
                    .to_owned(),
            ),
            Varied::Mode => (
                "use fewer modes",
                "call it under fewer combinations of gradients, autocast and `train` or `eval`"
                    .to_owned(),
            ),
            Varied::Other => (
                "keep the guard true",
                "keep what the guard checks the same from call to call: `TORCH_LOGS=recompiles` \
                 prints the line that reads it"
                    .to_owned(),
            ),
        }
    }
}

fn unnamed(varied: Varied) -> &'static str {
    match varied {
        Varied::Shape => "a tensor's shape changes",
        Varied::Strides => "a tensor's strides change",
        Varied::Length => "a list or a dict has other items",
        Varied::Number => "a Python number changes",
        Varied::Value => "a Python value changes",
        Varied::Type => "an argument's type changes",
        Varied::Object => "it meets another module or function",
        Varied::Mode => "its mode changes",
        Varied::Other => "a guard fails",
    }
}
