//! Names that people get slightly wrong.

use dltop_analysis::Rule;

/// The rule called `name`, or a message with the nearest name that there is.
pub fn rule_named(name: &str) -> Result<Rule, String> {
    let found = Rule::all().find(|rule| rule.name() == name);
    found.ok_or_else(|| unknown("rule", name, Rule::all().map(Rule::name)))
}

/// Says that `word` is an unknown `kind`, such as a rule or a key, and what was probably meant.
pub(crate) fn unknown<'a>(
    kind: &str,
    word: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let word: String = word.chars().take(60).collect();
    let plain = word.to_lowercase().replace('_', "-");
    let likeness = |name: &&str| strsim::normalized_damerau_levenshtein(&plain, name);
    let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|name| likeness(name) >= 0.5) {
        Some(name) => format!("unknown {kind} `{word}`; did you mean `{name}`?"),
        None => format!("unknown {kind} `{word}`; it must be one of {}", known.join(", ")),
    }
}
