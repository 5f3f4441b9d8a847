//! Which variables some code reads, and which it binds.

use tree_sitter::Node;

use super::module::{Module, receiver};
use crate::syntax::{ancestors, children, descendants};

const BUILT_IN: [&str; 14] = [
    "abs", "bool", "dict", "float", "int", "len", "list", "max", "min", "open", "range", "round",
    "str", "tuple",
];
/// Methods that tell of a tensor's type, and read none of its elements.
const DESCRIBING: [&str; 4] = ["size", "dim", "numel", "stride"];

/// What a node binds or writes, if it is of a kind that does.
fn target(node: Node<'_>) -> Option<Node<'_>> {
    match node.kind() {
        "assignment" | "augmented_assignment" | "for_statement" | "for_in_clause" => {
            node.child_by_field_name("left")
        }
        "named_expression" => node.child_by_field_name("name"),
        "as_pattern_target" | "delete_statement" | "lambda_parameters" => Some(node),
        _ => None,
    }
}

/// The variables and attributes in a target, each with whether it is only indexed.
fn leaves(target: Node<'_>) -> Vec<(Node<'_>, bool)> {
    match target.kind() {
        "identifier" | "attribute" => vec![(target, false)],
        "subscript" => {
            let indexed = target.child_by_field_name("value").into_iter().flat_map(leaves);
            indexed.map(|(leaf, _)| (leaf, true)).collect()
        }
        _ => children(target).flat_map(leaves).collect(),
    }
}

/// Whether two chains such as `self.a` and `self.a.b` can be of one object.
pub(super) fn overlap(a: &str, b: &str) -> bool {
    let extends = |long: &str, short| {
        long.strip_prefix(short).is_some_and(|it| it.is_empty() || it.starts_with('.'))
    };
    extends(a, b) || extends(b, a)
}

impl Module {
    /// Each place under a node where a variable or an attribute gets a new value, or new items.
    pub fn writes<'a>(&self, node: Node<'a>) -> Vec<Node<'a>> {
        descendants(node).filter_map(target).flat_map(leaves).map(|(leaf, _)| leaf).collect()
    }

    /// The variables that a statement binds, if it binds nothing else.
    pub fn bound_names(&self, target: Node<'_>) -> Option<Vec<&str>> {
        let is_plain = |(leaf, is_indexed): (Node<'_>, bool)| {
            (leaf.kind() == "identifier" && !is_indexed).then(|| self.text(leaf))
        };
        leaves(target).into_iter().map(is_plain).collect()
    }

    /// Each variable that is read under a node, with the attributes that follow it: `self.cell.weight`.
    pub fn reads<'a>(&self, node: Node<'a>) -> Vec<Node<'a>> {
        let bound =
            descendants(node).filter(|it| it.kind() != "augmented_assignment").filter_map(target);
        let bound: Vec<_> = bound.flat_map(leaves).filter(|it| !it.1).map(|it| it.0).collect();
        let is_variable = |it: &Node<'_>| {
            let is_label =
                |field| it.parent().and_then(|up| up.child_by_field_name(field)) == Some(*it);
            it.kind() == "identifier" && !is_label("attribute") && !is_label("name")
        };
        let chain = |root: Node<'a>| {
            let attributes = ancestors(root).skip(1).take_while(|up| up.kind() == "attribute");
            attributes.last().unwrap_or(root)
        };
        descendants(node).filter(is_variable).map(chain).filter(|it| !bound.contains(it)).collect()
    }

    /// The data that an expression reads, each text once: no module, function or class.
    pub fn inputs<'a>(&self, expression: Node<'a>) -> Vec<Node<'a>> {
        let own: Vec<_> = self.writes(expression).into_iter().map(|it| self.text(it)).collect();
        let definitions = self.definitions();
        let mut inputs: Vec<Node<'a>> = Vec::new();
        for read in self.reads(expression) {
            let root = self.text(read).split('.').next().unwrap_or_default().trim();
            let call = read
                .parent()
                .filter(|it| receiver(*it).is_some() && DESCRIBING.contains(&self.callee(*it)));
            let input = call.unwrap_or(read);
            let is_static =
                [&BUILT_IN[..], &definitions, &own].iter().any(|names| names.contains(&root));
            // `a.T` adds nothing to `a`.
            let is_known = |known: &Node<'_>| {
                self.text(input)
                    .strip_prefix(self.text(*known))
                    .is_some_and(|rest| ["", ".T"].contains(&rest))
            };
            if !is_static && !inputs.iter().any(is_known) {
                inputs.push(input);
            }
        }
        inputs
    }

    /// The names that the file's imports, functions and classes bind.
    fn definitions(&self) -> Vec<&str> {
        let imports = descendants(self.root()).filter(|it| it.kind().starts_with("import_"));
        let imported = imports
            .flat_map(|it| Vec::from_iter(it.children_by_field_name("name", &mut it.walk())));
        let imported = imported.map(|it| match it.kind() {
            "aliased_import" => self.field(it, "alias"),
            _ => self.text(it).split('.').next().unwrap_or_default(),
        });
        let top =
            children(self.root()).map(|it| it.child_by_field_name("definition").unwrap_or(it));
        let defined = top.filter(|it| it.kind().ends_with("_definition"));
        imported.chain(defined.map(|it| self.field(it, "name"))).collect()
    }
}
