//! Finds the loops, functions and comments in a Python or Rust source file.
//!
//! ```
//! use dltop_loops::{SourceOutline, Position};
//!
//! let outline = SourceOutline::parse("train.py", "def f(xs):\n    for x in xs:\n        g(x)\n");
//! let call = Position { line: 3, column: 9 };
//! assert_eq!(outline.loops_at(call, "f")[0].line, 2);
//! assert_eq!(outline.function_at(call), Some("f"));
//! ```

mod parse;
mod skeleton;
mod tokens;

use std::ops::{Range, RangeInclusive};

pub use tokens::{Token, tokens};

/// A place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The line, from 1.
    pub line: u32,
    /// The byte in that line, from 1; 0 when unknown.
    pub column: u32,
}

/// A loop in a source file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    /// The line on which it starts.
    pub line: u32,
    /// Its last line.
    pub last_line: u32,
    /// Distinguishes it from the other loops in its file.
    pub number: u32,
}

/// What a Python frame holds on its stack for the statements around some code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// One for each `for`.
    pub iterators: usize,
    /// One for each item of a `with`.
    pub contexts: usize,
}

/// A Python `for` statement, as a frame inside it sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForStatement {
    /// Its [`Loop::number`].
    pub number: u32,
    /// What the frame's stack holds beneath this loop's iterator. `None` in the loop's header.
    pub beneath: Option<Held>,
}

#[derive(Debug, PartialEq)]
enum Kind {
    /// A Python `for`, with the start of its body.
    For(Position),
    /// The body of a `with` of this many items.
    With(usize),
    Function(String),
    /// A lambda or a closure.
    Anonymous,
    Loop,
    /// A loop that has a frame of its own in some versions of Python.
    Comprehension,
}

#[derive(Debug)]
struct Region {
    kind: Kind,
    line: u32,
    start: Position,
    end: Position,
}

/// The loops, functions and comments of one file.
#[derive(Debug, Default)]
pub struct SourceOutline {
    /// Each region comes before those nested in it.
    regions: Vec<Region>,
    /// The start of each comment, in order.
    comments: Vec<Position>,
    /// The simple statements that take several lines.
    long_statements: Vec<RangeInclusive<u32>>,
    /// The lines of each `while`, `break` and `return`.
    exits: Vec<u32>,
    /// The Python blocks whose errors are caught, each before those inside it.
    guarded: Vec<Range<Position>>,
}

impl SourceOutline {
    /// Reads `text` as Rust if `path` ends in `.rs`, and otherwise as Python. Code that does not
    /// parse has no loops.
    pub fn parse(path: &str, text: &str) -> Self {
        parse::outline(path, text)
    }

    /// The loops that a frame at `position` is running, outermost first. `function` is the frame's
    /// name where it is known, which tells a comprehension's frame from its parent's.
    pub fn loops_at(&self, position: Position, function: &str) -> Vec<Loop> {
        let own_frame = ["<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"].contains(&function);
        let mut loops = Vec::new();
        for (number, region) in self.around(position) {
            let found = Loop { line: region.line, last_line: region.end.line, number };
            match region.kind {
                Kind::Anonymous if position.column == 0 && function != "<lambda>" => {}
                Kind::Function(_) | Kind::Anonymous => loops.clear(),
                Kind::Comprehension if own_frame => loops = vec![found],
                // The frame that runs a comprehension is at its opening bracket. Python 3.10 gives
                // no column, but there every comprehension has a frame of its own.
                Kind::Comprehension if position == region.start || position.column == 0 => {}
                Kind::Loop | Kind::For(_) | Kind::Comprehension => loops.push(found),
                Kind::With(_) => {}
            }
        }
        loops
    }

    /// The `for` statements that a Python frame at `position` is running, outermost first.
    pub fn for_statements_at(&self, position: Position) -> Vec<ForStatement> {
        let (mut statements, mut held) = (Vec::new(), Held::default());
        for (number, region) in self.around(position) {
            match region.kind {
                Kind::Function(_) => (statements, held) = Default::default(),
                Kind::With(items) => held.contexts += items,
                Kind::For(body) => {
                    let in_body =
                        position >= body || position.column == 0 && position.line == body.line;
                    statements.push(ForStatement { number, beneath: in_body.then_some(held) });
                    held.iterators += 1;
                }
                _ => {}
            }
        }
        statements
    }

    /// Whether a test can end a loop early: it is a `while`, or it holds a `break` or a `return`.
    pub fn may_stop_early(&self, found: &Loop) -> bool {
        self.exits.iter().any(|line| (found.line..=found.last_line).contains(line))
    }

