//! What became of each finding, and how that is printed.

use std::path::Path;

use anyhow::Result;
use dltop_analysis::{Finding, Place, text};
use dltop_patch::{Change, Patch};
use dltop_report::{Style, wrap};
use dltop_trial::{Comparison, Gain, Verdict};
use serde_json::{Value, json};

use super::files::Folder;

pub struct Entry {
    pub finding: Finding,
    /// The patches to try, the plainest first.
    pub patches: Vec<Patch>,
    /// Why there is none.
    refusal: Option<String>,
    /// The first that keeps the results, or else the first.
    pub tried: Option<(usize, Tried)>,
    /// Why it is not tried, or is not in the final diff though it proved good alone.
    pub left_out: Option<&'static str>,
}

pub struct Tried {
    /// The error says how the patched program failed.
    pub results: Result<Comparison, String>,
    /// In time, and in memory.
    pub gains: Option<[Gain; 2]>,
}

/// What holds of all trials.
#[derive(Default)]
pub struct Trials {
    pub is_isolated: bool,
    pub the_loop: Option<Place>,
    pub steps: usize,
    pub runs: usize,
    pub sees_the_end: bool,
    pub unsteady: Vec<String>,
    pub no_verdict: Option<String>,
    pub together: Option<Tried>,
}

pub struct Outcome<'a> {
    pub entries: Vec<Entry>,
    pub trials: Trials,
    pub folder: &'a Folder,
    /// The steps of the recording, in words.
    pub recorded: String,
}

impl Entry {
    pub fn new(finding: Finding, folder: &Folder) -> Self {
        let (mut patches, mut refusal) = match dltop_patch::propose(&finding, folder) {
            Ok(patches) => (patches, None),
            Err(refusal) => (Vec::new(), Some(refusal)),
        };
        patches.retain(|patch| {
            let obstacle = dltop_patch::changes(&[patch], &[])
                .map_or_else(|it| Some(it.to_string()), |it| folder.obstacle(&it));
            obstacle.map(|reason| refusal = Some(reason)).is_none()
        });
        Self {
            refusal: refusal.filter(|_| patches.is_empty()),
            finding,
            patches,
            tried: None,
            left_out: None,
        }
    }

    pub fn is_to_be_tried(&self) -> bool {
        !self.patches.is_empty() && self.left_out.is_none()
    }

    pub fn accepted(&self) -> Option<&Patch> {
        let (index, tried) = self.tried.as_ref()?;
        (tried.is_accepted() && self.left_out.is_none()).then(|| &self.patches[*index])
    }

    fn patch(&self) -> Option<&Patch> {
        self.patches.get(self.tried.as_ref().map_or(0, |(index, _)| *index))
    }

    fn status(&self) -> &'static str {
        match (&self.tried, self.patch()) {
            _ if self.accepted().is_some() => "accepted",
            (Some(_), _) => "rejected",
            (None, Some(_)) => "untried",
            (None, None) => "no patch",
        }
    }
}

impl Tried {
    pub fn is_right(&self) -> bool {
        self.results.as_ref().is_ok_and(|it| it.verdict != Verdict::Different)
    }

    pub fn is_accepted(&self) -> bool {
        self.is_right()
            && self.gains.is_some_and(|[time, memory]| {
                time.is_clear() || memory.is_clear() && !time.is_a_loss()
            })
    }

    fn lines(&self) -> Vec<(&'static str, String)> {
        let results = match &self.results {
            Err(failure) => format!("none, as the patched program {failure}"),
            Ok(Comparison { difference: Some(difference), .. }) => {
                format!("different: {difference}")
            }
            Ok(Comparison { verdict: Verdict::Identical, tensors, .. }) => {
                format!("identical, in {tensors} tensors")
            }
            Ok(Comparison { tensors, error, .. }) => format!(
                "equal within rounding, in {tensors} tensors; the greatest error is {error:.0e}"
            ),
        };
        let mut lines = vec![("results", results)];
        if let Some([time, memory]) = self.gains.filter(|_| self.is_right()) {
            lines.push(("a step", describe(&time, text::duration)));
            if memory.is_clear() || memory.is_a_loss() {
                lines.push(("peak memory", describe(&memory, text::bytes)));
            }
        }
        lines
    }

