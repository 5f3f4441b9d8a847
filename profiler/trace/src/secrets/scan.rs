//! Finds the values that are given to credentials' names, in Python, Rust, JSON or a shell's text.
//!
//! It uses no parser, since a line of shell may be inside a Python string. It looks only a short
//! way past each name, so it runs in linear time.

use std::ops::Range;

use super::forms::{self, is_word_byte, prefix_while};
use super::names::{self, Name};

/// How far a value may lie from its name, and how long a quoted one may be.
const MAX_GAP: usize = 160;
const MAX_LITERAL: usize = 16 << 10;
const QUOTES: [char; 2] = ['"', '\''];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Context {
    Source,
    /// One word of a command line, which may be a whole script.
    Command,
}

/// The credentials in `text`, in order and not overlapping.
pub(super) fn find(text: &str, context: Context) -> Vec<Range<usize>> {
    let mut scan = Scan { text, context, found: Vec::new() };
    let (bytes, mut at) = (text.as_bytes(), 0);
    while let Some(skipped) = bytes[at..].iter().position(|&byte| is_word_byte(byte)) {
        let start = at + skipped;
        at = start + bytes[start..].iter().take_while(|&&byte| is_word_byte(byte)).count();
        let known = scan.found.len();
        forms::find(text, start..at, &mut scan.found);
        if scan.found.len() == known {
            scan.after_name(start..at);
        }
        at = at.max(scan.found.last().map_or(0, |range| range.end));
    }
    scan.found
}

struct Scan<'a> {
    text: &'a str,
    context: Context,
    found: Vec<Range<usize>>,
}

impl<'a> Scan<'a> {
    fn after_name(&mut self, word: Range<usize>) -> Option<()> {
        let spelling = &self.text[word.clone()];
        let after = &self.text[word.end..];
        let is_quoted = after.starts_with(QUOTES);
        let is_flag = spelling.starts_with("--");
        if ["login", "HTTPBasicAuth", "HTTPDigestAuth"].contains(&spelling) {
            let arguments = after.strip_prefix('(')?;
            if !lookahead(arguments).split(')').next()?.contains(',') {
                return self.literals(Name::Token, arguments, false);
            }
            let (_, password) = arguments.split_once(',')?;
            return self.literals(Name::Certain, password, false);
        }
        // IPython makes a call of `%env NAME value`.
        if self.text[..word.start].ends_with("env', '")
            && let Some(rest) = after.strip_prefix(' ').filter(|rest| !rest.starts_with('='))
        {
            let value = prefix_while(rest, |it| !b"'\n".contains(&it));
            let is_secret = Name::of(spelling)?.should_mask(value, self.context);
            return (is_secret && !is_placeholder(value)).then(|| self.add(value));
        }
        let operator = after[usize::from(is_quoted)..].trim_start_matches([']', ' ']);
        if !operator.starts_with(['=', ':']) && !is_flag && !is_quoted {
            return None;
        }
        let name = Name::of(spelling)?;
        let is_constant = !spelling.contains(|it: char| it.is_ascii_lowercase());
        if is_quoted && let Some(value) = operator.strip_prefix(',') {
            // A variable's default, the next item of a command, or an option's default.
            let callee = self.text[..word.start].trim_end_matches(['"', '\'', '(', ' ', '\n']);
            let has_default = name == Name::Certain
                && ["DEFINE_string", "get", "setdefault"].iter().any(|it| callee.ends_with(it));
            if !(is_flag || is_constant || has_default) {
                return None;
            }
            let call = lookahead(value).split(')').next()?;
            let default = call.find("default=").map(|at| &value[at + "default=".len()..]);
            return self.literals(name, default.unwrap_or(value), false);
        }
        let value = match operator.strip_prefix(':') {
            Some(rest) if !is_quoted => annotated(rest).unwrap_or(rest),
            Some(rest) => rest,
            None if operator.starts_with('=') => operator.trim_start_matches(['=', '>']),
            None if is_flag && after.starts_with(' ') && !operator.starts_with('-') => operator,
            None => return None,
        };
        // `user, password = a, b` gives several values.
        let is_list = operator.starts_with('=') && after.starts_with(' ');
        self.literals(name, value, is_list)
            .or_else(|| self.unquoted(name, word, value))
            .or_else(|| self.in_expression(name, value))
    }

