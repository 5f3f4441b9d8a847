//! The rules' pages.

use dltop_analysis::Rule;

use crate::{Style, wrap};

/// Every rule, a line each.
pub fn list() -> String {
    let width = Rule::all().map(|rule| rule.name().len()).max().unwrap_or(0);
    let lines = Rule::all().map(|rule| format!("{:<width$}  {}\n", rule.name(), rule.page().about));
    lines.collect::<String>() + "\n`dltop explain RULE` says more.\n"
}

/// One rule's page.
pub fn page(rule: Rule, style: Style) -> String {
    let page = rule.page();
    let prose = |text| wrap(text, style.width.min(100).saturating_sub(2));
    let code = |text: &str| text.lines().map(|line| format!("  {line}")).collect();
    let sections: [(&str, Vec<String>); 5] = [
        ("It fires when", prose(page.fires)),
        ("It stays quiet on", prose(page.quiet)),
        ("The saving", prose(page.saving)),
        ("Before", code(page.before)),
        ("After", code(page.after)),
    ];
    let mut text = format!("{}: {}\n", page.name, page.about);
    for (heading, lines) in sections {
        text += &format!("\n{heading}\n");
        lines.iter().for_each(|line| text += &format!("{}\n", format!("  {line}").trim_end()));
    }
    text + &format!("\nTo accept one, end its line with `# dltop: ignore[{}]`.\n", page.name)
}
