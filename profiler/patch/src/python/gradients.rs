//! Computes only the gradients that are applied, and cuts results off from their graphs.

use dltop_analysis::{Finding, Place};
use tree_sitter::Node;

use super::Attempt;
use super::module::{
    Module, arguments, assignment, receiver, scope_of, statement_of, without_parentheses,
};
use crate::syntax::{children, descendants, line};
use crate::{Patch, Refusal, Sources};

/// Names the parameters as the optimiser's constructor does.
pub(super) fn of_the_model(finding: &Finding, module: &Module) -> Attempt {
    let (call, optimizer) = backward_and_its_optimizer(finding, module)?;
    let made =
        descendants(module.root()).filter_map(assignment).flat_map(
            |(target, value)| match children(target).count() {
                _ if !target.kind().contains("pattern") => vec![(target, value)],
                _ => children(target).zip(children(without_parentheses(value))).collect(),
            },
        );
    let mut made: Vec<_> = made.filter(|(target, _)| module.text(*target) == optimizer).collect();
    made.dedup();
    let [(_, constructor)] = made[..] else {
        return Err(format!("`{optimizer}` is not made in one place of this file"));
    };
    let is_in_reach = |it: &Node<'_>| {
        scope_of(*it) == scope_of(call)
            || scope_of(*it) == module.root()
            || module.text(*it).starts_with("self.")
    };
    let inputs = match arguments(constructor).first().filter(|it| is_in_reach(it)) {
        Some(&first) if module.callee(first) == "parameters" => {
            format!("list({})", module.text(first))
        }
        Some(&first)
            if first.kind() == "list" && children(first).all(|it| it.kind() != "dictionary") =>
        {
            module.text(first).to_owned()
        }
        _ => return Err(format!("the parameters of `{optimizer}` have no plain name")),
    };
    Ok(with_inputs(module, call, optimizer, &inputs))
}

/// Takes them from the optimiser itself.
pub(super) fn of_the_optimizer(finding: &Finding, module: &Module) -> Attempt {
    let (call, optimizer) = backward_and_its_optimizer(finding, module)?;
    let (statement, name) = (statement_of(call), module.new_name("trained"));
    let all = format!("p for group in {optimizer}.param_groups for p in group[\"params\"]");
    let line = format!("{}{name} = [{all} if p.requires_grad]\n", module.indent(statement));
    let mut patch = with_inputs(module, call, optimizer, &name);
    patch.edits.push(module.insert_above(statement, line)?);
    Ok(patch)
}

fn with_inputs(module: &Module, call: Node<'_>, optimizer: &str, inputs: &str) -> Patch {
    Patch {
        summary: format!("compute only the gradients that `{optimizer}` applies"),
        assumes: vec!["nothing else reads the other gradients, and no hook or DDP waits for them"],
        edits: vec![module.add_argument(call, &format!("inputs={inputs}"))],
        ..Patch::default()
    }
}

/// The call, and the one optimiser that steps between it and the next backward pass.
fn backward_and_its_optimizer<'a>(
    finding: &Finding,
    module: &'a Module,
) -> Result<(Node<'a>, &'a str), Refusal> {
    let call = module.site(finding)?;
    if module.callee(call) != "backward" || module.has_keyword(call, "inputs") {
        return Err("the line is no plain call of `backward`".to_owned());
    }
    let later = descendants(scope_of(call))
        .filter(|it| it.start_byte() >= call.end_byte() && scope_of(*it) == scope_of(call));
    let steps = later
        .take_while(|it| module.callee(*it) != "backward")
        .filter(|it| module.callee(*it) == "step");
    // A gradient scaler is given the optimiser, and a schedule's or an environment's `step` is none.
    let stepped = steps.filter_map(|step| arguments(step).first().copied().or(receiver(step)));
    let stepped = stepped
        .map(|it| module.text(it))
        .filter(|name| module.file.text.contains(&format!("{name}.zero_grad(")));
    let mut stepped: Vec<_> = stepped.collect();
    stepped.dedup();
    match stepped[..] {
        [optimizer] => Ok((call, optimizer)),
        _ => {
            Err("it is not followed by the step of one optimiser whose `zero_grad` this file calls"
                .to_owned())
        }
    }
}

pub(super) fn detach(finding: &Finding, carrier: Option<&Place>, sources: &dyn Sources) -> Attempt {
    let place = carrier.or(finding.user_site.as_ref()).ok_or("no line of yours keeps the graph")?;
    let module = Module::to_edit(place, sources)?;
    let operation = module.operation(place, "")?;
    let statement = statement_of(operation);
    let kept = match (carrier, operation.kind()) {
        (Some(_), "augmented_assignment") => operation.child_by_field_name("right"),
        (Some(_), "binary_operator") => {
            let total = assignment(statement).map(|(target, _)| module.text(target));
            let [left, right] = ["left", "right"].map(|side| operation.child_by_field_name(side));
            right.filter(|_| left.map(|it| module.text(it)) == total)
        }
        (Some(_), _) => None,
        (None, _) => {
            let block = statement.parent().unwrap_or(statement);
            let appended =
                descendants(block).filter(|it| module.callee(*it) == "append").flat_map(arguments);
            Some(Vec::from_iter(appended)).filter(|all| all.len() == 1).map(|all| all[0])
        }
    };
    let kept = kept.ok_or("no one total or list in that loop keeps the graph")?;
    let edits = match kept.kind() {
        "identifier" | "attribute" | "call" | "subscript" => {
            vec![module.insert(kept.end_byte(), ".detach()")]
        }
        _ => vec![module.replace(kept.byte_range(), format!("({}).detach()", module.text(kept)))],
    };
    Ok(Patch {
        summary: format!("detach what line {} keeps", line(kept)),
        assumes: vec!["no later backward pass starts from what is kept"],
        edits,
        ..Patch::default()
    })
}
