//! Uses one result in place of an equal one.

use dltop_analysis::{Finding, Place};

use super::Attempt;
use super::module::{Module, arguments, assignment, scope_of, statement_of};
use super::names::overlap;
use crate::syntax::{children, contains, line};
use crate::{Patch, Sources};

pub(super) fn reuse(first: &Place, second: &Place, sources: &dyn Sources) -> Attempt {
    let module = Module::to_edit(second, sources)?;
    let (first, second) = (module.operation(first, "")?, module.operation(second, "")?);
    let code = |node| module.text(node).split_whitespace().collect::<String>();
    if code(first) != code(second) || scope_of(first) != scope_of(second) {
        return Err("the two calls are not the same expression in one function".to_owned());
    }
    let (earlier, later) = (statement_of(first), statement_of(second));
    if !earlier.parent().is_some_and(|block| contains(block, second))
        || first.start_byte() > second.start_byte()
    {
        return Err(format!(
            "line {} does not always run before line {}",
            line(first),
            line(second)
        ));
    }
    let is_rebound = |name: &str| {
        let between = earlier.end_byte()..later.start_byte();
        let writes = module.writes(scope_of(first));
        writes
            .iter()
            .any(|it| between.contains(&it.start_byte()) && overlap(module.text(*it), name))
    };
    let variable = |statement, call| {
        let (target, value) = assignment(statement)?;
        (value == call && target.kind() == "identifier").then(|| module.text(target))
    };
    let mut patch = Patch {
        summary: format!("use the result of line {} again", line(first)),
        assumes: vec![
            "nothing that it reads changes between the two calls",
            "neither result has a hook",
        ],
        ..Patch::default()
    };
    match variable(earlier, first).filter(|name| !is_rebound(name)) {
        Some(name)
            if variable(later, second) == Some(name)
                && later.parent().is_some_and(|it| children(it).count() > 1) =>
        {
            patch.edits.push(module.remove(later)?);
        }
        Some(name) => patch.edits.push(module.replace(second.byte_range(), name)),
        None => {
            let callee = Some(module.callee(first).trim_matches('_')).filter(|it| !it.is_empty());
            let name =
                module.new_name(&format!("{}_output", callee.unwrap_or("shared")).to_lowercase());
            let lines = format!("{}{name} = {}\n", module.indent(earlier), module.text(first));
            patch.edits.push(module.insert_above(earlier, lines)?);
            patch
                .edits
                .extend([first, second].map(|call| module.replace(call.byte_range(), &name)));
        }
    }
    Ok(patch)
}

pub(super) fn shallow_copy(finding: &Finding, module: &Module) -> Attempt {
    let call = module.site(finding)?;
    let function =
        call.child_by_field_name("function").filter(|_| module.callee(call) == "deepcopy");
    let function = function
        .filter(|_| arguments(call).len() == 1)
        .ok_or("the line does not call `deepcopy` itself")?;
    let edits = match function.child_by_field_name("attribute") {
        Some(name) => vec![module.replace(name.byte_range(), "copy")],
        None => {
            let renamed = module.replace(function.byte_range(), "copy");
            module.import("from copy import copy").into_iter().chain([renamed]).collect()
        }
    };
    Ok(Patch {
        summary: "make a shallow copy".to_owned(),
        assumes: vec!["nothing inside the copy is changed in place, at any depth"],
        edits,
        ..Patch::default()
    })
}
