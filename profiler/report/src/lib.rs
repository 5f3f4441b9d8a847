//! Presents an analysis: as text for people, as JSON for programs, and as the verdict of a CI gate.

mod finding;
mod gate;
pub mod json;
pub mod text;

pub use finding::finding;
pub use gate::{Budget, Measure, Reading, Verdict, judge};

/// How text is laid out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Style {
    /// Whether to colour it with ANSI escapes.
    pub colour: bool,
    /// The columns to fit source lines and sentences into.
    pub width: usize,
    /// Whether to give an installed library's files from the library's folder on.
    pub short_paths: bool,
}

impl Default for Style {
    fn default() -> Self {
        Self { colour: false, width: 120, short_paths: false }
    }
}

/// Breaks a sentence into lines of `width` columns, between words.
pub fn wrap(sentence: &str, width: usize) -> Vec<String> {
    use unicode_width::UnicodeWidthStr;
    let mut lines: Vec<String> = Vec::new();
    for word in sentence.split(' ') {
        match lines.last_mut() {
            Some(line) if line.width() + 1 + word.width() <= width => line.extend([" ", word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}
