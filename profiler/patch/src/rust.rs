//! Moves a `let` out of its loop, in a program on the runtime.

use dltop_analysis::{Finding, Remedy};
use tree_sitter::Node;

use crate::syntax::{Parsed, ancestors, contains, descendants, line};
use crate::{Patch, Refusal, Sources};

const LOOPS: [&str; 3] = ["for_expression", "while_expression", "loop_expression"];

pub(crate) fn hoist(finding: &Finding, sources: &dyn Sources) -> Result<Patch, Refusal> {
    let (Remedy::Hoist { distinct_results: ..=1, .. }, Some(place)) =
        (&finding.remedy, finding.the_loop())
    else {
        return Err("in Rust, dltop writes only plain hoists".to_owned());
    };
    if !sources.is_editable(place) {
        return Err("the loop is not in your code".to_owned());
    }
    let source = Parsed::new(place, sources, &tree_sitter_rust::LANGUAGE.into())?;
    let the_loop = descendants(source.root())
        .find(|node| LOOPS.contains(&node.kind()) && line(*node) == place.line)
        .ok_or("the loop is not where the trace says")?;
    let mut lets: Vec<Node<'_>> = Vec::new();
    for site in &finding.sites {
        let holds_it = |node: &Node<'_>| {
            node.kind() == "let_declaration"
                && (line(*node)..=node.end_position().row as u32 + 1).contains(&site.place.line)
        };
        let found = descendants(the_loop).filter(holds_it).last();
        let found = found.filter(|_| site.place.file == place.file);
        lets.push(found.ok_or_else(|| format!("{} is no `let` in the loop itself", site.place))?);
    }
    lets.sort_by_key(Node::start_byte);
    lets.dedup();

    let identifiers = |node| descendants(node).filter(|it| it.kind() == "identifier");
    let changing = descendants(the_loop).filter(|node| !lets.contains(node)).filter_map(|node| {
        match node.kind() {
            "let_declaration" | "for_expression" | "let_condition" => {
                node.child_by_field_name("pattern")
            }
            "assignment_expression" | "compound_assignment_expr" => {
                node.child_by_field_name("left")
            }
            "closure_parameters" | "match_pattern" => Some(node),
            _ => None,
        }
    });
    let changing: Vec<_> = changing.flat_map(identifiers).map(|it| source.text(it)).collect();
    let statement =
        the_loop.parent().filter(|it| it.kind() == "expression_statement").unwrap_or(the_loop);
    let (mut patch, mut lines) = (Patch::default(), String::new());
    for &declaration in &lets {
        if let Some(name) = identifiers(declaration).find(|it| changing.contains(&source.text(*it)))
        {
            return Err(format!("`{}` changes in the loop", source.text(name)));
        }
        let mut around = ancestors(declaration).skip(1).take_while(|it| contains(the_loop, *it));
        if around.any(|it| {
            !["block", "expression_statement"].contains(&it.kind()) && !LOOPS.contains(&it.kind())
        }) || source.text(declaration).starts_with("let mut ")
        {
            return Err(format!(
                "line {} is not a plain `let` that runs on every pass",
                line(declaration)
            ));
        }
        lines += &source.moved(declaration, declaration, source.indent(statement))?;
        patch.edits.push(source.remove(declaration)?);
    }
    patch.edits.push(source.insert_above(statement, lines)?);
    patch.summary = format!("hoist above the loop at line {}", place.line);
    patch.assumes =
        vec!["the loop only borrows the value, and nothing that it reads changes there"];
    Ok(patch)
}
