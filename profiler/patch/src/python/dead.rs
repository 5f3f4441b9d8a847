//! Leaves out work whose result nothing reads.

use dltop_analysis::{Finding, Remedy};
use tree_sitter::Node;

use super::Attempt;
use super::module::{Module, arguments, assignment, receiver, scope_of, statement_of};
use super::names::overlap;
use crate::Patch;
use crate::syntax::{children, contains, descendants, line};

const UNSEEN_BRANCH: &str = "no branch that this run did not take reads it";

pub(super) fn remove(finding: &Finding, module: &Module) -> Attempt {
    let mut spans = module.spans(finding);
    spans.push(module.site(finding)?);
    let is_all_dead = |statement: &Node<'_>| {
        let mut value = assignment(*statement).map(|(_, value)| value).or(statement.named_child(0));
        while let Some(view) = value.filter(|it| !spans.contains(it)) {
            value =
                receiver(view).filter(|_| dltop_frameworks::ops::only_views(module.callee(view)));
        }
        let writes =
            |it: Node<'_>| it.kind().contains("assignment") || module.callee(it).ends_with('_');
        statement.kind() == "expression_statement" && value.is_some_and(|it| !writes(it))
    };
    let mut dead: Vec<_> =
        spans.iter().map(|span| statement_of(*span)).filter(is_all_dead).collect();
    dead.sort_by_key(Node::start_byte);
    dead.dedup();
    let mut patch = Patch { assumes: vec![UNSEEN_BRANCH], ..Patch::default() };
    for &statement in &dead {
        let names = assignment(statement)
            .map_or(Some(Vec::new()), |(target, _)| module.bound_names(target));
        for name in
            names.ok_or_else(|| format!("line {} stores it in an object", line(statement)))?
        {
            let is_a_use = |read: &Node<'_>| {
                overlap(module.text(*read), name) && dead.iter().all(|it| !contains(*it, *read))
            };
            if let Some(read) = module.reads(scope_of(statement)).into_iter().find(is_a_use) {
                return Err(format!("line {} names `{name}`", line(read)));
            }
            patch.dropped.push(name.to_owned());
        }
        if statement.parent().is_some_and(|block| children(block).all(|it| dead.contains(&it))) {
            return Err(format!("nothing would be left of the block of line {}", line(statement)));
        }
        patch.edits.push(module.remove(statement)?);
    }
    let first = dead.first().ok_or("its statement also does work that is needed")?;
    Ok(Patch { summary: format!("remove what line {} computes", line(*first)), ..patch })
}

pub(super) fn slice_first(finding: &Finding, module: &Module) -> Attempt {
    let Remedy::SliceFirst { site, op, needs_split: false, .. } = &finding.remedy else {
        return Err("the same call runs earlier ops, which need the whole input".to_owned());
    };
    let operation = module.operation(site, op)?;
    let input = operation.child_by_field_name("left").or(arguments(operation).first().copied());
    let input = input
        .filter(|it| it.kind() != "keyword_argument")
        .ok_or("its input is not a plain argument")?;
    let indexing = |node: Node<'_>| {
        let node =
            node.parent().filter(|up| up.kind() == "parenthesized_expression").unwrap_or(node);
        let subscript = node.parent().filter(|up| up.child_by_field_name("value") == Some(node));
        subscript.filter(|it| it.kind() == "subscript").map(|it| node.end_byte()..it.end_byte())
    };
    let mut patch = Patch {
        summary: format!("slice the input of `{op}`, and not its result"),
        assumes: vec!["each row of the result comes from the same row of the input"],
        ..Patch::default()
    };
    let mut indexes = Vec::from_iter(indexing(operation));
    if indexes.is_empty() {
        let statement = statement_of(operation);
        let target = assignment(statement)
            .filter(|(target, value)| *value == operation && target.kind() == "identifier");
        let name = module.text(target.ok_or("the result is sliced in another function")?.0);
        // Up to the statement that next sets the variable, whose right side still reads this value.
        let later = |node: &Node<'_>| {
            node.start_byte() >= statement.end_byte() && overlap(module.text(*node), name)
        };
        let next = module.writes(scope_of(statement)).into_iter().find(later);
        let end = next.map_or(usize::MAX, |write| statement_of(write).end_byte());
        for read in module
            .reads(scope_of(statement))
            .into_iter()
            .filter(later)
            .filter(|it| it.start_byte() < end)
        {
            indexes.push(
                indexing(read)
                    .ok_or_else(|| format!("line {} passes all of `{name}` on", line(read)))?,
            );
        }
        patch.dropped.push(name.to_owned());
    }
    let text = |range: &std::ops::Range<usize>| &module.file.text[range.clone()];
    let index = indexes.first().map(text).ok_or("the result is sliced in another function")?;
    if indexes.iter().any(|other| text(other) != index) {
        return Err("several different slices of it are read".to_owned());
    }
    let is_simple = matches!(
        input.kind(),
        "identifier" | "attribute" | "call" | "subscript" | "parenthesized_expression"
    );
    let (open, close) = if is_simple { ("", "") } else { ("(", ")") };
    patch.edits.push(
        module.replace(input.byte_range(), format!("{open}{}{close}{index}", module.text(input))),
    );
    patch.edits.extend(indexes.into_iter().map(|range| module.replace(range, "")));
    Ok(patch)
}

pub(super) fn skip_attention_weights(finding: &Finding, module: &Module) -> Attempt {
    let call = module.site(finding)?;
    let is_given = |it: &Node<'_>| {
        it.kind() == "keyword_argument" && module.field(*it, "name") == "need_weights"
    };
    let edit = match descendants(call).find(is_given).and_then(|it| it.child_by_field_name("value"))
    {
        Some(value) => module.replace(value.byte_range(), "False"),
        None if call.kind() == "call" && arguments(call).len() >= 3 => {
            module.add_argument(call, "need_weights=False")
        }
        None => return Err("the line does not call the attention itself".to_owned()),
    };
    Ok(Patch {
        summary: "tell attention not to return its weights".to_owned(),
        assumes: vec![UNSEEN_BRANCH],
        edits: vec![edit],
        ..Patch::default()
    })
}
