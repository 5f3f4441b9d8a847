//! Runs statements under a context manager, or turns a setting off.

use dltop_analysis::Finding;
use tree_sitter::Node;

use super::Attempt;
use super::module::{Module, arguments, assignment, is_loop, scope_of, statement_of};
use crate::syntax::{ancestors, children, contains, descendants, line};
use crate::{Edit, Patch, Refusal, Sources};

/// Puts the statements of one block, from `first` to `last`, under `with context:`.
fn wrap(
    module: &Module,
    first: Node<'_>,
    last: Node<'_>,
    context: &str,
) -> Result<Vec<Edit>, Refusal> {
    let (indent, unit) = (module.indent(first), module.indent_unit());
    module.moved(first, last, indent)?;
    let range = module.lines(first)?.start..module.lines(last)?.end;
    // Each line gets its own edit, so that another patch can change what is on it.
    let mut edits = vec![module.insert(range.start, format!("{indent}with {context}:\n"))];
    let mut start = range.start;
    for text in module.file.text[range].split_inclusive('\n') {
        if !text.trim().is_empty() {
            edits.push(module.insert(start, unit));
        }
        start += text.len();
    }
    Ok(edits)
}

pub(super) fn no_grad(finding: &Finding, module: &Module) -> Attempt {
    let site = module.site(finding)?;
    let others = finding.sites.iter().filter_map(|it| module.operation(&it.place, "").ok());
    let calls: Vec<_> = others.filter(|it| scope_of(*it) == scope_of(site)).collect();
    let is_common = |it: &Node<'_>| {
        matches!(it.kind(), "block" | "module") && calls.iter().all(|call| contains(*it, *call))
    };
    let block = ancestors(site).find(is_common).ok_or("its lines are in no one block")?;
    let statements: Vec<_> =
        children(block).filter(|it| calls.iter().any(|call| contains(*it, *call))).collect();
    let (Some(&first), Some(&last)) = (statements.first(), statements.last()) else {
        return Err("its lines are in no one block".to_owned());
    };
    let may_train =
        |it: &Node<'_>| module.callee(*it) == "backward" && it.start_byte() > first.start_byte();
    let is_tested =
        |it: &Node<'_>| ancestors(*it).any(|up| up.kind() == "if_statement" && contains(block, up));
    let is_detached = |call: &Node<'_>| {
        call.parent().and_then(|it| it.parent()).is_some_and(|it| module.callee(it) == "detach")
    };
    if let Some(call) = descendants(block).filter(may_train).find(is_tested)
        && !calls.iter().all(is_detached)
    {
        return Err(format!("line {} may differentiate it", line(call)));
    }
    let (torch, import) = module.torch();
    Ok(Patch {
        summary: "run it with gradients off".to_owned(),
        assumes: vec!["no branch that this run did not take differentiates it"],
        edits: import
            .into_iter()
            .chain(wrap(module, first, last, &format!("{torch}.no_grad()"))?)
            .collect(),
        ..Patch::default()
    })
}

pub(super) fn cache_weights(finding: &Finding, sources: &dyn Sources) -> Attempt {
    let place = finding.the_loop().ok_or("it is in no loop")?;
    let module = Module::to_edit(place, sources)?;
    let the_loop = module.loop_at(place)?;
    let (torch, import) = module.torch();
    let context = format!("{torch}.nn.utils.parametrize.cached()");
    let block = the_loop.parent().filter(|it| children(*it).count() == 1);
    let around = block.and_then(|it| it.parent()).filter(|it| it.kind() == "with_statement");
    let edits = match around
        .and_then(|it| children(it).next())
        .and_then(|clause| children(clause).last())
    {
        Some(item) => vec![module.insert(item.end_byte(), format!(", {context}"))],
        None => wrap(&module, the_loop, the_loop, &context)?,
    };
    Ok(Patch {
        summary: format!("compute the weights once for the loop at line {}", line(the_loop)),
        assumes: vec!["no parametrised weight of any model changes in that loop"],
        edits: import.into_iter().chain(edits).collect(),
        ..Patch::default()
    })
}

pub(super) fn no_sync(finding: &Finding, module: &Module) -> Attempt {
    let backward = statement_of(module.site(finding)?);
    let block = backward
        .parent()
        .filter(|it| it.parent().is_some_and(is_loop))
        .ok_or("`backward` is not directly in a loop")?;
    let wrapped = descendants(module.root())
        .filter_map(assignment)
        .filter(|(_, value)| matches!(module.callee(*value), "DistributedDataParallel" | "DDP"));
    let calls = |statement: Node<'_>, model: &str| {
        descendants(statement).any(|it| module.field(it, "function") == model)
    };
    let earlier = || children(block).take_while(|it| it.start_byte() <= backward.start_byte());
    let mut models = wrapped.map(|(target, _)| module.text(target));
    let found = models.find_map(|model| Some((model, earlier().find(|it| calls(*it, model))?)));
    let (model, forward) =
        found.ok_or("the loop does not call a DDP model that this file makes")?;
    let steps = |it: &Node<'_>| descendants(*it).any(|call| module.callee(call) == "step");
    let update = children(block).filter(|it| it.start_byte() > backward.start_byte()).find(steps);
    let test = update
        .filter(|it| it.kind() == "if_statement")
        .and_then(|it| it.child_by_field_name("condition"));
    let test = test.ok_or("no `if` in the loop says which passes update")?;
    let between = forward.start_byte()..test.start_byte();
    let is_set_later = |read: Node<'_>| {
        let writes = module.writes(block);
        writes
            .iter()
            .any(|it| between.contains(&it.start_byte()) && module.text(*it) == module.text(read))
    };
    if module.reads(test).into_iter().any(is_set_later) {
        return Err("which passes update is known only after the backward pass".to_owned());
    }
    let context =
        format!("contextlib.nullcontext() if {} else {model}.no_sync()", module.text(test));
    Ok(Patch {
        summary: "reduce the gradients only in the pass that updates".to_owned(),
        assumes: vec!["nothing reads the gradients between updates"],
        edits: module
            .import("import contextlib")
            .into_iter()
            .chain(wrap(module, forward, backward, &context)?)
            .collect(),
        ..Patch::default()
    })
}

pub(super) fn switch_off(finding: &Finding, module: &Module) -> Attempt {
    let call = module.site(finding)?;
    let flag = arguments(call).first().map(|it| it.child_by_field_name("value").unwrap_or(*it));
    let flag = flag.filter(|it| it.kind() == "true" && module.callee(call) == "set_detect_anomaly");
    let flag = flag.ok_or("only you know whether the setting is needed")?;
    Ok(Patch {
        summary: "turn anomaly detection off".to_owned(),
        assumes: vec!["you are not looking for a NaN just now"],
        edits: vec![module.replace(flag.byte_range(), "False")],
        ..Patch::default()
    })
}
