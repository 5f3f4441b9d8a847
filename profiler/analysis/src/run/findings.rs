//! The findings that take several processes to judge, and one list of them for the run.

use std::collections::BTreeMap;

use dltop_trace::Role;
use foldhash::{HashMap, HashSet};

use crate::process::Digest;
use crate::rules::repeated_load::{self, Loader};
use crate::{Finding, ProcessSummary};

/// Gives each process the findings on its own loads and on its workers'.
pub(super) fn judge_loads(digests: &mut [Digest]) {
    let mains = digests.partition_point(|digest| digest.process.role == Role::Main);
    let mut families = BTreeMap::<usize, Vec<usize>>::new();
    for (at, digest) in digests.iter().enumerate() {
        // A worker serves the process of its rank that last began before it, and has steps if any has.
        let is_parent = |main: &usize| {
            digests[*main].process.rank == digest.process.rank
                && digests[*main].life.0 <= digest.life.0
        };
        let parents = (0..mains).filter(|_| at >= mains).filter(is_parent);
        let parent =
            parents.max_by_key(|&main| (digests[main].process.steps > 0, digests[main].life.0));
        families.entry(parent.unwrap_or(at)).or_default().push(at);
    }
    for (lead, members) in families {
        let loader = |&at: &usize| Loader {
            process: &digests[at].process,
            loaded: &digests[at].loaded,
            life: digests[at].life,
        };
        let findings = repeated_load::findings(
            &members.iter().map(loader).collect::<Vec<_>>(),
            &digests[lead].process,
        );
        digests[lead].process.findings.extend(findings);
    }
}

/// Ranks findings, and gives those that several processes have in common once.
pub(super) fn merge(processes: &[ProcessSummary]) -> Vec<Finding> {
    // Processes on different machines can have one pid, so they go by their streams.
    let mut findings: Vec<_> = (processes.iter())
        .flat_map(|each| each.findings.iter().map(|finding| (each.stream, finding.clone())))
        .collect();
    findings.sort_by(|(_, a), (_, b)| b.weight().total_cmp(&a.weight()));
    let mut seen = HashSet::default();
    let mut merged: Vec<Finding> = Vec::new();
    let mut positions = HashMap::default();
    for (stream, finding) in findings {
        let first_line =
            finding.sites.iter().map(|site| (site.place.file.clone(), site.place.line)).min();
        let the_loop = finding.the_loop().map(|place| (place.file.clone(), place.line));
        let key = (finding.rule, finding.is_deliberate(), first_line, the_loop);
        let position = *positions.entry(key).or_insert(merged.len());
        let is_new_process = seen.insert((position, stream));
        match merged.get_mut(position) {
            Some(known) if is_new_process => {
                known.pids.extend(finding.pids);
            }
            _ => merged.push(finding),
        }
    }
    merged
}
