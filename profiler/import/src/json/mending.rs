//! Guesses where keys and strings end when their writer did not escape or close them.

use super::ParseError;

const MAX_KEY_BYTES: usize = 64;
/// How far to look past a quote to decide whether it ends the string.
const LOOKAHEAD: usize = 256;

/// The length of the key that `rest` starts with. Either of its quotes may be missing.
pub(super) fn key_length(rest: &[u8]) -> Result<usize, ParseError> {
    let ends = |byte: &u8| b"\":{}[],".contains(byte) || byte.is_ascii_control();
    match rest.iter().take(MAX_KEY_BYTES).position(ends) {
        Some(length @ 1..) if matches!(rest[length], b'"' | b':') => Ok(length),
        None if rest.len() < MAX_KEY_BYTES => Err(ParseError::Short),
        _ => Err(ParseError::Invalid),
    }
}

/// The length of the string that `rest` starts with: up to the first quote that valid JSON follows.
pub(super) fn string_length(rest: &[u8], in_array: bool) -> Result<usize, ParseError> {
    let closes = |&at: &usize| {
        let after = rest[at + 1..rest.len().min(at + LOOKAHEAD)].trim_ascii_start();
        // A Windows path may end in a backslash.
        let is_escaped = rest[..at].ends_with(b"\\") && !rest[..at].ends_with(b"\\\\");
        match after {
            [b',', next @ ..] if !in_array => starts_with_key(next.trim_ascii_start()),
            [b',', ..] => !is_escaped,
            [b'}' | b']', next @ ..] => {
                (after[0] == b']') == in_array
                    && next.trim_ascii_start().first().is_none_or(|byte| b",{}]".contains(byte))
            }
            [b'"', ..] => !in_array && !is_escaped && starts_with_key(after),
            _ => false,
        }
    };
    // People name ranges with JSON, whose own quotes are followed by keys.
    let mut open_objects = 0_usize;
    let mut is_outer_quote = |at: usize| {
        match rest[at] {
            b'{' if rest.get(at + 1) == Some(&b'"') => open_objects += 1,
            b'}' => open_objects = open_objects.saturating_sub(1),
            _ => {}
        }
        rest[at] == b'"' && open_objects == 0
    };
    let marks = memchr::memchr3_iter(b'"', b'{', b'}', rest);
    marks.filter(|&at| is_outer_quote(at)).find(closes).ok_or(ParseError::Short)
}

fn starts_with_key(text: &[u8]) -> bool {
    let (name, is_quoted) = text.strip_prefix(b"\"").map_or((text, false), |name| (name, true));
    key_length(name).is_ok_and(|length| match &name[length..] {
        [b'"', after @ ..] => {
            after.trim_ascii_start().starts_with(b":") && name[length - 1] != b'\\'
        }
        _ => is_quoted,
    })
}
