//! Keeps a CI service from obeying a report that it finds in a job's log.

/// `report` with a word joiner in each of the marks that start a command: `::` at the start of a
/// line for GitHub, and anywhere, `##[` for GitHub and `##vso[` for Azure.
pub(crate) fn inert(report: &str) -> String {
    let line = |line: &str| match line.trim_start().strip_prefix("::") {
        // A command's name ends in a second pair, which the `:::` of a snippet lacks.
        Some(rest) if rest.contains("::") => line.replacen("::", ":\u{2060}:", 1),
        _ => line.to_owned(),
    };
    let lines: String = report.split_inclusive('\n').map(line).collect();
    lines.replace("##[", "##\u{2060}[").replace("##vso[", "##\u{2060}vso[")
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_would_start_a_command_changes() {
        let report = "aten::add\n ::: a.py:5\n  ::error::a\nb ##[error] ##vso[task]\n## title\n";
        assert_eq!(
            super::inert(report).replace('\u{2060}', "_"),
            "aten::add\n ::: a.py:5\n  :_:error::a\nb ##_[error] ##_vso[task]\n## title\n"
        );
    }
}
