//! Numbers and text from the values that a [`Cursor`](super::Cursor) gives.

use std::borrow::Cow;

use super::Cursor;

pub(crate) fn unsigned(token: &[u8]) -> Option<u64> {
    // A trace that has been through a data frame has floats for ids.
    let token = token.strip_suffix(b".0").unwrap_or(token);
    let digit = |sum: u64, byte: &u8| {
        byte.is_ascii_digit().then(|| sum.checked_mul(10)?.checked_add((byte - b'0').into()))?
    };
    if token.is_empty() { None } else { token.iter().try_fold(0, digit) }
}

pub(crate) fn signed(token: &[u8]) -> Option<i64> {
    match token {
        [b'-', digits @ ..] => 0_i64.checked_sub_unsigned(unsigned(digits)?),
        _ => unsigned(token)?.try_into().ok(),
    }
}

/// Microseconds as whole nanoseconds. An `f64` would round a time since 1970 to 250 ns.
pub(crate) fn nanoseconds(token: &[u8]) -> Option<i64> {
    let exact = || {
        let point = token.iter().rposition(|&byte| byte == b'.').unwrap_or(token.len());
        let fraction = token.get(point + 1..).unwrap_or_default();
        let digit = |place: usize| fraction.get(place).map_or(0, |byte| u64::from(byte - b'0'));
        if !fraction.iter().all(u8::is_ascii_digit) {
            return None;
        }
        let part = digit(0) * 100 + digit(1) * 10 + digit(2) + u64::from(digit(3) >= 5);
        unsigned(&token[..point])?.checked_mul(1000)?.checked_add(part)?.try_into().ok()
    };
    exact().or_else(|| {
        let time = str::from_utf8(token).ok()?.trim().parse::<f64>().ok()? * 1000.0;
        (time.abs() < i64::MAX as f64).then(|| time.round() as i64)
    })
}

/// A string's text. An invalid escape means that the writer escaped nothing, so that string is kept
/// as it is.
pub(crate) fn text(token: &[u8]) -> Cow<'_, str> {
    let written = String::from_utf8_lossy(token);
    if !written.contains('\\') {
        return written;
    }
    serde_json::from_str(&format!("\"{written}\"")).map_or(written, Cow::Owned)
}

/// The items of an array, or none if it is something else.
pub(crate) fn items(token: &[u8]) -> Vec<&[u8]> {
    let mut items = Vec::new();
    let read = Cursor::new(token, 0).array(|cursor| cursor.value().map(|item| items.push(item)));
    if read.is_ok() { items } else { Vec::new() }
}

/// The value of a key in an object, which may be broken after it.
pub(crate) fn member<'a>(token: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    let mut found = None;
    let _ = Cursor::new(token, 0).object(|cursor, key| {
        let value = cursor.value()?;
        found = found.or((key == wanted.as_bytes()).then_some(value));
        Ok(())
    });
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_every_nanosecond() {
        for (written, expected) in [
            ("1610366728676549.001", Some(1_610_366_728_676_549_001)),
            ("0.27071102982897904", Some(271)),
            ("7", Some(7000)),
            ("1.5e3", Some(1_500_000)),
            ("-1", Some(-1000)),
            ("inf", None),
            ("NaN", None),
            ("", None),
            ("99999999999999999999", None),
        ] {
            assert_eq!(nanoseconds(written.as_bytes()), expected, "{written}");
        }
    }

    #[test]
    fn a_windows_path_keeps_its_backslashes() {
        assert_eq!(text(br"C:\Users\new\train.py"), r"C:\Users\new\train.py");
        assert_eq!(text(br#"a\"b\\c\u00e9"#), "a\"b\\c\u{e9}");
        assert_eq!(text(b"a\xffb"), "a\u{fffd}b");
    }
}
