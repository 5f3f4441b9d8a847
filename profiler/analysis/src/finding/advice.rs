//! A finding in words.

use super::Place;

/// A finding in words. [`Finding::advice`](super::Finding::advice) makes it when a format asks.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Advice {
    /// What happens, in one clause.
    pub title: String,
    /// What to say at the first site.
    pub label: String,
    /// What to do, in a few words.
    pub hint: String,
    /// What to do, in one sentence.
    pub suggestion: String,
    /// Other lines that explain it, with what to say at each.
    pub marks: Vec<(Place, String)>,
    /// What it rests on and assumes, each under a heading of one word.
    pub notes: Vec<(&'static str, String)>,
}

impl Advice {
    pub(crate) fn new(title: impl Into<String>, label: impl Into<String>) -> Self {
        Self { title: title.into(), label: label.into(), ..Self::default() }
    }

    pub(crate) fn help(self, hint: impl Into<String>, suggestion: impl Into<String>) -> Self {
        Self { hint: hint.into(), suggestion: suggestion.into(), ..self }
    }

    /// Labels another line, if there is one.
    pub(crate) fn mark<'a>(mut self, place: impl Into<Option<&'a Place>>, label: &str) -> Self {
        if let Some(place) = place.into() {
            self.marks.push((place.clone(), label.to_owned()));
        }
        self
    }

    pub(crate) fn note(mut self, heading: &'static str, sentence: impl Into<String>) -> Self {
        self.notes.push((heading, sentence.into()));
        self
    }

    pub(crate) fn note_if(self, applies: bool, heading: &'static str, sentence: &str) -> Self {
        if applies { self.note(heading, sentence) } else { self }
    }
}
