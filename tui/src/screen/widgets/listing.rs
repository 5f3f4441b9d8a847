//! Source files with their syntax in colour.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use dltop_analysis::Place;
use dltop_loops::{Position, SourceOutline, Token};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};

use crate::screen::work::Derived;

/// The rest of a longer line is not drawn.
const MAX_LINE_BYTES: usize = 1024;

/// The files that have been shown. Each is uncoloured until another thread has parsed it.
#[derive(Default)]
pub struct Listings(HashMap<Arc<str>, Listing>);

pub struct Listing {
    text: Arc<str>,
    lines: Vec<Range<usize>>,
    syntax: Derived<(), Syntax>,
}

struct Syntax {
    tokens: Vec<(Range<usize>, Token)>,
    outline: SourceOutline,
}

impl Listings {
    /// Loads the listing of a place's file, if the trace holds its source.
    pub fn of(&mut self, place: &Place) -> Option<&Listing> {
        let text = place.source.as_ref()?;
        // Two recordings may hold two versions of one file.
        if self.0.get(&place.file).is_none_or(|known| known.text != *text) {
            self.0.insert(place.file.clone(), Listing::new(place.file.clone(), text.clone()));
        }
        self.0.get(&place.file)
    }

    /// The listing of a place's file, if [`Listings::of`] has loaded it.
    pub fn get(&self, place: &Place) -> Option<&Listing> {
        if place.source.is_some() { self.0.get(&place.file) } else { None }
    }

    pub fn poll(&mut self) -> bool {
        self.0.values_mut().map(|listing| listing.syntax.poll()).filter(|&is_new| is_new).count()
            > 0
    }

    pub fn is_busy(&self) -> bool {
        self.0.values().any(|listing| listing.syntax.is_busy())
    }
}

impl Listing {
    fn new(path: Arc<str>, text: Arc<str>) -> Self {
        let bytes = |line: &str| {
            let start = line.as_ptr().addr() - text.as_ptr().addr();
            start..start + line.trim_end().floor_char_boundary(MAX_LINE_BYTES)
        };
        let mut listing = Self {
            lines: text.lines().map(bytes).collect(),
            text: text.clone(),
            syntax: Derived::default(),
        };
        listing.syntax.want((), || {
            move || Syntax {
                tokens: dltop_loops::tokens(&path, &text),
                outline: SourceOutline::parse(&path, &text),
            }
        });
        listing
    }

    pub fn line_count(&self) -> u32 {
        self.lines.len() as u32
    }

    pub fn text(&self, number: u32) -> &str {
        &self.text[self.bytes(number)]
    }

    /// The last line of the loop that starts on a line.
    pub fn end_of_loop(&self, line: u32) -> Option<u32> {
        let loops = self.syntax.get()?.1.outline.loops_at(Position { line, column: 0 }, "");
        loops.iter().find(|found| found.line == line).map(|found| found.last_line)
    }

    /// A line without its first `indent` blanks, with the file's byte range `marked` underlined.
    pub fn line(
        &self,
        number: u32,
        indent: usize,
        marked: Option<Range<usize>>,
    ) -> Vec<Span<'static>> {
        let Range { start, end } = self.bytes(number);
        let blanks =
            self.text[start..end].bytes().take(indent).take_while(u8::is_ascii_whitespace).count();
        let tokens = self.syntax.get().map_or(&[][..], |(_, syntax)| &syntax.tokens);
        let tokens = &tokens[tokens.partition_point(|(bytes, _)| bytes.end <= start)..];
        let tokens = &tokens[..tokens.partition_point(|(bytes, _)| bytes.start < end)];
        let edges = tokens.iter().map(|(bytes, _)| bytes).chain(&marked);
        let mut cuts: Vec<_> =
            edges.flat_map(|bytes| [bytes.start, bytes.end]).chain([start + blanks, end]).collect();
        cuts.retain(|&cut| {
            (start + blanks..=end).contains(&cut) && self.text.is_char_boundary(cut)
        });
        cuts.sort_unstable();
        cuts.dedup();
        let span = |cut: &[usize]| {
            let token = tokens.iter().find(|(bytes, _)| bytes.contains(&cut[0]));
            let style = token.map_or(Style::new(), |&(_, token)| style(token));
            let is_marked = marked.as_ref().is_some_and(|bytes| bytes.contains(&cut[0]));
            let text = self.text[cut[0]..cut[1]].replace('\t', "    ");
            Span::styled(text, if is_marked { style.bold().underlined() } else { style })
        };
        cuts.windows(2).map(span).collect()
    }

    /// One line on its own, with no indent.
    pub fn statement(&self, number: u32) -> Line<'static> {
        self.line(number, usize::MAX, None).into()
    }

    fn bytes(&self, number: u32) -> Range<usize> {
        number.checked_sub(1).and_then(|at| self.lines.get(at as usize)).cloned().unwrap_or(0..0)
    }
}

fn style(token: Token) -> Style {
    match token {
        Token::Keyword => Style::new().fg(Color::Magenta),
        Token::Text => Style::new().fg(Color::Green),
        Token::Constant => Style::new().fg(Color::Cyan),
        Token::Comment => Style::new().dim(),
        Token::Definition => Style::new().bold(),
    }
}
