//! One list of findings for the whole run.

use foldhash::{HashMap, HashSet};

use crate::{Finding, ProcessSummary, Summary};

impl Summary {
    /// What [`Summary::findings`] would be if the processes had only the findings that are wanted.
    pub fn findings_where(&self, is_wanted: impl FnMut(&Finding) -> bool) -> Vec<Finding> {
        merge_where(&self.processes, is_wanted)
    }
}

/// Ranks findings, and lists one that several processes or tests have in common only once.
pub(crate) fn merge(processes: &[ProcessSummary]) -> Vec<Finding> {
    merge_where(processes, |_| true)
}

fn merge_where(
    processes: &[ProcessSummary],
    mut is_wanted: impl FnMut(&Finding) -> bool,
) -> Vec<Finding> {
    // Processes on different machines can have one pid, so their streams tell them apart.
    let mut findings: Vec<_> = (processes.iter())
        .flat_map(|each| each.findings.iter().map(|finding| (each.stream, finding)))
        .filter(|(_, finding)| is_wanted(finding))
        .collect();
    findings.sort_by(|(_, a), (_, b)| b.weight().total_cmp(&a.weight()));
    let mut merged: Vec<Finding> = Vec::new();
    let (mut positions, mut occurrences) = (HashMap::default(), HashMap::<_, u32>::default());
    let (mut streams, mut tests) = (HashSet::default(), HashSet::default());
    for (stream, finding) in findings {
        let test = finding.tests.first();
        let first_line = finding.sites.iter().map(|site| (&site.place.file, site.place.line)).min();
        let the_loop = finding.the_loop().map(|place| (&place.file, place.line));
        // A hang is of a whole job already.
        let job = finding.standstill().map(|_| stream);
        let key =
            (finding.rule, finding.is_deliberate(), first_line, the_loop, test.is_some(), job);
        // Two of one test or process have different causes, however alike they look.
        let occurrence = occurrences.entry((key, stream, test)).or_default();
        *occurrence += 1;
        let position = *positions.entry((key, *occurrence)).or_insert(merged.len());
        let in_new_stream = streams.insert((position, stream));
        let new_test = test.filter(|&test| tests.insert((position, test)));
        match merged.get_mut(position) {
            Some(known) => {
                known.pids.extend(finding.pids.iter().filter(|_| in_new_stream));
                known.tests.extend(new_test.cloned());
            }
            None => merged.push(finding.clone()),
        }
    }
    merged
}
