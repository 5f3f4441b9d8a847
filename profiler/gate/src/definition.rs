//! The Python function or class that a comment stands at, and the tests that it defines.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use dltop_analysis::Place;

use crate::test_pattern::without_parameters;

#[derive(Clone)]
pub(crate) struct Definition {
    file: Arc<str>,
    /// After the classes around it: `TestDecoder::test_mask`.
    name: String,
    /// From its first line to the next definition that is not inside it.
    lines: Range<u32>,
}

impl Definition {
    /// The one whose first line, or one of whose decorators, has this index in `lines`.
    pub fn at(file: &Arc<str>, lines: &[&str], index: usize) -> Option<Self> {
        let is_decorator = lines.get(index)?.trim_start().starts_with('@');
        let mut ahead = (index..lines.len()).take(if is_decorator { usize::MAX } else { 1 });
        let (first, (indent, name)) = ahead.find_map(|at| Some((at, heading(lines[at])?)))?;
        let mut names = vec![name];
        let mut innermost = indent;
        for (outer, name) in lines[..first].iter().rev().filter_map(|line| heading(line)) {
            if innermost == 0 {
                break;
            } else if outer < innermost {
                innermost = outer;
                names.insert(0, name);
            }
        }
        let is_beside = |&at: &usize| heading(lines[at]).is_some_and(|(other, _)| other <= indent);
        let end = (first + 1..lines.len()).find(is_beside).unwrap_or(lines.len());
        let lines = first as u32 + 1..end as u32 + 1;
        Some(Self { file: file.clone(), name: names.join("::"), lines })
    }

    /// Whether it is this test, or the class around it. The frames that the test has run tell
    /// where it comes from if it is inherited or imported.
    pub fn defines(&self, test: &str, stack: &[Place]) -> bool {
        let Some((file, name)) = test.split_once("::") else { return false };
        let name = without_parameters(name);
        let rest = name.strip_prefix(&self.name);
        let is_named = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("::"));
        let is_its_frame = |place: &Place| {
            self.lines.contains(&place.line)
                && place.file == self.file
                && place.function.as_deref().and_then(|it| it.rsplit('.').next())
                    == name.rsplit("::").next()
        };
        is_named && Path::new(&*self.file).ends_with(file) || stack.iter().any(is_its_frame)
    }
}

/// The indentation of a line that starts a function or a class, and the name.
fn heading(line: &str) -> Option<(usize, &str)> {
    let code = line.trim_start();
    let rest = ["def ", "async def ", "class "].iter().find_map(|word| code.strip_prefix(word))?;
    let name = rest.trim_start().split(['(', '[', ':', ' ']).next()?;
    Some((line.len() - code.len(), name))
}
