//! Collects the parts of a growing tensor in a list, and joins them after the loop.

use dltop_analysis::Finding;

use super::Attempt;
use super::module::{Module, arguments, assignment, statement_of};
use crate::Patch;
use crate::syntax::{children, line};

pub(super) fn join_once(finding: &Finding, module: &Module) -> Attempt {
    let mut patch = Patch {
        summary: "join the parts once, after the loop".to_owned(),
        assumes: vec![
            "no part is changed in place after it has been added",
            "nothing reads the whole before the loop ends",
        ],
        ..Patch::default()
    };
    for site in &finding.sites {
        let call = module.operation(&site.place, site.op.as_deref().unwrap_or_default())?;
        let (the_loop, statement) = (module.loop_around(finding, call)?, statement_of(call));
        let not_plain =
            || format!("line {} is not of the form `all = cat([all, part])`", line(call));
        let (target, _) =
            assignment(statement).filter(|(_, value)| *value == call).ok_or_else(not_plain)?;
        let list =
            arguments(call).first().copied().filter(|it| matches!(it.kind(), "list" | "tuple"));
        let list = list.ok_or_else(not_plain)?;
        let whole = module.text(target);
        let part = match children(list).collect::<Vec<_>>()[..] {
            [first, part] if module.text(first) == whole && part.kind() != "list_splat" => part,
            _ => return Err(not_plain()),
        };
        let last_name = whole.rsplit(['.', '[']).next().unwrap_or(whole);
        let base: String =
            last_name.chars().filter(|it| it.is_alphanumeric() || *it == '_').collect();
        let parts = module.new_name(&format!("{base}_parts"));
        let (indent, text) = (module.indent(the_loop), &module.file.text);
        let [before, after] =
            [call.start_byte()..list.start_byte(), list.end_byte()..call.end_byte()]
                .map(|it| &text[it]);
        patch.edits.extend([
            module.insert_above(the_loop, format!("{indent}{parts} = []\n"))?,
            module
                .replace(statement.byte_range(), format!("{parts}.append({})", module.text(part))),
            module.insert_below(
                the_loop,
                &format!("{indent}{whole} = {before}[{whole}, *{parts}]{after}\n"),
            ),
        ]);
        patch.deferred.push(base);
    }
    Ok(patch)
}
