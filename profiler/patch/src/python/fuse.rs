//! Rewrites a chain of elementwise ops so that it makes fewer tensors.

use dltop_analysis::{Finding, Remedy};
use tree_sitter::Node;

use super::Attempt;
use super::module::{Module, arguments, assignment, receiver, statement_of, without_parentheses};
use crate::Patch;
use crate::syntax::{contains, descendants};

pub(super) fn in_place(finding: &Finding, module: &Module) -> Attempt {
    let spans = module.spans(finding);
    let in_place: &[_] =
        if let Remedy::Fuse { in_place, .. } = &finding.remedy { in_place } else { &[] };
    let chain = Chain {
        module,
        spans: &spans,
        in_place: in_place.iter().map(|it| it.trim_end_matches('_')).collect(),
    };
    let mut patch = Patch { summary: "compute it in place".to_owned(), ..Patch::default() };
    for &span in
        spans.iter().filter(|it| spans.iter().all(|other| other == *it || !contains(*other, **it)))
    {
        let statement = statement_of(span);
        if let Some(text) = moving_average(module, statement) {
            patch.edits.push(module.replace(statement.byte_range(), text));
            continue;
        }
        // The op that reads the last temporary is no span, as its own result stays.
        let outer = crate::syntax::ancestors(span).skip(1).find(|it| {
            !matches!(it.kind(), "parenthesized_expression" | "argument_list" | "attribute")
        });
        let rewritten =
            outer.into_iter().chain([span]).find_map(|node| Some((node, chain.rewrite(node)?)));
        patch.edits.extend(rewritten.map(|(node, text)| module.replace(node.byte_range(), text)));
    }
    match patch.edits.is_empty() {
        true => Err("the chain is not one expression that has an in-place form".to_owned()),
        false => Ok(patch),
    }
}

fn operands<'a>(module: &Module, node: Node<'a>, operator: &str) -> Option<[Node<'a>; 2]> {
    let node = without_parentheses(node);
    let sides = [node.child_by_field_name("left")?, node.child_by_field_name("right")?];
    (node.kind() == "binary_operator" && module.field(node, "operator") == operator)
        .then_some(sides)
}

/// `x.mul_(a).add_(y, alpha=b)` for a statement that copies `a * x + b * y` into `x`. One that rebinds `x`
/// still makes one tensor, since something else may hold the old one.
fn moving_average(module: &Module, statement: Node<'_>) -> Option<String> {
    let (target, value) = assignment(statement).or_else(|| {
        let call = statement.named_child(0).filter(|it| module.callee(*it) == "copy_")?;
        receiver(call).zip(arguments(call).first().copied())
    })?;
    let bare = |node: Node<'_>| module.text(without_parentheses(node));
    let is_target = |node: &Node<'_>| {
        bare(*node).trim_end_matches(".data") == bare(target).trim_end_matches(".data")
    };
    let [first, second] = operands(module, value, "+")?.map(|term| operands(module, term, "*"));
    let (own, other) =
        if first?.iter().any(is_target) { (first?, second?) } else { (second?, first?) };
    let decay =
        if is_target(&own[0]) { own[1] } else { Some(own[0]).filter(|_| is_target(&own[1]))? };
    // One weight is a number, or is written in terms of the other.
    let is_weight = |node: Node<'_>| {
        let has = |whole: Node<'_>, part: Node<'_>| {
            descendants(whole).any(|it| module.text(it) == bare(part))
        };
        matches!(node.kind(), "float" | "integer") || has(node, decay) || has(decay, node)
    };
    let (weight, addend) = if is_weight(other[0]) {
        (other[0], other[1])
    } else {
        (Some(other[1]).filter(|it| is_weight(*it))?, other[0])
    };
    let [target, decay, addend, weight] = [target, decay, addend, weight].map(bare);
    let scaled = if assignment(statement).is_some() {
        format!("{target} = {target}.mul")
    } else {
        format!("{target}.mul_")
    };
    Some(format!("{scaled}({decay}).add_({addend}, alpha={weight})"))
}

struct Chain<'a> {
    module: &'a Module,
    spans: &'a [Node<'a>],
    /// The ops that may write into their input.
    in_place: Vec<&'a str>,
}

impl<'a> Chain<'a> {
    /// An operation as a method that writes into the temporary which it reads, if it reads one.
    fn rewrite(&self, node: Node<'a>) -> Option<String> {
        let module = self.module;
        let is_temporary = |it: &Node<'a>| self.spans.contains(&without_parentheses(*it));
        let (name, mut all) = match node.kind() {
            "binary_operator" => {
                let names = [("+", "add"), ("-", "sub"), ("*", "mul"), ("/", "div"), ("**", "pow")];
                let &(operator, name) =
                    names.iter().find(|it| it.0 == module.field(node, "operator"))?;
                (name, operands(module, node, operator)?.to_vec())
            }
            "call" => (
                module.callee(node),
                receiver(node).into_iter().filter(is_temporary).chain(arguments(node)).collect(),
            ),
            _ => return None,
        };
        if matches!(name, "add" | "mul") && all.len() == 2 && !is_temporary(&all[0]) {
            all.reverse();
        }
        let (first, others) = all
            .split_first()
            .filter(|(first, _)| is_temporary(first) && self.in_place.contains(&name))?;
        let first = without_parentheses(*first);
        let object = self.rewrite(first).unwrap_or_else(|| match first.kind() {
            "call" => module.text(first).to_owned(),
            _ => format!("({})", module.text(first)),
        });
        let others = others.iter().map(|it| without_parentheses(*it));
        let others = others.map(|it| {
            self.rewrite(it)
                .filter(|_| is_temporary(&it))
                .unwrap_or_else(|| module.text(it).to_owned())
        });
        Some(format!("{object}.{name}_({})", others.collect::<Vec<_>>().join(", ")))
    }
}
