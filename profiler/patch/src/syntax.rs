//! A parsed file, and edits of whole lines in it. Python and Rust have this in common.

use std::ops::Range;

use dltop_analysis::Place;
use tree_sitter::{Language, Node, Parser, Tree};

use crate::{Edit, File, Refusal, Sources};

pub(crate) struct Parsed {
    pub file: File,
    tree: Tree,
}

pub(crate) fn children(node: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let all: Vec<_> = node.named_children(&mut node.walk()).collect();
    all.into_iter().filter(|child| !child.kind().contains("comment"))
}

/// A node and all below it, in the order of the source.
pub(crate) fn descendants(node: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let mut next = vec![node];
    std::iter::from_fn(move || {
        let node = next.pop()?;
        let at = next.len();
        next.extend(children(node));
        next[at..].reverse();
        Some(node)
    })
}

/// A node and all above it, the innermost first.
pub(crate) fn ancestors(node: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    std::iter::successors(Some(node), Node::parent)
}

pub(crate) fn contains(outer: Node<'_>, inner: Node<'_>) -> bool {
    outer.start_byte() <= inner.start_byte() && inner.end_byte() <= outer.end_byte()
}

/// The line that a node starts on, from 1.
pub(crate) fn line(node: Node<'_>) -> u32 {
    node.start_position().row as u32 + 1
}

impl Parsed {
    pub fn new(place: &Place, sources: &dyn Sources, language: &Language) -> Result<Self, Refusal> {
        let name = place.file_name();
        let text =
            sources.text(place).ok_or_else(|| format!("the source of {name} is not at hand"))?;
        let mut parser = Parser::new();
        let tree = parser.set_language(language).ok().and_then(|()| parser.parse(&*text, None));
        let tree = tree.filter(|tree| !tree.root_node().has_error());
        let tree = tree.ok_or_else(|| format!("{name} has syntax that dltop cannot parse"))?;
        Ok(Self { file: File { path: place.file.clone(), text }, tree })
    }

    pub fn root(&self) -> Node<'_> {
        self.tree.root_node()
    }

    pub fn text(&self, node: Node<'_>) -> &str {
        &self.file.text[node.byte_range()]
    }

    /// The text of a node's field, or nothing.
    pub fn field(&self, node: Node<'_>, name: &str) -> &str {
        node.child_by_field_name(name).map_or("", |child| self.text(child))
    }

    fn line_start(&self, byte: usize) -> usize {
        self.file.text[..byte].rfind('\n').map_or(0, |at| at + 1)
    }

    /// The byte after the end of a node's last line.
    pub fn line_end(&self, node: Node<'_>) -> usize {
        let end = node.end_byte();
        self.file.text[end..].find('\n').map_or(self.file.text.len(), |at| end + at + 1)
    }

    pub fn indent(&self, node: Node<'_>) -> &str {
        let line = &self.file.text[self.line_start(node.start_byte())..];
        &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
    }

    /// The lines of a statement, with the comments just above it. It must have them to itself.
    pub fn lines(&self, statement: Node<'_>) -> Result<Range<usize>, Refusal> {
        let text = &*self.file.text;
        let is_comment = |line: &str| line.starts_with('#') || line.starts_with("//");
        let (mut start, end) = (self.line_start(statement.start_byte()), self.line_end(statement));
        let after = text[statement.end_byte()..end].trim();
        if !text[start..statement.start_byte()].trim().is_empty()
            || !after.is_empty() && !is_comment(after)
        {
            return Err(format!("line {} holds several statements", line(statement)));
        }
        let indent = self.indent(statement);
        while let Some(above) = start.checked_sub(1).map(|at| self.line_start(at))
            && above > 0
            && text[above..start].strip_prefix(indent).is_some_and(is_comment)
        {
            start = above;
        }
        Ok(start..end)
    }

    /// The lines from one statement to another, with `indent` in place of their own.
    pub fn moved(&self, first: Node<'_>, last: Node<'_>, indent: &str) -> Result<String, Refusal> {
        let range = self.lines(first)?.start..self.lines(last)?.end;
        let is_long_string = |node: Node<'_>| {
            node.kind().starts_with("string")
                && range.contains(&node.start_byte())
                && node.start_position().row != node.end_position().row
        };
        if descendants(first.parent().unwrap_or(first)).any(is_long_string) {
            return Err(format!("indenting line {} would change a string", line(first)));
        }
        let own = self.indent(first);
        let lines = self.file.text[range].lines().map(|line| match line.strip_prefix(own) {
            Some(rest) if !rest.is_empty() => format!("{indent}{rest}\n"),
            _ => format!("{line}\n"),
        });
        Ok(lines.collect())
    }

    pub fn replace(&self, range: Range<usize>, text: impl Into<String>) -> Edit {
        Edit { file: self.file.clone(), range, text: text.into() }
    }

    pub fn insert(&self, at: usize, text: impl Into<String>) -> Edit {
        self.replace(at..at, text)
    }

    /// Puts lines above a statement and its comments.
    pub fn insert_above(&self, statement: Node<'_>, lines: String) -> Result<Edit, Refusal> {
        Ok(self.insert(self.lines(statement)?.start, lines))
    }

    pub fn insert_below(&self, statement: Node<'_>, lines: &str) -> Edit {
        let end = self.line_end(statement);
        let newline = if self.file.text[..end].ends_with('\n') { "" } else { "\n" };
        self.insert(end, format!("{newline}{lines}"))
    }

    pub fn remove(&self, statement: Node<'_>) -> Result<Edit, Refusal> {
        Ok(self.replace(self.lines(statement)?, ""))
    }

    /// `wanted`, or if the file has that name, the same with a number.
    pub fn new_name(&self, wanted: &str) -> String {
        let is_taken = |name: &String| {
            let is_a_member = |node: Node<'_>| {
                node.parent().and_then(|it| it.child_by_field_name("attribute")) == Some(node)
            };
            let mut names = descendants(self.root()).filter(|node| node.kind() == "identifier");
            names.any(|node| self.text(node) == name && !is_a_member(node))
        };
        let numbered = (2..).map(|number| format!("{wanted}_{number}"));
        [wanted.to_owned()].into_iter().chain(numbered).find(|it| !is_taken(it)).unwrap_or_default()
    }
}
