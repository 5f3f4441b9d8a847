//! Numbers as people read them, and a trace's strings made harmless.

use dltop_trace::{KernelKind, Statistics};

/// A duration with three figures at most: `2.1 ms`.
pub fn duration(nanoseconds: f64) -> String {
    scaled(nanoseconds, 1000.0, &["ns", "µs", "ms", "s"])
}

/// A size: `240 KiB`.
pub fn bytes(bytes: f64) -> String {
    scaled(bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// A share from 0 to 1: `18%`, `0.4%`.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        percent if percent >= 9.95 || percent == 0.0 => format!("{percent:.0}%"),
        percent if percent >= 0.05 => format!("{percent:.1}%"),
        _ => "<0.1%".to_owned(),
    }
}

/// A mean count, with a decimal only where it has one that matters: `12`, `0.5`.
pub fn count(mean: f64) -> String {
    if mean > 0.0 && mean < 0.05 {
        return format!("{mean:.0$}", (-mean.log10()).ceil() as usize);
    }
    let decimals = usize::from(mean < 100.0);
    let written = format!("{mean:.decimals$}");
    written.strip_suffix(".0").unwrap_or(&written).to_owned()
}

/// `1 step`, `3 steps`, `2 fixes`.
pub fn plural(count: u64, noun: &str) -> String {
    let ending = if noun.ends_with('x') || noun.ends_with("ch") { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { ending })
}

/// A mean count of things: `1 op`, `2.5 ops`.
pub fn counted(mean: f64, noun: &str) -> String {
    let count = count(mean);
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// An element of a tensor, with four figures at most: `-0.25`, `6.55e4`.
pub fn number(number: f64) -> String {
    let rounded: f64 = format!("{number:.3e}").parse().unwrap_or(number);
    if rounded == 0.0 || (1e-3..1e4).contains(&rounded.abs()) {
        format!("{rounded}")
    } else {
        format!("{rounded:e}")
    }
}

/// `min -2, max 3, mean 0.5, deviation 1.2; 2 NaN, 1 zero of 32`.
pub fn statistics(of: &Statistics) -> String {
    let zeros = if of.zeros == 1 { "zero" } else { "zeros" };
    let counts = [
        (of.nans, "NaN"),
        (of.positive_infs, "inf"),
        (of.negative_infs, "-inf"),
        (of.zeros, zeros),
    ];
    let present = counts.iter().filter(|(count, _)| *count > 0);
    let counts: Vec<_> = present.map(|(count, kind)| format!("{count} {kind}")).collect();
    let mut parts = Vec::new();
    if of.finite > 0 {
        let [minimum, maximum, mean, deviation] =
            [of.minimum, of.maximum, of.mean, of.deviation].map(number);
        parts.push(format!("min {minimum}, max {maximum}, mean {mean}, deviation {deviation}"));
    }
    if !counts.is_empty() {
        parts.push(format!("{} of {}", counts.join(", "), of.elements()));
    }
    if parts.is_empty() { "empty".to_owned() } else { parts.join("; ") }
}

/// What a kernel does, in one word.
pub fn kernel_kind(kind: KernelKind) -> &'static str {
    match kind {
        KernelKind::Compute => "compute",
        KernelKind::Communication => "communication",
        KernelKind::Copy => "copy",
        KernelKind::Fill => "fill",
        _ => "other",
    }
}

/// `once`, `12 times`.
pub(crate) fn times(mean: f64) -> String {
    if count(mean) == "1" { "once".to_owned() } else { counted(mean, "time") }
}

/// Some lines of a file, from `first` on: `model.py:12-15`.
pub fn lines(first: &crate::Place, last_line: u32) -> String {
    if last_line > first.line { format!("{first}-{last_line}") } else { first.to_string() }
}

/// A kernel's name without the parts of a C++ signature that only add noise.
pub fn kernel(name: &str) -> String {
    let noise = ["void ", "at::native::", "(anonymous namespace)::"];
    noise.iter().fold(name.to_owned(), |name, part| name.replace(part, ""))
}

/// `text` with nothing in it that a terminal would obey.
pub fn harmless(text: &str) -> String {
    text.replace(is_command, "\u{fffd}")
}

/// The same for source code, which keeps its line ends, its tabs and its byte columns.
pub(crate) fn harmless_source(text: &str) -> String {
    let mut clean = String::with_capacity(text.len());
    for character in text.chars() {
        if is_command(character) && !matches!(character, '\n' | '\t') {
            clean.extend(std::iter::repeat_n(' ', character.len_utf8()));
        } else {
            clean.push(character);
        }
    }
    clean
}

/// Control characters, and those that reorder or break the text around them.
pub fn is_command(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

fn scaled(mut amount: f64, base: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while amount >= 999.5 && unit + 1 < units.len() {
        amount /= base;
        unit += 1;
    }
    let decimals = usize::from(unit > 0 && amount < 99.95);
    format!("{amount:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_round_across_their_units() {
        assert_eq!([duration(12.0), duration(999_700.0)], ["12 ns", "1.0 ms"]);
        assert_eq!([bytes(245_760.0), bytes(0.0)], ["240 KiB", "0 B"]);
        assert_eq!([0.0, 0.0001, 0.004, 0.0999].map(percent), ["0%", "<0.1%", "0.4%", "10%"]);
        assert_eq!([0.0, 0.004, 0.5, 11.0, 120.4].map(count), ["0", "0.004", "0.5", "11", "120"]);
    }

    #[test]
    fn escapes_and_direction_marks_become_plain() {
        assert_eq!(harmless("a\x1b[2J\u{202e}\n"), "a\u{fffd}[2J\u{fffd}\u{fffd}");
        assert_eq!(harmless_source("\ta\u{9b}b\n"), "\ta  b\n");
    }
}
