//! Moves the loading of a file into a function that remembers its result.

use dltop_analysis::Finding;

use super::Attempt;
use super::module::{Module, assignment, statement_of};
use crate::Patch;
use crate::syntax::{ancestors, children, contains, line};

pub(super) fn once(finding: &Finding, module: &Module) -> Attempt {
    let site = module.site(finding)?;
    let statement = statement_of(site);
    // Either `x = load(path)`, or that as the only statement under `with open(path) as file:`.
    let body =
        statement.child_by_field_name("body").filter(|_| statement.kind() == "with_statement");
    let inner = body.map_or(vec![statement], |body| children(body).collect());
    let only = inner.first().filter(|_| inner.len() == 1).and_then(|it| assignment(*it));
    let (target, value) =
        only.ok_or_else(|| format!("line {} does more than load into one variable", line(site)))?;
    let clause = body.and_then(|_| children(statement).next());

    let own: Vec<_> =
        clause.into_iter().flat_map(|it| module.writes(it)).map(|it| module.text(it)).collect();
    let mut inputs = Vec::new();
    for read in clause.into_iter().chain([value]).flat_map(|part| module.inputs(part)) {
        let is_called =
            read.parent().and_then(|up| up.child_by_field_name("function")) == Some(read);
        let input = read.child_by_field_name("object").filter(|_| is_called).unwrap_or(read);
        let text = module.text(input);
        if text == "self" || input.kind() == "call" {
            return Err("the load calls a method of its object".to_owned());
        }
        if !own.contains(&text) && !inputs.contains(&text) {
            inputs.push(text);
        }
    }
    let last_name =
        |chain: &str| chain.rsplit('.').next().unwrap_or_default().trim_matches('_').to_owned();
    let parameters: Vec<_> = inputs.iter().map(|it| last_name(it)).collect();
    if parameters.iter().enumerate().any(|(at, it)| parameters[..at].contains(it)) {
        return Err("two of its arguments have one name".to_owned());
    }
    let with_parameters = |node: tree_sitter::Node<'_>| {
        let mut text = module.text(node).to_owned();
        for read in module.reads(node).into_iter().rev().filter(|it| contains(node, *it)) {
            let starts = |input: &&&str| super::names::overlap(module.text(read), input);
            if let Some(input) = inputs.iter().find(starts) {
                let at = read.start_byte() - node.start_byte();
                text.replace_range(
                    at..at + input.len().min(module.text(read).len()),
                    &last_name(input),
                );
            }
        }
        text
    };

    let what = Some(last_name(module.text(target)))
        .filter(|it| it.chars().all(|c| c.is_alphanumeric() || c == '_'));
    let name = module.new_name(&format!("load_{}", what.as_deref().unwrap_or("file")));
    let unit = module.indent_unit();
    let returns = format!("return {}", with_parameters(value));
    let code = clause.map_or(returns.clone(), |it| {
        format!("with {}:\n{unit}{unit}{returns}", with_parameters(it))
    });
    let function =
        format!("@functools.cache\ndef {name}({}):\n{unit}{code}\n\n\n", parameters.join(", "));
    let top =
        ancestors(statement).find(|it| it.parent() == Some(module.root())).unwrap_or(statement);
    let call = format!("{} = {name}({})", module.text(target), inputs.join(", "));
    let edits = [module.insert_above(top, function)?, module.replace(statement.byte_range(), call)];
    Ok(Patch {
        summary: "load it once".to_owned(),
        assumes: vec![
            "the file does not change during a run",
            "nothing changes what was loaded in place",
        ],
        edits: module.import("import functools").into_iter().chain(edits).collect(),
        ..Patch::default()
    })
}
