//! Says of findings in other tools' traces what those traces leave open.

use dltop_trace::Sees;

use crate::{Finding, Rule, StepFigures};

const ASSUMES: &str = "nothing wrote these tensors outside torch's dispatcher, as NumPy, a CUDA graph \
                       or a C++ extension can, none was wrapped anew at an old address, as by DLPack, \
                       and a layer's `eps` or scale is the same if its six decimals are; \
                       `dltop report -- CMD` checks by bytes";

pub(crate) fn qualify(findings: &mut [Finding], sees: Sees, step: StepFigures) {
    for finding in findings.iter_mut().filter(|_| sees.contains(Sees::IMPORTED)) {
        let notes = &mut finding.advice.notes;
        let evidence = notes.iter_mut().find(|(heading, _)| *heading == "evidence");
        match (finding.rule, evidence) {
            (rule, Some((_, evidence))) if rule.finds_repeats() => {
                *evidence = format!("an execution trace's tensor ids: {evidence}");
                notes.push(("assumes", ASSUMES.to_owned()));
            }
            (Rule::MemoryGrowth, Some((_, evidence))) if !sees.contains(Sees::IDENTITY) => {
                let left = evidence.split(", which").next().unwrap_or_default();
                *evidence = format!("{left}; the trace does not show whether that is read later");
            }
            (Rule::HostSync, Some((_, evidence))) => {
                *evidence = evidence.replace("the source and ", "");
                notes
                    .push(("assumes", "no read ends the loop; the source was not seen".to_owned()));
            }
            _ => {}
        }
        if sees.contains(Sees::UNTIMED) {
            let share = finding.redundant_bytes / step.result_bytes.max(1) as f64;
            finding.memory_share = share.min(1.0);
        }
    }
}