    fn json(&self) -> Value {
        let results = self.results.as_ref().ok();
        json!({
            "verdict": results.map(|it| it.verdict),
            "compared_tensors": results.map(|it| it.tensors),
            "error": results.map(|it| it.error),
            "difference": results.and_then(|it| it.difference.as_ref()),
            "failure": self.results.as_ref().err(),
            "step_ns": self.gains.map(|gains| gains[0]),
            "peak_bytes": self.gains.map(|gains| gains[1]),
        })
    }
}

fn describe(gain: &Gain, write: fn(f64) -> String) -> String {
    let [[low, before, high], [new_low, after, new_high]] =
        [gain.before, gain.after].map(|it| it.map(write));
    let change = match gain.share() {
        share if gain.is_clear() => format!("{} less", text::percent(share)),
        share if gain.is_a_loss() => format!("{} more", text::percent(-share)),
        _ => "within the noise".to_owned(),
    };
    format!(
        "{before} -> {after}, {change} ({low} to {high}, then {new_low} to {new_high}, in {} runs each)",
        gain.runs
    )
}

impl Outcome<'_> {
    pub fn accepted_changes(&self) -> Result<Vec<Change>> {
        Ok(dltop_patch::changes(
            &Vec::from_iter(self.entries.iter().filter_map(Entry::accepted)),
            &[],
        )?)
    }

    /// A patch's own diff, and the one for a library's maintainers. Of a new file, only its name is given.
    fn diffs(&self, patch: &Patch, is_brief: bool) -> [String; 2] {
        let [own, upstream] =
            [dltop_patch::changes(&[patch], &[]), dltop_patch::changes(&[], &patch.upstream)];
        [own, upstream].map(|changes| {
            let diff = |change: &Change| match change.old {
                None if is_brief => format!(
                    "new file {}, {} lines\n",
                    self.folder.name(&change.path),
                    change.new.lines().count()
                ),
                _ => self.folder.diff(std::slice::from_ref(change)),
            };
            changes.unwrap_or_default().iter().map(diff).collect()
        })
    }

    fn limits(&self) -> String {
        let Trials { the_loop, steps, sees_the_end, unsteady, .. } = &self.trials;
        let the_loop =
            the_loop.as_ref().map(|at| format!(" of the loop at {at}")).unwrap_or_default();
        let mut missed = vec![format!("whatever happens after the first {steps} steps{the_loop}")];
        missed.extend((!sees_the_end).then(|| "the end of the program".to_owned()));
        missed.push("other data, settings and branches".to_owned());
        missed.push("the files that it writes".to_owned());
        if !unsteady.is_empty() {
            let names: Vec<_> = unsteady.iter().take(4).map(|name| format!("`{name}`")).collect();
            missed.push(format!(
                "variables that differ from run to run, such as {}",
                names.join(", ")
            ));
        }
        missed.join("; ")
    }

    pub fn text(&self, output: &Path, is_applied: bool, style: Style) -> String {
        let notes = |lines: Vec<(&str, String)>| -> String {
            let note = |(name, said): (&str, String)| {
                format!(
                    "  {}\n",
                    wrap(&text::harmless(&format!("{name}: {said}")), style.width - 4)
                        .join("\n    ")
                )
            };
            lines.into_iter().map(note).collect()
        };
        let mut blocks = Vec::new();
        for entry in &self.entries {
            let (finding, advice) = (&entry.finding, entry.finding.advice());
            let heading = format!(
                "{}: {} at {}, {}",
                entry.status(),
                finding.rule.name(),
                finding.site().place,
                advice.title
            );
            let mut block = text::harmless(&heading) + "\n";
            let mut lines = Vec::new();
            if let Some(patch) = entry.patch() {
                let [own, upstream] = self.diffs(patch, true).map(|diff| indented(&diff, style));
                block += &format!("\n{own}\n");
                if !upstream.is_empty() && entry.accepted().is_some() {
                    block += &format!(
                        "  It has the effect of this, which you could send to the library:\n\n{upstream}\n"
                    );
                }
                lines.extend(entry.tried.iter().flat_map(|(_, tried)| tried.lines()));
                let has_no_gain =
                    entry.tried.as_ref().is_some_and(|(_, it)| it.is_right() && !it.is_accepted());
                let idle = "the cache does nothing while gradients are recorded, or for a module in training mode";
                lines
                    .extend((has_no_gain && patch.is_a_cache()).then(|| ("note", idle.to_owned())));
                lines.extend(entry.left_out.map(|reason| ("left out", reason.to_owned())));
                lines.extend(
                    (!patch.assumes.is_empty() && entry.status() != "rejected")
                        .then(|| ("assumes", patch.assumes.join("; "))),
                );
            }
            lines.extend(entry.refusal.clone().map(|reason| ("why", reason)));
            lines.extend(entry.accepted().is_none().then_some(("advice", advice.suggestion)));
            blocks.push(block + &notes(lines));
        }
        blocks.extend(
            self.trials
                .together
                .as_ref()
                .map(|tried| format!("together:\n{}", notes(tried.lines()))),
        );
        let accepted = self.entries.iter().filter_map(Entry::accepted).count() as u64;
        let mut end = match (accepted, &self.trials.no_verdict) {
            (0, Some(reason)) => format!("No patch has a verdict: {reason}."),
            (0, None) if self.entries.is_empty() => "Nothing was found to patch.".to_owned(),
            (0, None) => "No patch was accepted, so no file was written.".to_owned(),
            _ if is_applied => {
                format!("The files are edited. `patch -R -p1 -i {}` undoes that.", output.display())
            }
            _ => format!(
                "To use the {}, run `patch -p1 -i {}`.",
                if accepted == 1 { "patch" } else { "patches" },
                output.display()
            ),
        };
        if self.entries.is_empty() {
            end += &format!(" The recording had {}; `--steps` takes more.", self.recorded);
        } else if accepted > 0 {
            end += &format!(" The trials did not cover: {}.", self.limits());
        }
        blocks.push(wrap(&text::harmless(&end), style.width).join("\n") + "\n");
        blocks.join("\n")
    }

    pub fn json(&self, output: &Path, is_applied: bool) -> Value {
        let entry = |entry: &Entry| {
            let diffs = entry.patch().map(|patch| self.diffs(patch, false));
            json!({
                "rule": entry.finding.rule.name(),
                "site": entry.finding.site().place,
                "suggestion": entry.finding.advice().suggestion,
                "status": entry.status().replace(' ', "-"),
                "reason": entry.refusal.as_deref().or(entry.left_out),
                "summary": entry.patch().map(|patch| &patch.summary),
                "assumes": entry.patch().map(|patch| &patch.assumes),
                "diff": diffs.as_ref().map(|[own, _]| own),
                "upstream_diff": diffs.as_ref().map(|[_, it]| it).filter(|it| !it.is_empty()),
                "trial": entry.tried.as_ref().map(|(_, tried)| tried.json()),
            })
        };
        let has_patch = self.entries.iter().any(|entry| entry.accepted().is_some());
        json!({
            "schema": 1,
            "findings": Vec::from_iter(self.entries.iter().map(entry)),
            "together": self.trials.together.as_ref().map(Tried::json),
            "no_verdict": self.trials.no_verdict,
            "steps": self.trials.steps,
            "runs": self.trials.runs,
            "is_isolated": self.trials.is_isolated,
            "not_covered": has_patch.then(|| self.limits()),
            "output": has_patch.then(|| output.to_string_lossy()),
            "is_applied": is_applied && has_patch,
        })
    }
}

fn indented(diff: &str, style: Style) -> String {
    let line = |line: &str| {
        let text = text::harmless(&line.trim_end_matches('\r').replace('\t', "    "));
        let colour = match line.as_bytes() {
            [b'+', b'+', b'+', ..] | [b'-', b'-', b'-', ..] => "1",
            [b'+', ..] => "32",
            [b'-', ..] => "31",
            _ => "",
        };
        match style.colour && !colour.is_empty() {
            true => format!("    \x1b[{colour}m{text}\x1b[0m\n"),
            false => format!("    {text}\n"),
        }
    };
    diff.lines().map(line).collect()
}
