//! The switches of the runtime's mechanisms.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

const VARIABLE: &str = "DLTOP_OPTIMIZE";

/// A way in which the runtime removes waste. None changes a result beyond rounding.
///
/// All are on, unless `DLTOP_OPTIMIZE` is `none` or lists those to keep: `DLTOP_OPTIMIZE=pool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mechanism {
    /// The operation cache returns the earlier result of an op that repeats.
    Cache,
    /// The workspace pool keeps freed memory for the next tensor of that size.
    Pool,
}

const NAMES: [(&str, Mechanism); 2] = [("cache", Mechanism::Cache), ("pool", Mechanism::Pool)];

static SWITCHES: LazyLock<AtomicU8> = LazyLock::new(|| {
    let setting = std::env::var_os(VARIABLE).unwrap_or_default();
    AtomicU8::new(parse(&setting.to_string_lossy()).unwrap_or_else(|word| {
        let known = NAMES.map(|(name, _)| name).join(", ");
        let _ = writeln!(
            std::io::stderr(),
            "dltop: ignoring {VARIABLE}: {word:?} is not one of all, none, {known}"
        );
        u8::MAX
    }))
});

impl Mechanism {
    /// Whether it is switched on.
    pub fn is_on(self) -> bool {
        SWITCHES.load(Ordering::Relaxed) & self.bit() != 0
    }

    /// Switches it on or off for the whole process, at any time.
    pub fn set(self, on: bool) {
        if on {
            SWITCHES.fetch_or(self.bit(), Ordering::Relaxed);
        } else {
            SWITCHES.fetch_and(!self.bit(), Ordering::Relaxed);
        }
    }

    fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// The switches that a setting turns on, or the word in it that means nothing.
fn parse(setting: &str) -> Result<u8, String> {
    if setting.trim().is_empty() {
        return Ok(u8::MAX);
    }
    setting.split(',').try_fold(0, |switches, word| {
        match word.trim().to_ascii_lowercase().as_str() {
            "all" => Ok(u8::MAX),
            "none" | "" => Ok(switches),
            name => match NAMES.iter().find(|(known, _)| *known == name) {
                Some((_, mechanism)) => Ok(switches | mechanism.bit()),
                None => Err(word.trim().to_owned()),
            },
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_reads_as_people_type_it() {
        assert_eq!(parse(""), Ok(u8::MAX));
        assert_eq!(parse("NONE"), Ok(0));
        assert_eq!(parse(" pool, "), Ok(Mechanism::Pool.bit()));
        assert_eq!(parse("cache,pol"), Err("pol".to_owned()));
    }
}
