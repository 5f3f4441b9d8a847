//! Keeps a stray escape sequence in a program's output from swallowing the lines after it.

/// ASCII's CAN, which ends any sequence.
const CANCEL: &[u8] = b"\x18";

/// Passes `bytes` to a terminal's parser, cancelling any escape sequence at the end of its line.
pub fn feed(bytes: &[u8], line_end: &[u8], mut parse: impl FnMut(&[u8])) {
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        match line.strip_suffix(b"\n") {
            Some(text) => [text, CANCEL, line_end].into_iter().for_each(&mut parse),
            None => parse(line),
        }
    }
}
