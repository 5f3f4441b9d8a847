//! Decodes a code object's `co_linetable`, as CPython's `InternalDocs/code_objects.md` describes it.
//!
//! CPython's own functions for that need the object alive, which a sampler cannot ensure. This works
//! on a copy, and takes any bytes.

/// The source of an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// The line, from 1.
    pub line: u32,
    /// The column at which the expression starts, from 1; 0 when unknown.
    pub column: u32,
    /// The column just past it; 0 when unknown or on a later line.
    pub end_column: u32,
}

/// The spans of a code object's instructions, each with the offset just past its last one.
pub struct LineTable(Vec<(i64, Span)>);

impl LineTable {
    /// Reads Python 3.10's table, which has pairs of a length and a change of line.
    pub fn of_lines(bytes: &[u8], first_line: u32) -> Self {
        const NO_LINE: i8 = -128;
        let (mut end, mut line) = (0, first_line);
        let entry = |pair: &[u8]| {
            end += i64::from(pair[0]);
            if pair[1] as i8 != NO_LINE {
                line = line.wrapping_add_signed((pair[1] as i8).into());
            }
            (end, Span { line, ..Span::default() })
        };
        Self(bytes.chunks_exact(2).map(entry).collect())
    }

    /// Reads the table of later versions, which has columns too.
    pub fn of_locations(bytes: &[u8], first_line: u32) -> Self {
        let (mut entries, mut end, mut line) = (Vec::new(), 0, first_line);
        // Only the first byte of an entry has its highest bit set.
        for entry in bytes.chunk_by(|_, next| next & 0x80 == 0) {
            let (form, mut rest) = (u32::from(entry[0] >> 3 & 15), entry[1..].iter().copied());
            let byte = |at: usize| u32::from(entry.get(at).copied().unwrap_or(0));
            let (lines_on, column, end_column) = match form {
                0..=9 => {
                    let column = form * 8 + (byte(1) >> 4) + 1;
                    (0, column, column + (byte(1) & 15))
                }
                10..=12 => (form as i32 - 10, byte(1) + 1, byte(2) + 1),
                13 => (signed(varint(&mut rest)), 0, 0),
                14 => {
                    let [lines_on, lines, column, end_column] = [(); 4].map(|()| varint(&mut rest));
                    (signed(lines_on), column, if lines == 0 { end_column } else { 0 })
                }
                // An instruction with no line of its own counts at the last one.
                _ => (0, 0, 0),
            };
            line = line.wrapping_add_signed(lines_on);
            end += 2 * (i64::from(entry[0] & 7) + 1);
            entries.push((end, Span { line, column, end_column }));
        }
        Self(entries)
    }

    /// The span of the instruction at `offset` bytes, or `None` if the code is not that long.
    pub fn at(&self, offset: i32) -> Option<Span> {
        // A frame that has not started stands just before its code.
        let at = self.0.partition_point(|(end, _)| *end <= offset.into());
        self.0.get(at).filter(|_| offset >= -2).map(|&(_, span)| span)
    }
}

/// Six bits a byte, the lowest first.
fn varint(bytes: &mut impl Iterator<Item = u8>) -> u32 {
    let mut value = 0;
    for (byte, shift) in bytes.zip((0..32).step_by(6)) {
        value |= u32::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    value
}

fn signed(value: u32) -> i32 {
    if value & 1 == 1 { -((value >> 1) as i32) } else { (value >> 1) as i32 }
}