    /// Masks the quoted values that `text` starts with. `None` if it starts with none.
    fn literals(&mut self, name: Name, text: &'a str, is_list: bool) -> Option<()> {
        let mut text = text.trim_start_matches(' ');
        text = text.strip_prefix("\\\n").map_or(text, str::trim_start);
        // In `input("Password: ")`, the quote after the name ends a string and starts none.
        if let Some(after) =
            open_quote(&self.text[..self.offset(text)]).and_then(|it| text.strip_prefix(it))
        {
            text = after.trim_start_matches(' ').strip_prefix('+').unwrap_or(&after[..0]);
        }
        let is_bracketed = text.starts_with(['(', '[']);
        let is_separator = |it: char| match it {
            ' ' | '+' => true,
            ',' => is_list || is_bracketed,
            _ => is_bracketed && it.is_ascii_whitespace(),
        };
        let mut next =
            Some(literal(text[usize::from(is_bracketed)..].trim_start_matches(is_separator))?);
        while let Some((contents, rest)) = next {
            if name.should_mask(contents, self.context) && !is_placeholder(contents) {
                self.add(contents);
            }
            let line = lookahead(rest).split('\n').next().filter(|line| line.starts_with(" if "));
            let otherwise = line.and_then(|line| Some(line.find(" else ")? + " else ".len()));
            next = literal(rest[otherwise.unwrap_or(0)..].trim_start_matches(is_separator));
        }
        Some(())
    }

    /// Masks a value with no quotes, unless it is code.
    fn unquoted(&mut self, name: Name, word: Range<usize>, text: &'a str) -> Option<()> {
        let spelling = &self.text[word.clone()];
        let text = text.trim_start_matches(' ');
        let has_spaces = spelling.eq_ignore_ascii_case("authorization");
        let value = prefix_while(text, |it| {
            (!it.is_ascii_whitespace() || it == b' ' && has_spaces)
                && !b"\"'`&;,()[]\\".contains(&it)
        });
        let is_expression = text[value.len()..].starts_with(['(', '[']);
        let is_adjacent = self.offset(text) == word.end + 1;
        let is_setting =
            spelling.starts_with("--") || is_adjacent && self.text[word.end..].starts_with('=');
        let is_text = self.context == Context::Command || is_in_text(&self.text[..word.start]);
        // Documentation shows calls, as in `f(token=token)`.
        let is_keyword_argument = self.context == Context::Source
            && !spelling.starts_with("--")
            && spelling.contains(|it: char| it.is_ascii_lowercase())
            && !self.text[..word.start].ends_with(['?', '&', ';']);
        let is_random = value.len() >= 12 && !value.contains(['.', '_']) && !names::is_plain(value);
        // A line of YAML, unlike an annotation, has a value that is no name of a type.
        let is_yaml = name == Name::Certain
            && self.text[word.end..].starts_with(": ")
            && text[value.len()..].starts_with('\n')
            && value.len() >= 6
            && value.contains(|it: char| it.is_ascii_digit() || "!@#%-".contains(it));
        let is_secret = (is_text || is_yaml)
            && (is_setting && !is_keyword_argument
                || is_random
                || is_yaml
                || has_spaces && self.context == Context::Command)
            && !is_expression
            && !is_placeholder(value)
            && name.should_mask(value, self.context);
        is_secret.then(|| self.add(value))
    }

