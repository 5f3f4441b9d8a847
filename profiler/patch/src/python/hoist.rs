//! Moves work above a loop of the same function.

use dltop_analysis::{Finding, Remedy};
use dltop_frameworks::ops;
use tree_sitter::Node;

use super::module::{
    Module, arguments, assignment, is_loop, receiver, statement_of, without_parentheses,
};
use super::names::overlap;
use super::{Attempt, late_changes};
use crate::syntax::{ancestors, children, contains, descendants, line};
use crate::{Patch, Refusal, Sources};

/// What is to go above one loop.
struct Hoisting<'a> {
    module: &'a Module,
    the_loop: Node<'a>,
    /// The operations that the run has shown to repeat.
    spans: Vec<Node<'a>>,
    writes: Vec<Node<'a>>,
    /// Whole statements, and expressions that get a variable of their own.
    moved: Vec<Node<'a>>,
}

pub(super) fn repeats(finding: &Finding, sources: &dyn Sources) -> Attempt {
    let module = Module::to_edit(finding.the_loop().ok_or("it is in no loop")?, sources)?;
    let the_loop = module.loop_at(finding.the_loop().ok_or("it is in no loop")?)?;
    let mut spans = module.spans(finding);
    // A call of a model or a helper repeats if all the work under it does.
    let calls =
        finding.stack.iter().filter(|_| finding.repetition().is_some_and(|it| it.is_a_whole_call));
    spans.extend(calls.filter_map(|place| module.operation(place, "").ok()));
    spans.retain(|span| module.loop_around(finding, *span).is_ok());
    spans.sort_by_key(|span| (span.start_byte(), !span.end_byte()));
    spans.dedup();
    if spans.is_empty() {
        return Err("the loop is in a function that calls this one".to_owned());
    }
    if !finding.reads.is_empty() {
        late_changes::rule_out(&module, the_loop, &spans)?;
    }
    let mut hoisting = Hoisting::new(&module, the_loop, spans.clone());
    let outermost =
        spans.iter().filter(|it| spans.iter().all(|other| other == *it || !contains(*other, **it)));
    let results: Vec<_> = outermost.map(|span| hoisting.add(*span)).collect();
    if hoisting.moved.is_empty() {
        results.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(Patch {
        assumes: vec![
            "nothing that it reads changes in the loop",
            "it may run though the loop makes no pass",
        ],
        ..hoisting.patch(None)?
    })
}

pub(super) fn buffer(finding: &Finding, module: &Module) -> Attempt {
    let site = module.site(finding)?;
    let mut hoisting = Hoisting::new(module, module.loop_around(finding, site)?, vec![site]);
    let statement = statement_of(site);
    let (target, _) = assignment(statement)
        .filter(|(_, value)| *value == site)
        .ok_or("the buffer has no variable")?;
    hoisting.add_statement(statement)?;
    let name = module.text(target);
    let refill = match (&finding.remedy, module.callee(site)) {
        (Remedy::HoistBuffer { needs_refill: false }, _) => None,
        (_, made) if ops::makes_zeros(made) => Some(format!("{name}.zero_()")),
        (_, made) if made.contains("ones") => Some(format!("{name}.fill_(1)")),
        _ => return Err("each pass must fill it with a value that is not plain".to_owned()),
    };
    Ok(Patch {
        assumes: vec!["no pass keeps the buffer, or reads what the last one left there"],
        dropped: vec![name.to_owned()],
        ..hoisting.patch(refill.map(|text| (statement, text)))?
    })
}

impl<'a> Hoisting<'a> {
    fn new(module: &'a Module, the_loop: Node<'a>, spans: Vec<Node<'a>>) -> Self {
        Self { module, the_loop, spans, writes: module.writes(the_loop), moved: Vec::new() }
    }

    /// Moves a span with its whole statement, or else alone.
    fn add(&mut self, span: Node<'a>) -> Result<(), Refusal> {
        let (statement, before) = (statement_of(span), self.moved.len());
        if self.is_all_repeated(statement) && self.add_statement(statement).is_ok() {
            return Ok(());
        }
        self.moved.truncate(before);
        if span.kind().contains("assignment") || self.module.callee(span).ends_with('_') {
            return Err(format!("line {} writes into a tensor that stays in the loop", line(span)));
        }
        let added = self.runs_on_every_pass(span).and_then(|()| self.add_sources(span));
        added.inspect(|()| self.moved.push(span)).inspect_err(|_| self.moved.truncate(before))
    }

    /// Whether some code does nothing but the repeated work, and takes views.
    fn is_all_repeated(&self, node: Node<'a>) -> bool {
        let all = |nodes: Vec<Node<'a>>| nodes.into_iter().all(|it| self.is_all_repeated(it));
        match node.kind() {
            _ if self.spans.contains(&node) => true,
            "call" if ops::only_views(self.module.callee(node)) => {
                all(arguments(node)) && receiver(node).is_none_or(|it| self.is_all_repeated(it))
            }
            "unary_operator" => children(node).all(|it| matches!(it.kind(), "integer" | "float")),
            "call" | "binary_operator" | "comparison_operator" | "augmented_assignment" => false,
            kind if kind.ends_with("comprehension") => false,
            kind if kind.ends_with("statement") && kind != "expression_statement" => false,
            _ => all(children(node).collect()),
        }
    }

    fn add_statement(&mut self, statement: Node<'a>) -> Result<(), Refusal> {
        if self.moved.contains(&statement) {
            return Ok(());
        }
        let module = self.module;
        module.lines(statement)?;
        self.runs_on_every_pass(statement)?;
        self.moved.push(statement);
        for write in module.writes(statement) {
            let name = module.text(write);
            let is_early = |read: &Node<'_>| read.start_byte() < statement.start_byte();
            let reads = module.reads(self.the_loop);
            let is_the_first = self.writes_of(name).next() == Some(write);
            if is_the_first
                && reads.iter().filter(|it| is_early(it)).any(|it| overlap(module.text(*it), name))
            {
                return Err(format!("the loop reads `{name}` before it sets it"));
            }
            // Its other writes must go too, and may only if they repeat.
            for other in self.writes_of(name).map(statement_of).collect::<Vec<_>>() {
                let repeats = self.spans.iter().any(|span| contains(other, *span))
                    && self.is_all_repeated(other);
                if other != statement && !repeats {
                    return Err(format!("the loop sets `{name}` on line {} too", line(other)));
                }
                self.add_statement(other)?;
            }
        }
        self.add_sources(statement)
    }

    /// Moves the statements that set what some code reads.
    fn add_sources(&mut self, code: Node<'a>) -> Result<(), Refusal> {
        for read in self.module.reads(code) {
            let name = self.module.text(read);
            let outside = self.writes_of(name).filter(|write| !contains(code, *write));
            for statement in outside.map(statement_of).collect::<Vec<_>>() {
                let is_earlier =
                    statement.end_byte() <= code.start_byte() && assignment(statement).is_some();
                // A number may have no op. A tensor that a call makes without a span is not known to repeat.
                let has_a_call = descendants(statement).any(|it| it.kind() == "call");
                let is_known = self.is_all_repeated(statement) || !has_a_call;
                if !(self.moved.contains(&statement) || is_earlier && is_known) {
                    return Err(format!(
                        "it reads `{name}`, which the loop sets on line {}",
                        line(statement)
                    ));
                }
                self.add_statement(statement)?;
            }
        }
        Ok(())
    }

    fn writes_of(&self, name: &'a str) -> impl Iterator<Item = Node<'a>> + '_ {
        self.writes.iter().copied().filter(move |write| overlap(self.module.text(*write), name))
    }

    fn around(&self, node: Node<'a>) -> impl Iterator<Item = Node<'a>> + '_ {
        ancestors(node).skip(1).take_while(|it| *it != self.the_loop)
    }

    fn runs_on_every_pass(&self, node: Node<'a>) -> Result<(), Refusal> {
        let is_a_branch = |it: Node<'_>| {
            [
                "if_statement",
                "try_statement",
                "match_statement",
                "conditional_expression",
                "boolean_operator",
                "lambda",
            ]
            .contains(&it.kind())
        };
        // A comprehension's own variables count as writes of the loop.
        match self.around(node).any(is_a_branch) || is_loop(node) {
            true => Err(format!("line {} runs only on some passes", line(node))),
            false => Ok(()),
        }
    }

    /// `in_its_place` is what one of the statements leaves behind.
    fn patch(mut self, in_its_place: Option<(Node<'a>, String)>) -> Attempt {
        let module = self.module;
        self.moved.sort_by_key(|node| (node.end_byte(), !node.start_byte()));
        let moved = self
            .moved
            .iter()
            .filter(|it| self.moved.iter().all(|other| other == *it || !contains(*other, **it)));
        let (mut patch, mut lines, mut open) = (Patch::default(), String::new(), Vec::new());
        let mut names = Vec::new();
        for &node in moved {
            // What ran with gradients off, or under autocast, must still do so.
            let mut contexts: Vec<_> =
                self.around(node).filter(|it| it.kind() == "with_statement").collect();
            contexts.reverse();
            let mut indent = module.indent(self.the_loop).to_owned();
            for (depth, context) in contexts.iter().enumerate() {
                if open.get(depth) != Some(context) {
                    let clause = children(*context).next().map_or("", |it| module.text(it));
                    lines += &format!("{indent}with {clause}:\n");
                }
                indent += module.indent_unit();
            }
            open = contexts;
            if node != statement_of(node) {
                let mut name = module.new_name(&name_for(module, node));
                if names.contains(&name) {
                    name = module.new_name(&format!("{name}_{}", line(node)));
                }
                lines += &format!("{indent}{name} = {}\n", module.text(node));
                patch.edits.push(module.replace(node.byte_range(), &name));
                names.push(name);
                continue;
            }
            lines += &module.moved(node, node, &indent)?;
            let own = module.indent(node);
            patch.edits.push(match &in_its_place {
                Some((statement, text)) if *statement == node => {
                    module.replace(module.lines(node)?, format!("{own}{text}\n"))
                }
                _ => self.removal(node)?,
            });
        }
        patch.edits.push(module.insert_above(self.the_loop, lines)?);
        patch.summary = format!("hoist above the loop at line {}", line(self.the_loop));
        Ok(patch)
    }

    /// A `with` whose whole body has moved goes too.
    fn removal(&self, statement: Node<'a>) -> Result<crate::Edit, Refusal> {
        let block = statement.parent().unwrap_or(statement);
        match block.parent() {
            _ if !children(block).all(|it| self.moved.contains(&it)) => {
                self.module.remove(statement)
            }
            Some(context) if context.kind() == "with_statement" => self.removal(context),
            _ => Err(format!("nothing would be left of the loop around line {}", line(statement))),
        }
    }
}

/// `key_memory` for `self.key(memory)`, and `weight_exp` for `self.weight.exp()`.
fn name_for(module: &Module, expression: Node<'_>) -> String {
    let expression = without_parentheses(expression);
    let last_name =
        |node: Node<'_>| module.text(node).rsplit('.').next().unwrap_or_default().trim_matches('_');
    let callee = module.callee(expression).trim_matches('_');
    let inputs = module.inputs(expression).into_iter().filter(|it| it.kind() != "call");
    let is_callee = |input: &Node<'_>| {
        input.parent().and_then(|up| up.child_by_field_name("function")) == Some(*input)
    };
    let data = inputs.filter_map(|input| match input.child_by_field_name("object") {
        Some(object) if is_callee(&input) => Some(object).filter(|it| module.text(*it) != "self"),
        _ => Some(input).filter(|it| !is_callee(it)),
    });
    let data = data.map(last_name).find(|name| name.len() > 1 || callee.is_empty());
    let is_a_method = receiver(expression).is_some_and(|it| data == Some(last_name(it)));
    let name = match (callee, data) {
        ("", data) => format!("{}_term", data.unwrap_or("constant")),
        (callee, Some(data)) if is_a_method => format!("{data}_{callee}"),
        (callee, Some(data)) => format!("{callee}_{data}"),
        (callee, None) => format!("fixed_{callee}"),
    };
    name.to_lowercase()
}
