//! The patch for one finding, as far as its trace shows it.

use dltop_analysis::Finding;
use dltop_report::{UNTRIED, wrap};
use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::screen::theme;

pub fn lines(finding: &Finding, width: usize) -> Vec<Line<'static>> {
    let sentence = |text: &str| wrap(text, width).into_iter().map(Line::from);
    let (patch, changes) = match dltop_patch::suggest(finding) {
        Ok(found) => found,
        Err(reason) => {
            let advice = format!("The advice is to {}.", finding.advice().suggestion);
            return sentence(&format!("There is no safe patch: {reason}."))
                .chain(sentence(&advice))
                .collect();
        }
    };
    let mut lines: Vec<_> = sentence(UNTRIED).map(|line| line.fg(theme::WAITING)).collect();
    lines.extend(patch.assumes.iter().flat_map(|it| sentence(&format!("It assumes that {it}."))));
    for change in changes {
        let name = change.path.rsplit('/').next().unwrap_or_default();
        lines.extend([Line::default(), name.to_owned().fg(theme::ACCENT).into()]);
        for text in change.diff(name).lines().skip(2) {
            let line = Line::from(text.replace('\t', "    "));
            lines.push(match text.bytes().next() {
                Some(b'+') => line.fg(theme::GOOD),
                Some(b'-') => line.fg(theme::WASTED),
                Some(b'@') => line.dim(),
                _ => line,
            });
        }
    }
    lines
}
