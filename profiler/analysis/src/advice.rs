//! A finding in words.

use crate::{Finding, Place, Remedy, Rule, Site, text};

impl Finding {
    /// What happens, in one clause.
    pub fn title(&self) -> String {
        let Site { op, calls, redundant, .. } = self.site();
        let (distinct, calls) = (calls - redundant, text::count(*calls));
        match (&self.remedy, self.rule) {
            (Remedy::Deliberate, _) => format!("`{op}` is recomputed for the backward pass"),
            (Remedy::KeepUntilChanged(_), Rule::StepInvariant) => {
                format!("`{op}` gives the same result in most steps")
            }
            (_, Rule::StepInvariant) => format!("`{op}` gives the same result in every step"),
            (Remedy::Share { .. }, _) => format!("`{op}` computes what another call has computed"),
            _ if distinct < 1.5 => format!("`{op}` gives the same result {calls} times per step"),
            _ => {
                format!("`{op}` runs {calls} times per step for {} results", text::count(distinct))
            }
        }
    }

    /// What to do, in one sentence.
    pub fn suggestion(&self) -> String {
        let advice = match (&self.remedy, self.rule) {
            (Remedy::Deliberate, _) => {
                return "checkpointing trades this time for memory; checkpoint less if there is \
                        memory to spare"
                    .to_owned();
            }
            // The user cannot move a library's line into their own loop.
            (Remedy::Hoist(above), _) if self.site().place.owner != above.owner => {
                let above = self.near(above);
                format!("keep its results across the passes of the loop at {above}")
            }
            (Remedy::Hoist(above), _) if self.has_several_results() => {
                let (results, above) = (self.results.round(), self.near(above));
                format!(
                    "compute its {results} distinct results once, above {above}, and look them up"
                )
            }
            (Remedy::Hoist(above), rule) => {
                let once_a_step =
                    rule == Rule::RepeatedOp && self.site().calls - self.site().redundant < 1.5;
                let period = if once_a_step { " per step" } else { "" };
                let name = if self.is_rebound_in(above) { ", under a name of its own" } else { "" };
                format!("compute it once{period}, above {}{name}", self.near(above))
            }
            (Remedy::KeepUntilChanged(within), _) => format!(
                "keep its result in the loop at {}, and recompute it when what it reads changes",
                self.near(within)
            ),
            (Remedy::Share { first, second }, _) if first.same_line(second) => {
                format!("compute it once on {}, and use that result twice", self.near(first))
            }
            (Remedy::Share { first, second }, _) => {
                format!(
                    "keep the result from {}, and use it on {}",
                    self.near(first),
                    self.near(second)
                )
            }
            (Remedy::Keep, Rule::StepInvariant) => "compute it once, and keep it".to_owned(),
            (Remedy::Keep, Rule::RepeatedOp) => {
                "keep its result, and recompute it only when what it reads changes".to_owned()
            }
        };
        let mut suggestion = String::new();
        if self.is_part_of_a_call {
            suggestion = format!(
                "only the `{}` inside this call repeats, so split that off and ",
                self.site().op
            );
        }
        suggestion += &advice;
        if self.kept_bytes >= 1.0 {
            suggestion += &format!("; that keeps {} alive", text::bytes(self.kept_bytes));
        }
        suggestion
    }

    /// What to do, in a few words.
    pub fn hint(&self) -> String {
        match &self.remedy {
            Remedy::Hoist(above) if self.site().place.owner != above.owner => {
                format!("cache it; loop at {}", self.near(above))
            }
            Remedy::Hoist(above) if self.has_several_results() => {
                format!("precompute above {}", self.near(above))
            }
            Remedy::Hoist(above) => format!("hoist above {}", self.near(above)),
            Remedy::KeepUntilChanged(_) | Remedy::Keep => "keep it until it changes".to_owned(),
            Remedy::Share { first, .. } => format!("reuse the result of {}", self.near(first)),
            Remedy::Deliberate => "deliberate".to_owned(),
        }
    }

    /// Whether an inner loop gives the first site several results, each of which repeats.
    pub fn has_several_results(&self) -> bool {
        self.results >= 1.5
    }

    /// Whether one of its lines sets a variable that the loop sets elsewhere too, so that moving
    /// the line as it stands would change the program.
    fn is_rebound_in(&self, the_loop: &Place) -> bool {
        let Some((source, header)) = the_loop.source.as_deref().zip(the_loop.text()) else {
            return false;
        };
        let indent = |line: &str| line.len() - line.trim_start().len();
        let after = source.lines().zip(1..).skip(the_loop.line as usize);
        let body =
            after.take_while(|(line, _)| line.trim().is_empty() || indent(line) > indent(header));
        let own =
            || self.sites.iter().map(|site| &site.place).filter(|at| at.file == the_loop.file);
        let names: Vec<_> = own().filter_map(Place::text).flat_map(assigned_names).collect();
        let mut others = body.filter(|(_, number)| own().all(|place| place.line != *number));
        others.any(|(line, _)| assigned_names(line).any(|name| names.contains(&name)))
    }

    /// Names a place for a reader who is looking at the first site.
    fn near(&self, place: &Place) -> String {
        if place.file == self.site().place.file {
            format!("line {}", place.line)
        } else {
            place.to_string()
        }
    }
}

/// The plain names before the `=` of an assignment.
fn assigned_names(line: &str) -> impl Iterator<Item = &str> {
    let targets = line.split_once('=').filter(|(_, value)| !value.starts_with('='));
    let targets = targets.map_or("", |(targets, _)| targets).trim_end_matches(['+', '-', '*', '/']);
    let is_name =
        |word: &&str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    targets.split(',').map(|target| target.trim().trim_start_matches("let mut ")).filter(is_name)
}
