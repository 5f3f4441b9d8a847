//! One list of findings for the whole run.

use foldhash::{HashMap, HashSet};

use crate::{Finding, ProcessSummary};

/// Ranks findings, and lists one that several processes or tests have in common only once.
pub(crate) fn merge(processes: &[ProcessSummary]) -> Vec<Finding> {
    // Processes on different machines can have one pid, so their streams tell them apart.
    let mut findings: Vec<_> = (processes.iter())
        .flat_map(|each| each.findings.iter().map(|finding| (each.stream, finding.clone())))
        .collect();
    findings.sort_by(|(_, a), (_, b)| b.weight().total_cmp(&a.weight()));
    let mut seen = HashSet::default();
    let (mut streams, mut tests) = (HashSet::default(), HashSet::default());
    let mut merged: Vec<Finding> = Vec::new();
    let mut positions = HashMap::default();
    for (stream, finding) in findings {
        let first_line =
            finding.sites.iter().map(|site| (site.place.file.clone(), site.place.line)).min();
        let the_loop = finding.the_loop().map(|place| (place.file.clone(), place.line));
        let key = (finding.rule, finding.is_deliberate(), first_line, the_loop);
        let position = *positions.entry(key).or_insert(merged.len());
        let is_new = seen.insert((position, stream, finding.tests.first().cloned()));
        match merged.get_mut(position) {
            Some(known) if is_new => {
                known.pids.extend(
                    finding.pids.into_iter().filter(|_| streams.insert((position, stream))),
                );
                known.tests.extend(
                    finding.tests.into_iter().filter(|it| tests.insert((position, it.clone()))),
                );
            }
            _ => {
                streams.insert((position, stream));
                tests.extend(finding.tests.iter().map(|test| (position, test.clone())));
                merged.push(finding);
            }
        }
    }
    merged
}
