//! Puts a guarded cache round the largest repeated expressions of code that a loop calls.

use dltop_analysis::{Finding, Place};
use tree_sitter::Node;

use super::Attempt;
use super::module::{Module, scope_of};
use crate::syntax::{ancestors, contains, descendants, line};
use crate::{Edit, Patch, Refusal, Sources};

pub(crate) const CACHE_MODULE: &str = "invariant_cache";
pub(crate) const CACHE_SOURCE: &str = include_str!("../../python/invariant_cache.py");

/// A cache costs some microseconds a call, which a finding's cheaper lines would not repay.
const MAX_LINES: usize = 4;

pub(super) fn guard(finding: &Finding, sources: &dyn Sources) -> Attempt {
    if finding.includes_backward {
        return Err("a cache cannot keep a result that needs a gradient".to_owned());
    }
    let place = &finding.site().place;
    let module = Module::read(place, sources)?;
    let expressions = expressions(finding, &module)?;
    let options = if finding.repetition().is_some_and(|it| it.reads_shared_memory) {
        ", by_content=True"
    } else {
        ""
    };
    let cached = |expression: Node<'_>| {
        let inputs =
            module.inputs(expression).into_iter().map(|it| format!(", {}", module.text(it)));
        format!(
            "cached(lambda: {}{}{options})",
            module.text(expression),
            inputs.collect::<String>()
        )
    };
    let mut edits: Vec<Edit> =
        expressions.iter().map(|&it| module.replace(it.byte_range(), cached(it))).collect();
    if module.new_name("cached") != "cached" {
        return Err(format!("{} has another use for the name `cached`", place.file_name()));
    }
    edits.extend(module.import(&format!("from {CACHE_MODULE} import cached")));
    let patch = Patch {
        summary: format!("keep the result in {place} until what it reads changes"),
        assumes: vec![
            "the cached code has no side effect, and reads no global or file that changes",
        ],
        ..Patch::default()
    };
    if sources.is_editable(place) {
        return Ok(Patch { edits, cache: Some((place.file.clone(), Vec::new())), ..patch });
    }

    let user_site = finding.user_site.as_ref().ok_or("no line of yours leads there")?;
    let own = Module::to_edit(user_site, sources)?;
    let entry = |&expression: &Node<'_>| entry(place, &module, expression, &cached(expression));
    Ok(Patch {
        edits: own.import(&format!("import {CACHE_MODULE}  # noqa: F401")).into_iter().collect(),
        cache: Some((
            user_site.file.clone(),
            expressions.iter().map(entry).collect::<Result<_, _>>()?,
        )),
        upstream: edits,
        ..patch
    })
}

/// The largest spans on a finding's costliest lines.
fn expressions<'a>(finding: &Finding, module: &'a Module) -> Result<Vec<Node<'a>>, Refusal> {
    let sites =
        finding.sites.iter().take(MAX_LINES).filter(|site| site.place.file == module.file.path);
    let lines: Vec<_> = sites.map(|site| site.place.line).collect();
    let is_pure = |node: Node<'_>| {
        let writes_an_input = module.callee(node).ends_with('_')
            && super::module::receiver(node).is_some_and(|it| it.kind() != "call");
        !writes_an_input
            && !node.kind().contains("assignment")
            && !matches!(node.kind(), "await" | "yield" | "named_expression")
            && module.callee(node) != "super"
    };
    let mut spans = module.spans(finding);
    spans.retain(|span| descendants(*span).all(is_pure));
    let is_wanted = |span: &&Node<'a>| {
        lines.iter().any(|at| (line(**span)..=span.end_position().row as u32 + 1).contains(at))
            && spans.iter().all(|other| other == *span || !contains(*other, **span))
    };
    let found: Vec<_> = spans.iter().filter(is_wanted).copied().collect();
    match found.is_empty() {
        true => Err("no expression there computes only what repeats".to_owned()),
        false => Ok(found),
    }
}

/// The call in the cache's file that makes one replacement in a library.
fn entry(
    place: &Place,
    module: &Module,
    expression: Node<'_>,
    new: &str,
) -> Result<String, Refusal> {
    let (_, within) = place
        .file
        .rsplit_once("-packages/")
        .ok_or("the file is neither yours nor an installed library's")?;
    let name = within.trim_end_matches(".py").trim_end_matches("/__init__").replace('/', ".");
    let definitions = ancestors(expression)
        .filter(|it| it.kind().ends_with("_definition") && it.kind() != "decorated_definition");
    let mut path: Vec<_> = definitions.collect();
    path.reverse();
    let function = scope_of(expression);
    if path.iter().filter(|it| it.kind() == "function_definition").ne([&function]) {
        return Err("the library's line is not in a plain function or method".to_owned());
    }
    let path = path.iter().map(|it| module.field(*it, "name")).collect::<Vec<_>>().join(".");
    let checksum = crc32fast::hash(module.file.text.replace("\r\n", "\n").as_bytes());
    let [old, new] = [module.text(expression), new].map(literal);
    let line = line(expression);
    Ok(format!(
        "replace(\n    \"{name}\",\n    \"{path}\",\n    checksum={checksum:#010X},\n    line={line},\n    old={old},\n    new={new},\n)\n"
    ))
}

fn literal(code: &str) -> String {
    let escaped = code.replace("\r\n", "\n").replace('\\', "\\\\").replace('"', "\\\"");
    let quotes = if escaped.contains('\n') { "\"\"\"" } else { "\"" };
    format!("{quotes}{escaped}{quotes}")
}
