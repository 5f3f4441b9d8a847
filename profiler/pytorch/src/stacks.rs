//! From Python's frames to a trace's stacks, with the loops and modules that they are in.

use std::hash::BuildHasher;
use std::path::Path as FilePath;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use dltop_loops::{ForStatement, Loop, Outline};
use dltop_record::{Writer, read_source};
use dltop_trace::control::STEP_VARIABLE;
use dltop_trace::{Location, NameId, Owner, StackId};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::levels::Level;
use crate::passes::{Passes, UNREAD};
use crate::peek::Checked;
use crate::probe::Host;
use crate::python::{Frame, Position};

/// Code that is made at run time can make new stacks without end. Past this many, a new one is cut
/// down to the part that is known.
const MOST_NODES: usize = 1 << 19;

const NO_SOURCE: &str = "Some code has no source file, or its file changed after the start, so \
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
}

impl Path {
    pub fn stack(&self) -> Option<StackId> {
        self.nodes.last().map(|node| node.stack)
    }

    pub fn doing(&self) -> Doing {
        self.nodes.last().map(|node| node.doing).unwrap_or_default()
    }
}

struct File {
    name: NameId,
    owner: Owner,
    outline: Outline,
    named_loop: Option<Loop>,
}

pub struct Stacks {
    host: &'static Host,
    started: SystemTime,
    /// Opened in each process, as a child would otherwise read its parent.
    memory: Option<Checked>,
    nodes: HashMap<(Option<StackId>, Position), Arc<Node>>,
    files: HashMap<String, File>,
    scopes: HashMap<u64, NameId>,
}

impl Stacks {
    pub fn new(host: &'static Host) -> Self {
        let (nodes, files, scopes) = Default::default();
        // File times are coarser than the clock.
        let started = SystemTime::now() + Duration::from_millis(10);
        Self { host, started, memory: Checked::open().ok(), nodes, files, scopes }
    }

    /// Brings `path` up to date with the calling thread.
    pub fn locate(&mut self, writer: &mut Writer, path: &mut Path) {
        let python = &self.host.python;
        python.frames(&mut path.frames);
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

        path.passes.follow(writer, &path.nodes, moved_on, |Level { depth, found, .. }| {
            let statement =
                path.nodes[depth].for_statements.iter().find(|each| each.number == found.number)?;
            let Some(beneath) = statement.beneath else { return Some(UNREAD) };
            python.progress(self.memory.as_ref()?, &path.frames[depth], beneath)
        });

        let calls = path.nodes.iter().zip(&path.frames).filter(|(node, _)| node.holds_module);
        let modules = calls.map(|(_, frame)| python.receiver(frame)).filter(|&module| module != 0);
        let mix = |digest: u64, address: usize| FixedState::default().hash_one((digest, address));
        path.modules = modules.clone().fold(0, mix);
        let classes = modules.clone().map(|module| python.class(module)).fold(0, mix);
        path.scope = (path.modules != 0).then(|| {
            *self.scopes.entry(classes).or_insert_with(|| {
                writer.name(
                    &modules.map(|each| python.class_name(each)).collect::<Vec<_>>().join("."),
                )
            })
        });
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
        let imports = found.file.starts_with("<frozen importlib");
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
        let (folders, started) = (&self.host.folders, self.started);
        self.files.entry(path.to_owned()).or_insert_with(|| {
            let roundabout = path.contains("/../") || path.contains("/./");
            let direct = roundabout.then(|| std::fs::canonicalize(path).ok()).flatten();
            let name = writer.name(&direct.as_deref().unwrap_or(path.as_ref()).to_string_lossy());
            let (owner, text) = (owner(path, folders), read_source(path.as_ref(), Some(started)));
            let outline = text.as_ref().map(|text| Outline::parse(path, text)).unwrap_or_default();
            // Torch's containers loop over layers, which must not be taken for a loop of the user's.
            let is_container = path.ends_with("/modules/container.py")
                || path.ends_with("/modules/transformer.py");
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

fn owner(path: &str, folders: &Folders) -> Owner {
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
