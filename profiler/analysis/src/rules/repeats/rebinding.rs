//! Whether a line can be hoisted as it stands, judging by the source text of its loop.

use crate::{Place, Site};

/// Whether one of the sites assigns to a variable that the loop assigns to elsewhere too. Moving
/// that line as it stands would change the program.
pub(super) fn is_rebound_in(the_loop: &Place, sites: &[Site]) -> bool {
    let Some((source, header)) = the_loop.source.as_deref().zip(the_loop.text()) else {
        return false;
    };
    let indent = |line: &str| line.len() - line.trim_start().len();
    let after = source.lines().zip(1..).skip(the_loop.line as usize);
    let body =
        after.take_while(|(line, _)| line.trim().is_empty() || indent(line) > indent(header));
    let own = || sites.iter().map(|site| &site.place).filter(|at| at.file == the_loop.file);
    let names: Vec<_> = own().filter_map(Place::text).flat_map(assigned_names).collect();
    let mut others = body.filter(|(_, number)| own().all(|place| place.line != *number));
    others.any(|(line, _)| assigned_names(line).any(|name| names.contains(&name)))
}

/// The plain names before the `=` of an assignment.
fn assigned_names(line: &str) -> impl Iterator<Item = &str> {
    let targets = line.split_once('=').filter(|(_, value)| !value.starts_with('='));
    let targets = targets.map_or("", |(targets, _)| targets).trim_end_matches(['+', '-', '*', '/']);
    let is_name =
        |word: &&str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    targets.split(',').map(|target| target.trim().trim_start_matches("let mut ")).filter(is_name)
}
