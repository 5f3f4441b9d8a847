//! The fingerprint by which GitHub follows an alert as its line moves.
//!
//! GitHub's upload action works it out from the file, and warns if a SARIF file has another. It is a
//! polynomial over the hundred UTF-16 units from the line's start on, without spaces and tabs.

const UNITS: usize = 100;
const BASE: u64 = 37;
const END_OF_FILE: u16 = 0xffff;

/// The hash of the line `line`, from 1, and which of the lines with that hash it is.
pub(crate) fn of(source: &str, line: u32) -> Option<String> {
    let mut units: Vec<u16> = source.replace([' ', '\t'], "").encode_utf16().collect();
    let ends = units.iter().enumerate().filter(|(_, unit)| **unit == u16::from(b'\n'));
    let starts: Vec<_> = [0].into_iter().chain(ends.map(|(at, _)| at + 1)).collect();
    units.push(END_OF_FILE);
    units.resize(units.len() + UNITS, 0);
    let hash = |&start: &usize| {
        let add = |hash: u64, &unit| hash.wrapping_mul(BASE).wrapping_add(u64::from(unit));
        units[start..start + UNITS].iter().fold(0, add)
    };
    let so_far = starts.get(..line as usize)?;
    let own = hash(so_far.last()?);
    Some(format!("{own:x}:{}", so_far.iter().filter(|start| hash(start) == own).count()))
}

#[cfg(test)]
mod tests {
    use super::of;

    /// The values are those that github/codeql-action tests its own implementation with.
    #[test]
    fn it_agrees_with_github() {
        assert_eq!(of("", 1).unwrap(), "c129715d7a2bc9a3:1");
        let hashes = [1, 2, 3, 4].map(|line| of(" a\nb\n  \t\tc\n d", line).unwrap());
        let expected =
            ["271789c17abda88f:1", "54703d4cd895b18:1", "180aee12dab6264:1", "a23a3dc5e078b07b:1"];
        assert_eq!(hashes, expected);
    }

    #[test]
    fn equal_stretches_are_numbered_and_a_missing_line_has_none() {
        let source = "x = f(x)\n".repeat(40);
        assert_eq!(of(&source, 3), of(&source, 1).map(|first| first.replace(":1", ":3")));
        assert_eq!([of(&source, 0), of(&source, 42)], [None, None]);
    }
}
