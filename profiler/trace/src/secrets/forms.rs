//! Credentials that are recognised by their format, whatever name they are given.

use std::ops::Range;

/// The prefixes of well-known services' tokens, and the minimum length of the rest.
const PREFIXES: [(&str, usize); 17] = [
    ("hf_", 30),
    ("sk-", 20),
    ("ghp_", 30),
    ("gho_", 30),
    ("ghs_", 30),
    ("ghu_", 30),
    ("github_pat_", 30),
    ("glpat-", 20),
    ("xoxb-", 20),
    ("xoxp-", 20),
    ("AKIA", 16),
    ("ASIA", 16),
    ("AIza", 35),
    ("eyJ", 17),
    ("gsk_", 30),
    ("nvapi-", 30),
    ("wandb_v1_", 30),
];

/// Whoever has one of these addresses can post to it.
const WEBHOOKS: [&str; 2] = ["hooks.slack.com/services/", "discord.com/api/webhooks/"];
const MAX_PREFIX_BYTES: usize = 4096;
const MAX_KEY_BYTES: usize = 16 << 10;

/// Adds the credentials that start at, or are announced by, the word at `word`.
pub(super) fn find(text: &str, word: Range<usize>, found: &mut Vec<Range<usize>>) {
    let (name, rest) = (&text[word.clone()], &text[word.end..]);
    if is_known_token(name) {
        // A JSON web token continues after its dots.
        found.push(
            word.start..word.end + prefix_while(rest, |it| is_word_byte(it) || it == b'.').len(),
        );
    } else if let Some(url) = rest.strip_prefix("://") {
        let start = word.end + 3;
        found.extend(secret_in_url(name, url).map(|it| start + it.start..start + it.end));
    } else if let ("Bearer" | "login", Some(after)) = (name, rest.strip_prefix(' ')) {
        let value = prefix_while(after, |it| is_word_byte(it) || b"+/=.~".contains(&it));
        if value.len() >= 16 && value.contains(|it: char| it.is_ascii_digit()) {
            found.push(word.end + 1..word.end + 1 + value.len());
        }
    } else if name.starts_with("KEY-----") && is_after_begin_private(&text[..word.start]) {
        private_key(text, word.start + "KEY-----".len(), found);
    }
}

pub(super) fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

/// The longest prefix of `text` whose bytes are all `wanted`, up to a maximum length.
pub(super) fn prefix_while(text: &str, wanted: impl Fn(u8) -> bool) -> &str {
    let length = text.bytes().take(MAX_PREFIX_BYTES).take_while(|&byte| wanted(byte)).count();
    &text[..text.floor_char_boundary(length)]
}

fn is_known_token(word: &str) -> bool {
    let fits = |&(prefix, length): &(&str, usize)| {
        word.strip_prefix(prefix).is_some_and(|rest| {
            // A long name in code has more underscores.
            rest.len() >= length
                && rest.matches('_').count() <= rest.len() / 20
                && rest.contains(|it: char| it.is_ascii_uppercase() || it.is_ascii_digit())
        })
    };
    word.len() >= 20 && PREFIXES.iter().any(fits)
}

/// The password, or the token that stands for a user, in what follows `scheme://`.
fn secret_in_url(scheme: &str, rest: &str) -> Option<Range<usize>> {
    let url = prefix_while(rest, |it| !it.is_ascii_whitespace() && !b"\"'`".contains(&it));
    if let Some(hook) = WEBHOOKS.iter().find(|hook| url.starts_with(**hook)) {
        return Some(hook.len()..url.len());
    }
    let host_end = url.find('/').unwrap_or(url.len());
    let user = &url[..url[..host_end].rfind('@').or_else(|| url.find('@'))?];
    let is_port = |text: &str| text.split('/').next().is_some_and(|it| it.parse::<u16>().is_ok());
    let secret = match user.split_once(':') {
        Some((name, password))
            if name.contains('/') || user.len() > host_end && is_port(password) =>
        {
            return None;
        }
        Some((_, password)) => password,
        None if scheme.starts_with("http") && user.len() >= 12 && !user.contains('/') => user,
        None => return None,
    };
    (!secret.is_empty() && !secret.starts_with(['{', '$']))
        .then(|| user.len() - secret.len()..user.len())
}

fn is_after_begin_private(before: &str) -> bool {
    let near = &before[before.ceil_char_boundary(before.len().saturating_sub(32))..];
    near.ends_with("PRIVATE ") && near.rfind("BEGIN ") > near.rfind("END ")
}

/// The lines of base 64 from `start` up to the end of a PEM block.
fn private_key(text: &str, start: usize, found: &mut Vec<Range<usize>>) {
    let window = &text[start..text.floor_char_boundary(start + MAX_KEY_BYTES)];
    let Some((block, _)) = window.split_once("-----") else { return };
    let mut at = start;
    for line in block.as_bytes().split(|it| !it.is_ascii_alphanumeric() && !b"+/=".contains(it)) {
        // The first letter may be that of a `\n`.
        let escape = usize::from(text.as_bytes()[at - 1] == b'\\');
        if line.len() >= 4 {
            found.push(at + escape..at + line.len());
        }
        at += line.len() + 1;
    }
}