    /// Masks a default after `or`, or a literal that a call wraps.
    fn in_expression(&mut self, name: Name, text: &'a str) -> Option<()> {
        let line = lookahead(text).split(['\n', ';', '#']).next()?;
        if let Some(at) = line.find(" or ") {
            return self.literals(name, &text[at + " or ".len()..], false);
        }
        let callee = prefix_while(text.trim_start_matches(' '), |it| {
            is_word_byte(it) || b".:".contains(&it)
        });
        let arguments = text.trim_start_matches(' ')[callee.len()..].strip_prefix('(')?;
        if let Some(default) = arguments.trim_start().strip_prefix("default=") {
            return self.literals(name, default, false);
        }
        let (contents, _) = literal(arguments)?;
        let is_variable = contents.bytes().all(|it| it.is_ascii_uppercase() || it == b'_');
        (name == Name::Certain
            && !is_variable
            && Name::Possible.should_mask(contents, Context::Source))
        .then(|| self.add(contents))
    }

    fn add(&mut self, value: &str) {
        let start = self.offset(value);
        self.found.push(start..start + value.len());
    }

    fn offset(&self, part: &str) -> usize {
        part.as_ptr().addr() - self.text.as_ptr().addr()
    }
}

fn lookahead(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_GAP)]
}

/// What follows the `=` of `: type = value`, or of `:=`.
fn annotated(text: &str) -> Option<&str> {
    let annotation =
        prefix_while(lookahead(text), |it| is_word_byte(it) || b" .|&[]<>'".contains(&it));
    let holds_string = annotation.matches('\'').count() >= 2;
    if holds_string { None } else { text[annotation.len()..].strip_prefix('=') }
}

/// The contents of the string literal that `text` starts with, and what follows it.
fn literal(text: &str) -> Option<(&str, &str)> {
    let prefix = prefix_while(text, |it| b"rbufRBUF#".contains(&it));
    let text =
        Some(&text[prefix.len()..]).filter(|it| prefix.len() <= 3 && it.starts_with(QUOTES))?;
    let is_triple = text.starts_with("\"\"\"") || text.starts_with("'''");
    let (quote, rest) = text.split_at(if is_triple { 3 } else { 1 });
    let (bytes, mut at) = (rest.as_bytes(), 0);
    while at < MAX_LITERAL && !bytes.get(at..)?.starts_with(quote.as_bytes()) {
        at += match bytes.get(at)? {
            b'\n' if !is_triple => return None,
            b'\\' => 2,
            _ => 1,
        };
    }
    let (contents, after) = rest.split_at_checked(at)?;
    // What an f-string computes is code.
    let is_computed = prefix.contains(['f', 'F']) && contents.contains('{');
    Some((if is_computed { &contents[..0] } else { contents }, after.strip_prefix(quote)?))
}

/// Whether `value` is a placeholder for a value that is kept elsewhere.
fn is_placeholder(value: &str) -> bool {
    let is_variable = value
        .strip_prefix('$')
        .is_some_and(|name| name.bytes().all(|it| it.is_ascii_uppercase() || b"_{}".contains(&it)));
    is_variable
        || value.starts_with('{') && value.ends_with('}')
        || ["None", "True", "False", "%s"].contains(&value)
}

/// If `before` ends inside a one-line string, that string's quote character.
fn open_quote(before: &str) -> Option<char> {
    let start = before.ceil_char_boundary(before.len().saturating_sub(MAX_GAP * 4));
    let line = match before[start..].rsplit_once('\n') {
        Some((_, line)) => line,
        None if start == 0 => before,
        None => return None,
    };
    if line.contains("\"\"\"") || line.contains("'''") {
        return None;
    }
    let (mut open, mut previous) = (None, ' ');
    for character in line.chars() {
        let is_apostrophe = character == '\'' && previous.is_alphanumeric() && previous != 'f';
        open = match open {
            Some(quote) if quote == character && previous != '\\' => None,
            None if QUOTES.contains(&character) && !is_apostrophe => Some(character),
            open => open,
        };
        previous = character;
    }
    open
}

/// Whether the end of `before` is inside a string or a comment, as far as its own line shows.
fn is_in_text(before: &str) -> bool {
    let tail = &before[before.ceil_char_boundary(before.len().saturating_sub(MAX_GAP * 4))..];
    let line = tail.rsplit('\n').next().unwrap_or_default();
    QUOTES.iter().any(|&quote| line.matches(quote).count() % 2 == 1)
        || ["#", "//", "export ", "python "].iter().any(|sign| line.contains(sign))
}
