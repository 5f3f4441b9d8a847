//! What of Dynamo's messages and stacks goes into a trace.

use dltop_trace::{Compilation, CompiledLines, GraphBreak, Owner, RegionCall, secrets};

use crate::stack::{Node, Stack};

const MAX_TEXT_BYTES: usize = 240;

/// A record about `torch.compile`, with the stack whose number the sink fills in.
#[derive(Clone)]
#[allow(missing_docs, reason = "the records document themselves")]
pub enum CompilerEvent {
    Compilation(&'static Stack, Compilation),
    Lines(&'static Stack, CompiledLines),
    GraphBreak(&'static Stack, GraphBreak),
    Call(&'static Stack, RegionCall),
}

/// The frames that have called the function which Dynamo is compiling.
pub fn callers<'a>(nodes: &'a [&'static Node]) -> &'a [&'static Node] {
    let is_dynamos = |node: &&Node| node.stack.file.path_in_torch == "/_dynamo/convert_frame.py";
    &nodes[..nodes.iter().position(is_dynamos).unwrap_or(nodes.len())]
}

/// The frames up to the call that entered compiled code. After a graph break, one region calls the next.
pub fn entering<'a>(nodes: &'a [&'static Node]) -> &'a [&'static Node] {
    let is_dynamos = |node: &&Node| node.stack.file.path_in_torch.starts_with("/_dynamo/");
    // `torch.compiler.disable` has a wrapper there too, which only newer versions name otherwise.
    let is_wrapper =
        |node: &&Node| is_dynamos(node) && node.stack.place.function == "compile_wrapper";
    let end = nodes.iter().position(is_wrapper).or_else(|| nodes.iter().position(is_dynamos));
    let nodes = &nodes[..end.unwrap_or(nodes.len())];
    &nodes[..nodes.iter().rposition(|node| node.owner != Owner::Framework).map_or(0, |at| at + 1)]
}

/// A guard that failed, without its version, and without the comment that quotes the source.
pub fn guard_text(message: &str) -> String {
    let is_version = |text: &str| text.bytes().all(|it| it.is_ascii_digit() || b"/!".contains(&it));
    let guard = message.split_once(": ").filter(|it| is_version(it.0)).map_or(message, |it| it.1);
    let guard = without_strings(guard.lines().next().unwrap_or_default());
    finish(guard.split(" # ").next().unwrap_or_default())
}

/// The reason for a graph break, without its hints and without the objects that it describes.
pub fn reason_text(message: &str) -> String {
    let mut lines = message.lines().map(str::trim);
    let heading = lines.next().unwrap_or_default();
    // Torch 2.4 puts some reasons in quotes as a whole.
    let heading =
        heading.strip_prefix('\'').and_then(|it| it.strip_suffix('\'')).unwrap_or(heading);
    let reason = match lines.next().and_then(|line| line.strip_prefix("Explanation: ")) {
        Some(explanation) => {
            format!("{heading}: {}", explanation.split(". ").next().unwrap_or_default())
        }
        None => heading.to_owned(),
    };
    finish(without_strings(&reason).trim_end_matches('.'))
}

fn finish(text: &str) -> String {
    let mut text = secrets::mask_source(text.trim()).unwrap_or_else(|| text.trim().to_owned());
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}

/// A string that a program passes may be a prompt or a key. Those that name a variable stay.
fn without_strings(text: &str) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(at) = rest.find(['\'', '"']) {
        let (quote, inside) = (&rest[at..=at], &rest[at + 1..]);
        kept += &rest[..at];
        let last_word = kept.rsplit(|it: char| !it.is_alphanumeric()).next().unwrap_or_default();
        let is_apostrophe = !["", "b"].contains(&last_word);
        let is_subscript = kept.strip_suffix('[').is_some_and(|before| {
            before.ends_with(|it: char| it.is_alphanumeric() || "_])".contains(it))
        });
        let length = if kept.ends_with("tensor ") {
            // As in `tensor 'L['x']' size mismatch`.
            inside.find("' ")
        } else {
            end_of_string(inside, quote)
        };
        let is_name = is_subscript || kept.ends_with("tensor ") || kept.ends_with("<class ");
        kept += quote;
        rest = match length {
            _ if is_apostrophe => inside,
            Some(length) => {
                kept.extend([if is_name { &inside[..length] } else { "…" }, quote]);
                &inside[length + 1..]
            }
            None => "…",
        };
    }
    kept + rest
}

fn end_of_string(inside: &str, quote: &str) -> Option<usize> {
    let mut is_escaped = false;
    inside.bytes().position(|byte| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && byte == b'\\';
        !was_escaped && quote.as_bytes() == [byte]
    })
}

/// Whether Inductor has written a file. Its cache may be anywhere, and names each for a hash.
pub fn is_inductors(path: &str) -> bool {
    let mut parts = path.rsplit('/');
    let hash = parts.next().and_then(|name| name.strip_prefix('c')?.strip_suffix(".py"));
    let is_a_hash =
        |hash: &&str| hash.len() == 51 && hash.bytes().all(|it| it.is_ascii_alphanumeric());
    path.contains("/torchinductor_")
        || hash.filter(is_a_hash).is_some_and(|hash| parts.next() == Some(&hash[..2]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_keeps_its_names_and_loses_strings_and_source() {
        for (message, text) in [
            ("0/1: len(h) == 2    # return h[-1]  # a.py:8 in f\nUser stack", "len(h) == 2"),
            ("2/0: batch['key'] == 'it\\'s # mine'   # x", "batch['key'] == '…'"),
            ("L['names'] == ['a', \"b'\", b'c']", "L['names'] == ['…', \"…\", b'…']"),
            ("0/0: prompt == 'one\ntwo'", "prompt == '…"),
            ("tensor 'L['x']' rank mismatch", "tensor 'L['x']' rank mismatch"),
            ("GLOBAL_STATE changed: grad_mode ", "GLOBAL_STATE changed: grad_mode"),
            ("1/1: check(v, 1), type=<class 'float'>  # f", "check(v, 1), type=<class 'float'>"),
        ] {
            assert_eq!(guard_text(message), text);
        }
        assert!(guard_text(&"é".repeat(500)).len() <= MAX_TEXT_BYTES + '…'.len_utf8());
    }

    #[test]
    fn a_reason_is_one_sentence() {
        for (message, text) in [
            ("Bad call\n  Explanation: It can't be. More.\n  Hint: no", "Bad call: It can't be"),
            ("'skip function f in file a.py'", "skip function f in file a.py"),
            ("call ConstantVariable(str: 'mine')\n\nfrom", "call ConstantVariable(str: '…')"),
        ] {
            assert_eq!(reason_text(message), text);
        }
    }
}
