//! From Python's frames to a trace's stacks, with the loops and modules that they are in.

use std::path::Path as FilePath;
use std::sync::{Arc, LazyLock};

use dltop_loops::{ForStatement, Loop, Outline};
use dltop_record::Writer;
use dltop_trace::control::STEP_VARIABLE;
use dltop_trace::{Location, NameId, Owner, StackId};
use foldhash::HashMap;

use crate::levels::{Level, levels};
use crate::modules::{self, Modules};
use crate::passes::{Passes, UNREAD};
use crate::peek::Checked;
use crate::probe::Host;
use crate::python::{Frame, IMPORTER, Position, Python};

/// Code that is made at run time can make new stacks without end. Past this many, a new one is cut
/// down to the part that is known.
const MOST_NODES: usize = 1 << 19;

const NO_SOURCE: &str = "Some code has no source file, or its file changed after Python read it, so \
                         its loops cannot be named.";

/// Where the code that is never to blame lives.
pub struct Folders {
    pub torch: String,
    /// The standard library's and the probe's.
    pub framework: Vec<String>,
}

bitflags::bitflags! {
    /// What a frame, or any frame outside it, is doing.
    #[derive(Clone, Copy, Default)]
    pub struct Doing: u8 {
        /// Importing a module or building an object.
        const SETTING_UP = 1;
        const CALLING_A_MODULE = 1 << 1;
        const CHECKPOINTING = 1 << 2;
        const STARTING_BACKWARD = 1 << 3;
        /// Holds for the innermost frame outside the framework alone.
        const CATCHING_ERRORS = 1 << 4;
    }
}

/// One frame of one stack.
pub struct Node {
    pub position: Position,
    pub stack: StackId,
    pub caller: Option<StackId>,
    pub location: Location,
    /// The loops that this frame is running, outermost first.
    pub loops: Vec<Loop>,
    /// The one of them that the user named as the step loop.
    pub named_loop: Option<Loop>,
    for_statements: Vec<ForStatement>,
    pub doing: Doing,
    /// Whether its first local is the module being called.
    holds_module: bool,
}

/// Where a thread stands.
#[derive(Default)]
pub struct Path {
    /// Outermost first.
    pub nodes: Vec<Arc<Node>>,
    /// Tells apart the modules that share the code of these frames.
    pub modules: u64,
    pub scope: Option<NameId>,
    pub passes: Passes,
    frames: Vec<Frame>,
    /// The modules being called, outermost first.
    chain: Vec<usize>,
}

impl Path {
    pub fn stack(&self) -> Option<StackId> {
        self.nodes.last().map(|node| node.stack)
    }

    pub fn doing(&self) -> Doing {
        self.nodes.last().map(|node| node.doing).unwrap_or_default()
    }

    fn find_modules(&mut self, python: &Python) -> &[usize] {
        let calls = self.nodes.iter().zip(&self.frames).filter(|(node, _)| node.holds_module);
        self.chain.clear();
        self.chain
            .extend(calls.map(|(_, frame)| python.receiver(frame)).filter(|&module| module != 0));
        &self.chain
    }
}

struct File {
    name: NameId,
    owner: Owner,
    outline: Arc<Outline>,
    named_loop: Option<Loop>,
}

pub struct Stacks {
    host: &'static Host,
    /// Only the step finder needs the loops in the framework's files.
    finds_steps: bool,
    /// Opened in each process, as a child would otherwise read its parent.
    memory: Option<Checked>,
    nodes: HashMap<(Option<StackId>, Position), Arc<Node>>,
    files: HashMap<String, File>,
    modules: Modules,
}

impl Stacks {
    pub fn new(host: &'static Host, finds_steps: bool) -> Self {
        let (nodes, files, modules) = Default::default();
        Self { host, finds_steps, memory: Checked::open().ok(), nodes, files, modules }
    }

    /// Brings `path` up to date with the calling thread, its loops' passes and its module too.
    pub fn locate(&mut self, writer: &mut Writer, path: &mut Path) {
        let moved_on = self.trace(writer, path);
        let Path { nodes, frames, passes, .. } = path;
        passes.follow(writer, nodes, moved_on, |level| self.read_iterator(nodes, frames, level));

        let python = &self.host.python;
        let digest = modules::digest(python, path.find_modules(python));
        if std::mem::replace(&mut path.modules, digest) != digest {
            path.scope =
                (digest != 0).then(|| self.modules.name(writer, python, &path.chain, digest));
        }
    }

    /// Brings only the frames of `path` up to date. Gives whether one has simply gone on forwards.
    pub fn trace(&mut self, writer: &mut Writer, path: &mut Path) -> bool {
        self.host.python.frames(&mut path.frames);
        let known = path.nodes.iter().zip(&path.frames);
        let kept = known.take_while(|(node, frame)| node.position == frame.position).count();
        let moved_on = path.nodes.get(kept).zip(path.frames.get(kept)).is_some_and(|(old, new)| {
            old.position.code == new.position.code && old.position.offset < new.position.offset
        });
        path.nodes.truncate(kept);
        for frame in &path.frames[kept..] {
            let Some(node) = self.node(writer, path.nodes.last(), frame) else { break };
            path.nodes.push(node);
        }
        moved_on
    }

    /// Works out the path of the module that is being called.
    pub fn name_modules(
        &mut self,
        writer: &mut Writer,
        path: &mut Path,
        children: impl Fn(usize) -> Vec<(String, usize)>,
    ) {
        self.trace(writer, path);
        let python = &self.host.python;
        self.modules.learn(writer, python, path.find_modules(python), children);
    }

