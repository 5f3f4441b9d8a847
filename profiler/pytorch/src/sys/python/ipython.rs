//! Reads the cell that IPython is about to run, from the frames that call `exec` or `eval`.
//!
//! Nothing here runs Python code. A cell that is not where IPython has kept it since version 7 is
//! left unread.

use std::ffi::CString;

use super::frames::{FrameBuffer, Frames, Python};
use super::objects::{Gil, Object};

/// IPython runs a cell one statement at a time, and its text is read for each.
const MAX_CHARACTERS: usize = 1 << 18;
const OPENING_CHARACTERS: usize = 1 << 10;

/// A function of IPython's, by the end of its file's path and its name.
type Function = (&'static str, &'static str);

const RUN_CODE: Function = ("/IPython/core/interactiveshell.py", "run_code");
/// `%time` and `%%time`, whose text is in no cache.
const TIME: Function = ("/IPython/core/magics/execution.py", "time");

/// Code that IPython is about to run.
pub struct CellCode<'a> {
    /// The name that Python has for its file.
    pub file: String,
    /// The text that it was compiled from.
    pub text: String,
    /// The number of the cell that the user has run, if it has one.
    pub number: Option<u64>,
    /// The start of that cell, as it was typed.
    pub opening: String,
    code: Object<'a>,
    gil: Gil<'a>,
}

impl<'a> CellCode<'a> {
    /// `code` is the first argument of a call of `exec` or `eval`.
    pub(super) fn read(gil: Gil<'a>, code: Object<'a>) -> Option<Self> {
        let python = Python::get()?;
        if !python.is_running_one_of(&[RUN_CODE.1, TIME.1]) {
            return None;
        }
        let file = code.code_file(gil)?;
        python.with_frames(&mut FrameBuffer::default(), |frames| {
            let caller = frames.positions().len().checked_sub(1)?;
            let text = if runs(frames, caller, RUN_CODE) {
                cached_text(gil, &file)?
            } else if runs(frames, caller, TIME) && file.starts_with("<timed ") {
                let text = frames.local(gil, caller, "expr")?.characters(gil)?;
                text.take(MAX_CHARACTERS + 1).collect()
            } else {
                return None;
            };
            // A magic such as `%%capture` runs its body as another cell.
            let outermost = (0..=caller).find(|&depth| runs(frames, depth, RUN_CODE));
            let result = outermost.and_then(|depth| frames.local(gil, depth, "result"));
            let number = result.and_then(|result| number(gil, result));
            let opening = result.and_then(|result| opening(gil, result)).unwrap_or_default();
            let is_whole = text.chars().count() <= MAX_CHARACTERS;
            is_whole.then_some(Self { file, text, number, opening, code, gil })
        })
    }

    /// The address and the size of the line table of this code, and of each function in it. The
    /// tables are never freed after this, so that no other code can come to have their addresses.
    ///
    /// To keep the code itself would keep what `torch.compile` has made of it.
    pub fn keep_line_tables(&self) -> Vec<(usize, usize)> {
        let (mut tables, mut waiting) = (Vec::new(), vec![self.code]);
        while let Some(code) = waiting.pop() {
            tables.extend(code.keep_line_table(self.gil));
            waiting.extend(code.constants(self.gil));
        }
        tables
    }
}

fn runs(frames: Frames<'_>, depth: usize, (file, function): Function) -> bool {
    let place = frames.describe(depth);
    place.function == function && place.file.ends_with(file)
}

/// What `linecache` holds for a file, which is what a traceback would show.
fn cached_text(gil: Gil<'_>, file: &str) -> Option<String> {
    let cache = Object::module(gil, c"linecache")?.field(gil, c"cache")?;
    let entry = cache.entry(gil, &CString::new(file).ok()?)?;
    let lines = entry.items(gil).get(2)?.items(gil);
    let lines: Vec<_> = lines.iter().map(|line| line.characters(gil)).collect::<Option<_>>()?;
    Some(lines.into_iter().flatten().take(MAX_CHARACTERS + 1).collect())
}

/// A cell that is kept out of the history is given the next one's number, which is not its own.
fn number(gil: Gil<'_>, result: Object<'_>) -> Option<u64> {
    let flag = |name| result.field(gil, c"info")?.field(gil, name)?.whole_number(gil);
    let is_in_history = flag(c"store_history") == Some(1) && flag(c"silent") != Some(1);
    result.field(gil, c"execution_count")?.whole_number(gil).filter(|_| is_in_history)
}

fn opening(gil: Gil<'_>, result: Object<'_>) -> Option<String> {
    let typed = result.field(gil, c"info")?.field(gil, c"raw_cell")?;
    Some(typed.characters(gil)?.take(OPENING_CHARACTERS).collect())
}
