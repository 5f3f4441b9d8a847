//! A Python file, and how to find in it what a finding points at.

use std::ops::Deref;

use dltop_analysis::{Finding, Place};
use tree_sitter::Node;

use crate::syntax::{Parsed, ancestors, children, contains, descendants, line};
use crate::{Edit, Refusal, Sources};

/// The kinds of node that can run an op.
const OPERATIONS: [&str; 7] = [
    "call",
    "binary_operator",
    "unary_operator",
    "comparison_operator",
    "subscript",
    "augmented_assignment",
    "assignment",
];

pub(super) struct Module(Parsed);

impl Deref for Module {
    type Target = Parsed;

    fn deref(&self) -> &Parsed {
        &self.0
    }
}

pub(super) fn is_loop(node: Node<'_>) -> bool {
    matches!(node.kind(), "for_statement" | "while_statement")
}

/// The statement that a node is part of.
pub(super) fn statement_of(node: Node<'_>) -> Node<'_> {
    let is_one =
        |it: &Node<'_>| it.parent().is_some_and(|up| matches!(up.kind(), "block" | "module"));
    ancestors(node).find(is_one).unwrap_or(node)
}

/// The function or the module whose variables a node has.
pub(super) fn scope_of(node: Node<'_>) -> Node<'_> {
    let is_one = |it: &Node<'_>| matches!(it.kind(), "function_definition" | "lambda" | "module");
    ancestors(node).skip(1).find(is_one).unwrap_or(node)
}

/// The two sides of a statement that is one assignment with `=`.
pub(super) fn assignment(statement: Node<'_>) -> Option<(Node<'_>, Node<'_>)> {
    let inner = if statement.kind() == "expression_statement" {
        statement.named_child(0)?
    } else {
        statement
    };
    let right = inner.child_by_field_name("right").filter(|it| it.kind() != "assignment");
    inner.child_by_field_name("left").zip(right).filter(|_| inner.kind() == "assignment")
}

pub(super) fn without_parentheses(mut node: Node<'_>) -> Node<'_> {
    while node.kind() == "parenthesized_expression"
        && let Some(inner) = children(node).next()
    {
        node = inner;
    }
    node
}

/// What a method is called on.
pub(super) fn receiver(call: Node<'_>) -> Option<Node<'_>> {
    call.child_by_field_name("function")?.child_by_field_name("object")
}

pub(super) fn arguments(call: Node<'_>) -> Vec<Node<'_>> {
    match call.child_by_field_name("arguments") {
        Some(list) if list.kind() == "argument_list" => children(list).collect(),
        generator => generator.into_iter().collect(),
    }
}

impl Module {
    pub fn read(place: &Place, sources: &dyn Sources) -> Result<Self, Refusal> {
        Parsed::new(place, sources, &tree_sitter_python::LANGUAGE.into()).map(Self)
    }

    pub fn to_edit(place: &Place, sources: &dyn Sources) -> Result<Self, Refusal> {
        if !sources.is_editable(place) {
            return Err(format!("{} is not a file of your project", place.file_name()));
        }
        Self::read(place, sources)
    }

    /// The last name in what a call calls: `step` for `self.optimizer.step()`.
    pub fn callee(&self, call: Node<'_>) -> &str {
        let function = call.child_by_field_name("function").filter(|_| call.kind() == "call");
        function.map_or("", |it| self.text(it.child_by_field_name("attribute").unwrap_or(it)))
    }

    pub fn has_keyword(&self, call: Node<'_>, name: &str) -> bool {
        arguments(call)
            .iter()
            .any(|it| it.kind() == "keyword_argument" && self.field(*it, "name") == name)
    }

    /// The operation that Python has given this position. Of a chain of methods over several lines, it
    /// gives the method's name. Before Python 3.11 it gives only the line.
    pub fn operation(&self, place: &Place, op: &str) -> Result<Node<'_>, Refusal> {
        let starts_there = |node: Node<'_>| {
            line(node) == place.line
                && (place.column == 0 || node.start_position().column as u32 + 1 == place.column)
        };
        let is_it = |node: &Node<'_>| {
            let method = node
                .child_by_field_name("function")
                .and_then(|it| it.child_by_field_name("attribute"));
            let end = node.end_position();
            let ends_there = match place.end_column {
                0 => place.column == 0 || end.row as u32 >= place.line,
                column => (end.row as u32 + 1, end.column as u32 + 1) == (place.line, column),
            };
            OPERATIONS.contains(&node.kind())
                && ends_there
                && (starts_there(*node) || method.is_some_and(starts_there))
        };
        let found = descendants(self.root()).filter(|_| place.file == self.file.path).filter(is_it);
        let found: Vec<_> = found.collect();
        let named = found.iter().find(|node| self.callee(**node) == op);
        let other = found.iter().find(|node| node.kind() != "assignment").or(found.first());
        named.or(other).copied().ok_or_else(|| format!("no expression starts at {place}"))
    }

    /// The operation at a finding's costliest site.
    pub fn site(&self, finding: &Finding) -> Result<Node<'_>, Refusal> {
        self.operation(&finding.site().place, finding.op())
    }

    /// A finding's operations in this file, each once.
    pub fn spans(&self, finding: &Finding) -> Vec<Node<'_>> {
        let found =
            finding.spans.iter().filter_map(|span| self.operation(&span.place, &span.op).ok());
        let mut spans: Vec<_> = found.collect();
        spans.sort_by_key(|node| (node.start_byte(), !node.end_byte()));
        spans.dedup();
        spans
    }

    pub fn loop_at(&self, place: &Place) -> Result<Node<'_>, Refusal> {
        let found =
            descendants(self.root()).find(|node| is_loop(*node) && line(*node) == place.line);
        let found = found.filter(|_| place.file == self.file.path);
        found.ok_or_else(|| format!("the loop at {place} is no `for` or `while` of this file"))
    }

    /// A finding's loop, if `node` is in its body and in the same function.
    pub fn loop_around<'a>(
        &'a self,
        finding: &Finding,
        node: Node<'a>,
    ) -> Result<Node<'a>, Refusal> {
        let the_loop = self.loop_at(finding.the_loop().ok_or("it is in no loop")?)?;
        let is_in_body = the_loop.child_by_field_name("body").is_some_and(|it| contains(it, node));
        match is_in_body && scope_of(node) == scope_of(the_loop) {
            true => Ok(the_loop),
            false => Err("the loop is in a function that calls this one".to_owned()),
        }
    }

    /// One more level of indentation, as this file writes it.
    pub fn indent_unit(&self) -> &str {
        let nested = descendants(self.root()).filter(|node| node.kind() == "block");
        nested.map(|block| self.indent(block)).find(|it| !it.is_empty()).unwrap_or("    ")
    }

    /// Adds an argument at the end of a call.
    pub fn add_argument(&self, call: Node<'_>, argument: &str) -> Edit {
        match arguments(call).last() {
            Some(last) => self.insert(last.end_byte(), format!(", {argument}")),
            None => self.insert(call.end_byte() - 1, argument),
        }
    }

    /// Adds an `import` statement after those at the top, unless the file has it.
    pub fn import(&self, statement: &str) -> Option<Edit> {
        let is_import = |node: &Node<'_>| node.kind().contains("import");
        let top = || children(self.root());
        if top().any(|node| self.text(node) == statement) {
            return None;
        }
        let is_docstring = |node: &Node<'_>| self.text(*node).starts_with(['"', '\'']);
        let leading = top().skip_while(|it| !is_import(it)).take_while(is_import);
        let line = format!("{statement}\n");
        Some(match leading.last().or(top().next().filter(is_docstring)) {
            Some(last) => self.insert_below(last, &line),
            None => self.insert(top().next().map_or(0, |first| first.start_byte()), line),
        })
    }

    /// The name under which the file has torch, and the import that it needs for that.
    pub fn torch(&self) -> (&str, Option<Edit>) {
        let imports = children(self.root()).filter(|node| node.kind() == "import_statement");
        let name = imports.flat_map(children).find_map(|it| match it.kind() {
            "aliased_import" => {
                (self.field(it, "name") == "torch").then(|| self.field(it, "alias"))
            }
            _ => (self.text(it).split('.').next() == Some("torch")).then_some("torch"),
        });
        name.map_or_else(|| ("torch", self.import("import torch")), |name| (name, None))
    }
}
