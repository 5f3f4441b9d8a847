//! A trace's text on the page: of bounded length, and with nothing that reorders its neighbours.

use dltop_analysis::text;
use maud::{Markup, html};

const MAX_NAME_CHARS: usize = 240;
const MAX_SENTENCE_CHARS: usize = 2000;
const MAX_BLOCK_LINES: usize = 200;

/// A name, a path, a cell or a line of code.
pub(super) fn name(text: &str) -> String {
    clipped(text, MAX_NAME_CHARS)
}

/// A sentence, with what it has between backticks as code.
pub(super) fn sentence(text: &str) -> Markup {
    let text = clipped(text, MAX_SENTENCE_CHARS);
    if text.matches('`').count() % 2 == 1 {
        return html! { (text) };
    }
    html! {
        @for (at, part) in text.split('`').enumerate() {
            @if at % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// Lines that keep their layout. Those that a diff adds and removes have their colours.
pub(super) fn block(text: &str) -> Markup {
    html! {
        pre.scrolls {
            @for line in text.lines().take(MAX_BLOCK_LINES) {
                span.added[line.starts_with('+')].removed[line.starts_with('-')] { (name(line)) "\n" }
            }
            @if text.lines().count() > MAX_BLOCK_LINES { "…" }
        }
    }
}

fn clipped(text: &str, max_chars: usize) -> String {
    let end = text.char_indices().nth(max_chars).map_or(text.len(), |(at, _)| at);
    let is_obeyed = |character| character != '\t' && text::is_command(character);
    text[..end].replace(is_obeyed, "\u{fffd}") + if end < text.len() { "…" } else { "" }
}