    /// How far a loop has come, if `path` is in its body and its iterator can be read.
    pub fn progress(&self, path: &Path, level: Level) -> Option<i64> {
        levels(&path.nodes).find(|each| *each == level)?;
        self.read_iterator(&path.nodes, &path.frames, level).filter(|&progress| progress != UNREAD)
    }

    fn read_iterator(
        &self,
        nodes: &[Arc<Node>],
        frames: &[Frame],
        Level { depth, found, .. }: Level,
    ) -> Option<i64> {
        let statement =
            nodes[depth].for_statements.iter().find(|each| each.number == found.number)?;
        let Some(beneath) = statement.beneath else { return Some(UNREAD) };
        self.host.python.progress(self.memory.as_ref()?, &frames[depth], beneath)
    }

    fn node(
        &mut self,
        writer: &mut Writer,
        outer: Option<&Arc<Node>>,
        frame: &Frame,
    ) -> Option<Arc<Node>> {
        let (caller, position) = (outer.map(|node| node.stack), frame.position);
        if let Some(node) = self.nodes.get(&(caller, position)) {
            return Some(node.clone());
        }
        if self.nodes.len() >= MOST_NODES {
            writer
                .blind_spot("The program has too many call stacks: the later ones are cut short.");
            return None;
        }
        let found = self.host.python.describe(frame);
        let in_torch = found.file.strip_prefix(&self.host.folders.torch).unwrap_or_default();
        let holds_module =
            in_torch == "/nn/modules/module.py" && found.function == "_wrapped_call_impl";
        let mut doing = outer.map(|node| node.doing).unwrap_or_default();
        let imports = found.file.starts_with(IMPORTER);
        doing.set(
            Doing::SETTING_UP,
            imports || found.function == "__init__" || doing.contains(Doing::SETTING_UP),
        );
        doing |= match in_torch {
            _ if holds_module => Doing::CALLING_A_MODULE,
            "/utils/checkpoint.py" => Doing::CHECKPOINTING,
            "/autograd/__init__.py" => Doing::STARTING_BACKWARD,
            _ => Doing::empty(),
        };

        let file = self.file(writer, &found.file);
        let at = dltop_loops::Position { line: found.line, column: found.column };
        if file.owner != Owner::Framework {
            doing.set(Doing::CATCHING_ERRORS, file.outline.catches_errors_at(at));
        }
        let location = Location {
            file: file.name,
            function: Some(writer.name(&found.function)),
            line: found.line,
            column: found.column,
            end_column: found.end_column,
            owner: file.owner,
        };
        let (stack, loops) =
            (writer.stack(caller, location), file.outline.loops_at(at, &found.function));
        let named_loop = file.named_loop.filter(|named| loops.contains(named));
        let for_statements = file.outline.for_statements_at(at);
        let node = Arc::new(Node {
            position,
            stack,
            caller,
            location,
            loops,
            named_loop,
            for_statements,
            doing,
            holds_module,
        });
        self.nodes.insert((caller, position), node.clone());
        Some(node)
    }

    fn file(&mut self, writer: &mut Writer, path: &str) -> &File {
        let Self { host, finds_steps, .. } = *self;
        self.files.entry(path.to_owned()).or_insert_with(|| {
            let roundabout = path.contains("/../") || path.contains("/./");
            let direct = roundabout.then(|| std::fs::canonicalize(path).ok()).flatten();
            let name = writer.name(&direct.as_deref().unwrap_or(path.as_ref()).to_string_lossy());
            // Torch's containers loop over layers, which must not be taken for a loop of the user's.
            let is_container = path.ends_with("/modules/container.py")
                || path.ends_with("/modules/transformer.py");
            let owner = owner(path, &host.folders);
            let is_needed = owner != Owner::Framework || is_container || finds_steps;
            let text = is_needed.then(|| host.sources.text(path)).flatten();
            let outline =
                text.as_ref().map(|text| host.sources.outline(path, text)).unwrap_or_default();
            match text {
                Some(text) if owner != Owner::Framework || is_container => {
                    writer.source(name, text);
                }
                None if owner == Owner::User => writer.blind_spot(NO_SOURCE),
                _ => {}
            }
            let named = named_step()
                .filter(|(file, _)| direct.as_deref().unwrap_or(path.as_ref()).ends_with(file));
            let named_loop = named.and_then(|&(_, line)| {
                outline.loops_at(dltop_loops::Position { line, column: 0 }, "").pop()
            });
            File { name, owner, outline, named_loop }
        })
    }
}

/// The file and line of `--step`.
pub fn named_step() -> Option<&'static (String, u32)> {
    static NAMED: LazyLock<Option<(String, u32)>> = LazyLock::new(|| {
        let setting = std::env::var(STEP_VARIABLE).ok()?;
        let (file, line) = setting.rsplit_once(':')?;
        Some((file.to_owned(), line.parse().ok()?))
    });
    NAMED.as_ref()
}

pub fn owner(path: &str, folders: &Folders) -> Owner {
    let is_in = |folder: &String| FilePath::new(path).starts_with(folder);
    let generated = path.starts_with("<frozen ")
        || path.starts_with("<eval_with_key>")
        || path.contains("/torchinductor_");
    if generated || is_in(&folders.torch) {
        Owner::Framework
    } else if path.contains("/site-packages/") || path.contains("/dist-packages/") {
        Owner::Library
    } else if folders.framework.iter().any(is_in) {
        Owner::Framework
    } else {
        Owner::User
    }
}