    /// Whether `position` is in a block whose errors are caught, such as the body of a `try`, with
    /// no loop or function in between.
    pub fn catches_errors_at(&self, position: Position) -> bool {
        let holds = |block: &&Range<Position>| match position.column {
            0 => (block.start.line..=block.end.line).contains(&position.line),
            _ => block.contains(&position),
        };
        self.guarded.iter().rfind(holds).is_some_and(|block| {
            let mut inside = self.around(position).filter(|(_, it)| it.start >= block.start);
            inside.all(|(_, region)| matches!(region.kind, Kind::With(_)))
        })
    }

    /// The first and last line of the simple statement on `line`.
    pub fn statement_on(&self, line: u32) -> RangeInclusive<u32> {
        self.long_statements
            .iter()
            .rfind(|lines| lines.contains(&line))
            .cloned()
            .unwrap_or(line..=line)
    }

    /// The name of the innermost named function around `position`.
    pub fn function_at(&self, position: Position) -> Option<&str> {
        self.around(position).rev().find_map(|(_, region)| match &region.kind {
            Kind::Function(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// Where each comment that runs to the end of its line starts, in order.
    pub fn comments(&self) -> &[Position] {
        &self.comments
    }

    fn around(&self, at: Position) -> impl DoubleEndedIterator<Item = (u32, &Region)> {
        let regions = self.regions.iter().enumerate();
        regions.map(|(number, region)| (number as u32, region)).filter(move |(_, region)| {
            if at.column == 0 {
                (region.start.line..=region.end.line).contains(&at.line)
            } else {
                (region.start..region.end).contains(&at)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines of the loops around the first `mark` in `text`.
    fn lines(path: &str, text: &str, mark: &str, function: &str) -> Vec<u32> {
        let before = &text[..text.find(mark).unwrap()];
        let column = before.rsplit('\n').next().unwrap().len() as u32 + 1;
        let position = Position { line: before.matches('\n').count() as u32 + 1, column };
        let loops = SourceOutline::parse(path, text).loops_at(position, function);
        loops.iter().map(|found| found.line).collect()
    }

    const PYTHON: &str = "\
for epoch in epochs:
    while more():
        def helper(x=default()):
            inner()
        ys = [each(x) for x in xs]
        f = lambda: late()
    else:
        after()
text = '''
for x in y:
    quoted()
'''
";

    #[test]
    fn python_loops_stop_at_the_frame() {
        let around = |mark, function| lines("a.py", PYTHON, mark, function);
        assert_eq!(around("more", "<module>"), [1, 2]);
        assert_eq!(around("default", "<module>"), [1, 2]);
        assert_eq!(around("after", "<module>"), [1]);
        for mark in ["inner", "late", "quoted"] {
            assert_eq!(around(mark, "f"), [0; 0], "{mark}");
        }
    }

    #[test]
    fn a_comprehension_counts_once_whether_or_not_it_has_a_frame() {
        let around = |mark, function| lines("a.py", PYTHON, mark, function);
        assert_eq!(around("each", "<module>"), [1, 2, 5]);
        assert_eq!(around("[each", "<module>"), [1, 2]);
        assert_eq!(around("each", "<listcomp>"), [5]);
        let (outline, line) =
            (SourceOutline::parse("a.py", PYTHON), Position { line: 5, column: 0 });
        assert_eq!(["<module>", "<listcomp>"].map(|it| outline.loops_at(line, it).len()), [2, 1]);
    }

    #[test]
    fn errors_are_caught_only_directly_inside_a_block_that_catches_them() {
        let text = "\
try:
    caught()
    for x in xs:
        looped()
        with contextlib.suppress(ValueError), lock:
            suppressed()
except RuntimeError:
    handling()
try:
    cleaned_up()
finally:
    with lock:
        locked()
try:
    too_large()
except (torch.OutOfMemoryError, KeyboardInterrupt) as error:
    pass
try:
    anything()
except:
    pass
";
        let outline = SourceOutline::parse("a.py", text);
        for column in [0, 13] {
            let caught = (1..=21).filter(|&line| {
                let calls = text.lines().nth(line as usize - 1).unwrap().ends_with("()");
                let column = if line == 2 { column.min(5) } else { column };
                calls && outline.catches_errors_at(Position { line, column })
            });
            assert_eq!(Vec::from_iter(caught), [2, 6, 19]);
        }
    }

    #[test]
    fn rust_loops_include_iterator_closures() {
        let text = "fn f() {\n loop {\n  for x in xs { a(); }\n  xs\n   .map(|x| b());\n  g(|| c());\n }\n}";
        assert_eq!(lines("a.rs", text, "a()", ""), [2, 3]);
        assert_eq!(lines("a.rs", text, "b()", ""), [4]);
        assert_eq!(lines("a.rs", text, "c()", ""), [0; 0]);
    }
}
