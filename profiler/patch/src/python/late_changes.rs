//! What could change a hoisted value's inputs later in a run, though it did not in the steps that were seen.

use tree_sitter::Node;

use super::module::{Module, arguments, receiver, statement_of};
use crate::Refusal;
use crate::syntax::{children, descendants, line};

/// Calls that change no tensor.
const REPORTING: [&str; 18] = [
    "print",
    "format",
    "item",
    "float",
    "int",
    "len",
    "mean",
    "time",
    "log",
    "info",
    "debug",
    "append",
    "add_scalar",
    "set_postfix",
    "save",
    "state_dict",
    "zero_grad",
    "backward",
];

/// Fails if the loop, or a function of this file that it calls, could change what `spans` read.
pub(super) fn rule_out<'a>(
    module: &'a Module,
    the_loop: Node<'a>,
    spans: &[Node<'a>],
) -> Result<(), Refusal> {
    let refuse = |node, why| Err(format!("line {} {why}", line(node)));
    let reads: Vec<_> =
        spans.iter().flat_map(|span| module.inputs(*span)).map(|it| module.text(it)).collect();
    let is_read = |name: &str| reads.iter().any(|read| read.split('.').any(|part| part == name));
    let helpers = called_from(module, the_loop);
    // A call whose result is dropped is there for its effect.
    let has_effect = |call: &Node<'_>| {
        call.parent() == Some(statement_of(*call)) && !REPORTING.contains(&module.callee(*call))
    };
    let commands: Vec<_> =
        descendants(the_loop).filter(|it| it.kind() == "call").filter(has_effect).collect();
    let run_for_effect = helpers.iter().filter(|helper| {
        commands.iter().any(|it| module.callee(*it) == module.field(**helper, "name"))
    });
    if let Some(call) =
        [the_loop].iter().chain(run_for_effect).find_map(|it| rare_change(module, *it))
    {
        return refuse(call, "runs only on some passes, and may change what it reads");
    }
    let is_given_a_read = |call: &&Node<'_>| {
        let mut given =
            receiver(**call).into_iter().chain(arguments(**call)).map(|it| module.text(it));
        given.any(|it| {
            reads.iter().any(|read| read.strip_prefix(it).is_some_and(|rest| rest.starts_with('.')))
        })
    };
    if let Some(call) = commands.iter().find(is_given_a_read) {
        return refuse(*call, "is given an object that it reads, and may change that");
    }
    for helper in helpers {
        let is_shared =
            |it: &Node<'_>| matches!(it.kind(), "global_statement" | "nonlocal_statement");
        let outer = descendants(helper).filter(is_shared).flat_map(children);
        let attributes =
            module.writes(helper).into_iter().filter_map(|it| it.child_by_field_name("attribute"));
        if let Some(write) = outer.chain(attributes).find(|it| is_read(module.text(*it))) {
            return refuse(write, "may set what it reads, and the loop calls that code");
        }
    }
    Ok(())
}

/// The functions and methods of this file that some code may call, by their names.
fn called_from<'a>(module: &'a Module, code: Node<'a>) -> Vec<Node<'a>> {
    let mut unseen: Vec<_> =
        descendants(module.root()).filter(|it| it.kind() == "function_definition").collect();
    let (mut found, mut pending) = (Vec::new(), vec![code]);
    while let Some(caller) = pending.pop() {
        let names: Vec<_> = descendants(caller)
            .filter(|it| it.kind() == "call")
            .map(|it| module.callee(it))
            .collect();
        let is_called = |it: &mut Node<'a>| {
            let name = module.field(*it, "name");
            names.contains(&name) || matches!(name, "forward" | "__call__")
        };
        pending.extend(unseen.extract_if(.., is_called).inspect(|it| found.push(*it)));
    }
    found
}

/// A call under a test in some code, which the run may never have reached, and which does more than report.
fn rare_change<'a>(module: &Module, code: Node<'a>) -> Option<Node<'a>> {
    let branches =
        descendants(code).filter(|it| matches!(it.kind(), "if_statement" | "except_clause"));
    let bodies = branches
        .flat_map(children)
        .filter(|it| it.kind() == "block" || it.kind().ends_with("_clause"));
    bodies.flat_map(descendants).find(|it| {
        it.kind() == "augmented_assignment"
            || it.kind() == "call" && !REPORTING.contains(&module.callee(*it))
    })
}
