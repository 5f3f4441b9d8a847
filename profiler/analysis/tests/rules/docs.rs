//! `docs/rules.md` lists the registered rules.

use std::fs;

use dltop_analysis::Rule;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/rules.md");
const HEADER: &str = "| Rule | Means | Needs |\n|---|---|---|\n";

#[test]
fn the_table_of_rules_is_made_from_the_registry() {
    let row = |rule: Rule| {
        let page = rule.page();
        format!("| `{}` | {} | {} |\n", page.name, page.about.trim_end_matches('.'), page.needs)
    };
    let rows: String = Rule::all().map(row).collect();
    let page = fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(HEADER).unwrap();
    let (_, after) = rest.split_once("\n\n").unwrap();
    let expected = format!("{before}{HEADER}{rows}\n{after}");
    if std::env::var_os("DLTOP_ACCEPT").is_some() {
        fs::write(PAGE, &expected).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == expected, "write it anew with DLTOP_ACCEPT=1");
}
