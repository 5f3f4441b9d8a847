//! Call stacks for the runtime's events.
//!
//! An event names its caller's line, which costs nothing. A backtrace costs more, so one is taken only
//! at lines that have repeated work, where it shows the loop in a caller.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{env, fs};

use dltop_record::{Writer, read_source};
use dltop_trace::{Location, NameId, Owner, StackId};
use foldhash::{HashMap, HashSet};

use crate::backtraces::Backtraces;
use crate::fields::Fields;

/// Recursion can make new stacks without end. Past this many, an event has only its own line.
const MAX_STACKS: usize = 1 << 14;

pub(crate) struct Stacks {
    embedded: Vec<(String, Arc<str>)>,
    /// The folders that a relative path may start from.
    roots: Vec<PathBuf>,
    built: Option<SystemTime>,
    files: HashMap<NameId, Owner>,
    traced_lines: HashSet<StackId>,
    by_addresses: HashMap<(StackId, Arc<[usize]>), StackId>,
    /// Whether any backtrace has had a line of the user's own, once one has been taken.
    has_line_tables: Option<bool>,
}

struct Symbol {
    file: PathBuf,
    function: Option<String>,
    line: u32,
    column: u32,
}

impl Stacks {
    pub fn new(embedded: Vec<(String, Arc<str>)>) -> Self {
        let program = env::current_exe().unwrap_or_default();
        let starts = [program.clone(), env::current_dir().unwrap_or_default()];
        Self {
            embedded,
            roots: starts.iter().flat_map(|start| start.ancestors()).map(PathBuf::from).collect(),
            built: fs::metadata(program).and_then(|program| program.modified()).ok(),
            files: HashMap::default(),
            traced_lines: HashSet::default(),
            by_addresses: HashMap::default(),
            has_line_tables: None,
        }
    }

    /// The stack of the current event. With `trace`, its line has whole stacks from now on.
    pub fn of(&mut self, writer: &mut Writer, event: &Fields, trace: bool) -> StackId {
        let site = self.location(writer, &event.file, event.line, event.column);
        let line = writer.stack(None, site);
        if trace {
            self.traced_lines.insert(line);
        } else if !self.traced_lines.contains(&line) {
            return line;
        }
        event
            .callers
            .clone()
            .map_or(line, |callers| self.with_callers(writer, event, site, callers))
    }

    /// The whole stack of an event that the calling thread is still in, this once.
    pub fn whole(&mut self, writer: &mut Writer, event: &Fields) -> StackId {
        let site = self.location(writer, &event.file, event.line, event.column);
        self.with_callers(writer, event, site, Backtraces::default().take())
    }

    pub fn lacks_line_tables(&self) -> bool {
        self.has_line_tables == Some(false)
    }

    fn with_callers(
        &mut self,
        writer: &mut Writer,
        event: &Fields,
        site: Location,
        addresses: Arc<[usize]>,
    ) -> StackId {
        let line = writer.stack(None, site);
        let key = (line, addresses);
        if let Some(&stack) = self.by_addresses.get(&key) {
            return stack;
        }
        if self.by_addresses.len() >= MAX_STACKS {
            return line;
        }
        let symbols = resolve(&key.1);
        let is_own = |symbol: &Symbol| owner(&symbol.file.to_string_lossy()) == Owner::User;
        *self.has_line_tables.get_or_insert(false) |= symbols.iter().any(is_own);
        let callers = self.callers(writer, event, &symbols);
        let stack = writer.stack(callers, site);
        self.by_addresses.insert(key, stack);
        stack
    }

    /// The frames outside the event's own. There are none if the binary has no line tables.
    fn callers(&mut self, writer: &mut Writer, event: &Fields, all: &[Symbol]) -> Option<StackId> {
        let is_site = |each: &Symbol| each.line == event.line && each.file.ends_with(&event.file);
        let site = all.iter().position(is_site)?;
        // Line tables hold whole paths, where events hold paths from the workspace's root.
        let depth = Path::new(&event.file).components().count();
        let root = all[site].file.ancestors().nth(depth).unwrap_or(Path::new(""));
        if !self.roots.iter().any(|known| known == root) {
            self.roots.push(root.into());
        }
        let mut stack = None;
        for symbol in all[site + 1..].iter().rev() {
            let file = symbol.file.strip_prefix(root).unwrap_or(&symbol.file).to_string_lossy();
            if owner(&file) != Owner::Framework && !is_in_runtime(&symbol.file) {
                let function = symbol.function.as_deref().map(|name| writer.name(name));
                let location = self.location(writer, &file, symbol.line, symbol.column);
                stack = Some(writer.stack(stack, Location { function, ..location }));
            }
        }
        stack
    }

    /// A line of a file, whose text the trace then carries.
    pub fn location(
        &mut self,
        writer: &mut Writer,
        path: &str,
        line: u32,
        column: u32,
    ) -> Location {
        let file = writer.name(path);
        let owner = self.files.get(&file).copied().unwrap_or_else(|| {
            self.source(path).into_iter().for_each(|text| writer.source(file, text));
            *self.files.entry(file).or_insert(owner(path))
        });
        Location { file, function: None, line, column, end_column: 0, owner }
    }

    fn source(&self, path: &str) -> Option<Arc<str>> {
        if let Some((_, text)) = self.embedded.iter().find(|(file, _)| file == path) {
            return Some(text.clone());
        }
        let found = self.roots.iter().map(|root| root.join(path)).find(|file| file.is_file())?;
        read_source(&found, self.built)
    }
}

/// The frames at `addresses`, innermost first, with those that were inlined.
fn resolve(addresses: &[usize]) -> Vec<Symbol> {
    let mut symbols = Vec::new();
    for &address in addresses {
        backtrace::resolve(address as *mut c_void, |symbol| {
            if let (Some(file), Some(line)) = (symbol.filename(), symbol.lineno()) {
                let function = symbol.name().map(|name| format!("{name:#}"));
                let column = symbol.colno().unwrap_or(0);
                symbols.push(Symbol { file: file.into(), function, line, column });
            }
        });
    }
    symbols
}

/// The runtime calls back into the program, as `no_grad` does. Its source lies beside the layer's,
/// wherever Cargo has put the two.
fn is_in_runtime(file: &Path) -> bool {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    repository.is_some_and(|repository| file.starts_with(repository.join("runtime/src")))
}

fn owner(path: &str) -> Owner {
    let is_rust = path.ends_with(".rs");
    if !is_rust || path.starts_with("/rustc/") || path.contains("/rustlib/src/") {
        Owner::Framework
    } else if path.contains("/registry/src/") || path.contains("/git/checkouts/") {
        Owner::Library
    } else {
        Owner::User
    }
}
