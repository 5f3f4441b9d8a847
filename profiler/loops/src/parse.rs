//! Picks the regions that matter out of a syntax tree.

use tree_sitter::{Node, Parser, Point};

use crate::{Kind, Position, Region, SourceOutline};

/// Longer files are generated, and not worth the wait.
const MAX_FILE_BYTES: usize = 2 << 20;

/// The methods that call their closure once for each item.
const ADAPTERS: [&str; 8] =
    ["map", "for_each", "try_for_each", "fold", "try_fold", "filter_map", "flat_map", "scan"];

pub(crate) fn outline(path: &str, text: &str) -> SourceOutline {
    let mut outline = SourceOutline::default();
    walk(path, text, &mut |node| {
        add(node, text, &mut outline);
        true
    });
    outline
}

/// Calls `visit` on each node in order, descending into those for which it returns `true`.
pub(crate) fn walk(path: &str, text: &str, visit: &mut dyn FnMut(Node<'_>) -> bool) -> Option<()> {
    if text.len() > MAX_FILE_BYTES {
        return None;
    }
    let language = if path.ends_with(".rs") {
        tree_sitter_rust::LANGUAGE
    } else {
        tree_sitter_python::LANGUAGE
    };
    let mut parser = Parser::new();
    parser.set_language(&language.into()).ok()?;
    let tree = parser.parse(text, None)?;

    let mut cursor = tree.walk();
    loop {
        if !(visit(cursor.node()) && cursor.goto_first_child()) {
            while !cursor.goto_next_sibling() {
                if !cursor.goto_parent() {
                    return Some(());
                }
            }
        }
    }
}

fn add(node: Node<'_>, text: &str, outline: &mut SourceOutline) -> Option<()> {
    let SourceOutline { regions, comments, long_statements, exits, guarded } = outline;
    let lines = position(node.start_position()).line..=position(node.end_position()).line;
    if ["while", "break", "return"].contains(&node.kind()) {
        exits.push(*lines.start());
    }
    if lines.start() < lines.end() && is_simple_statement(node) {
        long_statements.push(lines);
    }
    let body = || node.child_by_field_name("body");
    if catches_errors(node, text) {
        guarded.push(position(body()?.start_position())..position(body()?.end_position()));
    }
    let mut push = |kind, line_of: Node<'_>, first: Node<'_>, last: Node<'_>| {
        let start = position(first.start_position());
        let end = position(last.end_position());
        regions.push(Region { kind, line: position(line_of.start_position()).line, start, end });
    };
    match node.kind() {
        // A header counts as inside: it fetches the next item. An `else` clause does not.
        "for_statement" => push(Kind::For(position(body()?.start_position())), node, node, body()?),
        "with_statement" => {
            let clause = node.named_child(0)?;
            let items = clause
                .named_children(&mut clause.walk())
                .filter(|item| item.kind() == "with_item")
                .count();
            push(Kind::With(items), node, body()?, body()?);
        }
        "while_statement" | "for_expression" | "while_expression" | "loop_expression" => {
            push(Kind::Loop, node, node, body()?);
        }
        "list_comprehension"
        | "set_comprehension"
        | "dictionary_comprehension"
        | "generator_expression" => push(Kind::Comprehension, node, node, node),
        "function_definition" | "class_definition" | "function_item" => {
            let name = text.get(node.child_by_field_name("name")?.byte_range())?;
            push(Kind::Function(name.to_owned()), node, body()?, body()?);
        }
        "comment" | "line_comment" => comments.push(position(node.start_position())),
        "lambda" => push(Kind::Anonymous, node, body()?, body()?),
        "closure_expression" => {
            push(Kind::Anonymous, node, body()?, body()?);
            let call = node.parent()?.parent()?;
            let method = call.child_by_field_name("function")?.child_by_field_name("field")?;
            if ADAPTERS.contains(&text.get(method.byte_range())?) {
                push(Kind::Loop, call, body()?, body()?);
            }
        }
        _ => {}
    }
    Some(())
}

/// Whether it is a `try` with a handler, or a `with` that swallows or expects an error.
fn catches_errors(node: Node<'_>, text: &str) -> bool {
    match node.kind() {
        "try_statement" => node
            .children(&mut node.walk())
            .any(|it| it.kind().starts_with("except") && may_catch_value_error(it, text)),
        "with_statement" => {
            let items = node.named_child(0).and_then(|clause| text.get(clause.byte_range()));
            let catchers = ["suppress(", "raises(", "assertRaises"];
            items.is_some_and(|items| catchers.iter().any(|name| items.contains(name)))
        }
        _ => false,
    }
}

/// Whether an `except` clause could catch an error that an op raises about its inputs.
fn may_catch_value_error(handler: Node<'_>, text: &str) -> bool {
    const OTHERS: [&str; 5] =
        ["OutOfMemoryError", "KeyboardInterrupt", "SystemExit", "StopIteration", "ImportError"];
    let caught = handler.named_child(0).filter(|it| it.kind() != "block");
    caught.and_then(|it| text.get(it.byte_range())?.split(" as ").next()).is_none_or(|classes| {
        let mut classes = classes.split(['(', ',', ')']).map(str::trim);
        classes.any(|class| !class.is_empty() && !OTHERS.iter().any(|it| class.ends_with(it)))
    })
}

/// Whether a node is directly in a block, and has no block of its own.
fn is_simple_statement(node: Node<'_>) -> bool {
    let has_block =
        |node: Node<'_>| node.children(&mut node.walk()).any(|child| child.kind() == "block");
    let wraps_block = || node.named_child(0).is_some_and(has_block);
    node.parent().is_some_and(|parent| ["block", "module"].contains(&parent.kind()))
        && !["decorated_definition", "comment"].contains(&node.kind())
        && !has_block(node)
        && !wraps_block()
}

fn position(point: Point) -> Position {
    Position { line: point.row as u32 + 1, column: point.column as u32 + 1 }
}
