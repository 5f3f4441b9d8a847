//! Walks over JSON without copying it.

use super::mending;
use crate::error::MAX_DEPTH;

/// Why a value could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParseError {
    /// The bytes end inside it.
    Short,
    Invalid,
    TooDeep,
}

/// Even a strict cursor accepts any bytes in a string and any word as a number, such as `inf`. A
/// lenient one also accepts unescaped quotes, missing commas and unquoted keys.
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
    is_lenient: bool,
    in_array: bool,
    depth: u32,
}

const fn table(members: &[u8]) -> [bool; 256] {
    let (mut table, mut index) = ([false; 256], 0);
    while index < members.len() {
        table[members[index] as usize] = true;
        index += 1;
    }
    table
}

static IS_SPACE: [bool; 256] = table(b" \n\r\t");
static ENDS_WORD: [bool; 256] = table(b" \n\r\t,:[]{}\"\0");

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], at: usize) -> Self {
        Self { bytes, at, is_lenient: false, in_array: false, depth: 0 }
    }

    pub fn lenient(bytes: &'a [u8], at: usize) -> Self {
        Self { is_lenient: true, ..Self::new(bytes, at) }
    }

    /// Skips whitespace, and returns the next byte.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<u8, ParseError> {
        let mut at = self.at;
        while let Some(&byte) = self.bytes.get(at) {
            if !IS_SPACE[usize::from(byte)] {
                self.at = at;
                return Ok(byte);
            }
            at += 1;
        }
        self.at = at;
        Err(ParseError::Short)
    }

    #[inline(always)]
    pub fn eat(&mut self, byte: u8) -> Result<bool, ParseError> {
        let is_there = self.peek()? == byte;
        self.at += usize::from(is_there);
        Ok(is_there)
    }

    /// Reads an object. `member` is given each key, and must read its value.
    #[inline(always)]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &'a [u8]) -> Result<(), ParseError>,
    ) -> Result<(), ParseError> {
        self.sequence(b'{', b'}', |cursor| {
            let key = cursor.key()?;
            member(cursor, key)
        })
    }

    /// Reads an array. `item` must read one value.
    pub fn array(
        &mut self,
        item: impl FnMut(&mut Self) -> Result<(), ParseError>,
    ) -> Result<(), ParseError> {
        self.sequence(b'[', b']', item)
    }

    /// A key and its colon.
    #[inline(always)]
    pub fn key(&mut self) -> Result<&'a [u8], ParseError> {
        let is_quoted = self.eat(b'"')?;
        let key = match self.is_lenient {
            true => self.take(mending::key_length(&self.bytes[self.at..])?, b'"'),
            false if is_quoted => self.rest_of_string()?,
            false => return Err(ParseError::Invalid),
        };
        if self.eat(b':')? { Ok(key) } else { Err(ParseError::Invalid) }
    }

    /// Any value as it is written, but a string without its quotes.
    #[inline(always)]
    pub fn value(&mut self) -> Result<&'a [u8], ParseError> {
        match self.peek()? {
            b'"' if self.is_lenient => {
                self.at += 1;
                let length = mending::string_length(&self.bytes[self.at..], self.in_array)?;
                Ok(self.take(length, b'"'))
            }
            b'"' => {
                self.at += 1;
                self.rest_of_string()
            }
            b'{' | b'[' => self.nested(),
            _ => self.word(),
        }
    }

    #[inline(always)]
    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut each: impl FnMut(&mut Self) -> Result<(), ParseError>,
    ) -> Result<(), ParseError> {
        if !self.eat(open)? {
            return Err(ParseError::Invalid);
        }
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(ParseError::TooDeep);
        }
        while !self.eat(close)? {
            self.in_array = open == b'[';
            each(self)?;
            if !self.eat(b',')? && self.peek()? != close && !self.is_lenient {
                return Err(ParseError::Invalid);
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn take(&mut self, length: usize, closing: u8) -> &'a [u8] {
        let taken = &self.bytes[self.at..self.at + length];
        self.at += length;
        self.at += usize::from(self.bytes.get(self.at) == Some(&closing));
        taken
    }

    #[inline(always)]
    fn word(&mut self) -> Result<&'a [u8], ParseError> {
        let rest = &self.bytes[self.at..];
        match rest.iter().position(|&byte| ENDS_WORD[usize::from(byte)]) {
            None => Err(ParseError::Short),
            Some(0) => Err(ParseError::Invalid),
            Some(length) => {
                self.at += length;
                Ok(&rest[..length])
            }
        }
    }

    /// Most strings are short, so eight bytes at a time beats a call of `memchr`.
    #[inline(always)]
    fn rest_of_string(&mut self) -> Result<&'a [u8], ParseError> {
        const ONES: u64 = u64::from_le_bytes([1; 8]);
        let zeros = |word: u64| word.wrapping_sub(ONES) & !word & (ONES << 7);
        let (start, mut at) = (self.at, self.at);
        loop {
            if let Some(&word) = self.bytes.get(at..).and_then(|rest| rest.first_chunk()) {
                let word = u64::from_le_bytes(word);
                let marks = zeros(word ^ (ONES * 0x22)) | zeros(word ^ (ONES * 0x5c));
                at += marks.trailing_zeros() as usize / 8;
                if marks == 0 {
                    continue;
                }
            }
            match self.bytes.get(at) {
                Some(b'"') => {
                    self.at = at + 1;
                    return Ok(&self.bytes[start..at]);
                }
                Some(b'\\') => at += 2,
                Some(_) => at += 1,
                None => {
                    self.at = self.bytes.len();
                    return Err(ParseError::Short);
                }
            }
        }
    }

    /// Skips an object or an array. Only brackets and quotes are checked, as only a mistake in
    /// those could swallow the next event.
    fn nested(&mut self) -> Result<&'a [u8], ParseError> {
        let start = self.at;
        if self.is_lenient && self.bytes[start] == b'{' {
            self.object(|cursor, _| cursor.value().map(drop))?;
        } else if self.is_lenient {
            self.array(|cursor| cursor.value().map(drop))?;
        } else {
            // One bit for each open bracket, set if it is curly.
            let (mut open, mut depth) = (0_u128, 0);
            loop {
                let byte = *self.bytes.get(self.at).ok_or(ParseError::Short)?;
                self.at += 1;
                match byte {
                    b'"' => {
                        self.rest_of_string()?;
                        if !matches!(self.peek()?, b',' | b':' | b']' | b'}') {
                            return Err(ParseError::Invalid);
                        }
                    }
                    b'[' | b'{' if self.depth + depth >= MAX_DEPTH => {
                        return Err(ParseError::TooDeep);
                    }
                    b'[' | b'{' => {
                        open = open << 1 | u128::from(byte == b'{');
                        depth += 1;
                    }
                    b']' | b'}' if (open & 1 == 1) != (byte == b'}') => {
                        return Err(ParseError::Invalid);
                    }
                    b']' | b'}' if depth == 1 => break,
                    b']' | b'}' => (open, depth) = (open >> 1, depth - 1),
                    _ => {}
                }
            }
        }
        Ok(&self.bytes[start..self.at])
    }
}
