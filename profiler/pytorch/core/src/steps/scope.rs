//! The things around a thread whose passes may be steps.

use std::path::Path;
use std::ptr;

use dltop_loops::Position;
use smallvec::SmallVec;

use crate::path::{CallPath, Level, Progress, levels};
use crate::stack::{FrameFlags, Node};

/// Something that a program goes through again and again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scope {
    Loop(Level),
    /// A function that a server or a thread pool calls, by its file and its first line.
    Handler(usize, u32),
    Test,
    /// A loop that has no source, and shows only by its optimiser's steps.
    Unseen,
}

impl Scope {
    /// Whether it is a loop that makes up the whole body of the loop `outer`.
    pub fn fills(self, outer: Self) -> bool {
        let (Self::Loop(inner), Self::Loop(outer)) = (self, outer) else { return false };
        let (own, around) = (inner.source_loop, outer.source_loop);
        inner.depth == outer.depth
            && own.line == around.line + 1
            && own.last_line == around.last_line
    }
}

/// A scope on a thread's stack.
#[derive(Clone, Copy)]
pub(super) struct Running {
    pub scope: Scope,
    /// The index of its frame.
    pub depth: usize,
    pub progress: Progress,
    /// Loops in imports, in constructors and inside a module's call have steps only if they train.
    pub may_infer: bool,
}

impl Running {
    pub const UNSEEN: Self =
        Self { scope: Scope::Unseen, depth: 0, progress: Progress::Unknown, may_infer: true };
}

pub(super) type Scopes = SmallVec<[Running; 8]>;

/// The line that the user has named as the step.
#[derive(Clone, PartialEq)]
pub struct NamedStep {
    /// The end of its file's path.
    pub file: String,
    /// The line. It stands for the innermost loop there, or with none, for the function.
    pub line: u32,
}

impl NamedStep {
    /// Reads `FILE:LINE`.
    pub fn parse(position: &str) -> Option<Self> {
        let (file, line) = position.rsplit_once(':')?;
        Some(Self { file: file.to_owned(), line: line.parse().ok()? })
    }

    /// The outermost run of the named loop or function on a path.
    pub(super) fn scopes(&self, path: &CallPath) -> Scopes {
        let at = Position { line: self.line, column: 0 };
        let in_frame = |(depth, node): (usize, &&Node)| {
            let file = node.stack.file;
            if !file.name.ends_with(&self.file) || !Path::new(&file.name).ends_with(&self.file) {
                return None;
            }
            let (scope, progress) = match file.outline.loops_at(at, "").pop() {
                Some(named) => {
                    let is_named = |it: &Level| it.depth == depth && it.source_loop == named;
                    let level = levels(&path.nodes).find(is_named)?;
                    (Scope::Loop(level), path.last_progress(level))
                }
                None => {
                    // The line of a `def` lies just above the function's body.
                    let below = Position { line: self.line + 1, ..at };
                    let name = file.outline.function_at(below).or(file.outline.function_at(at))?;
                    let is_named =
                        node.stack.place.function == name && node.position.first_line <= self.line;
                    (is_named.then(|| handler(node))?, Progress::Unknown)
                }
            };
            Some(Running { scope, depth, progress, may_infer: true })
        };
        path.nodes.iter().enumerate().find_map(in_frame).into_iter().collect()
    }
}

/// Which scopes, besides loops, a thread may be in.
#[derive(Clone, Copy)]
pub(super) enum Setting {
    Program {
        /// Whether an optimiser has stepped in no loop that can be seen.
        has_unseen_loop: bool,
    },
    /// The thread runs a test.
    Test,
    /// It runs a test's fixture, or works beside a test.
    BesideATest,
}

/// The scopes on a path, outermost first.
#[inline]
pub(super) fn scopes(path: &CallPath, setting: Setting) -> Scopes {
    let mut scopes: Scopes = (path.loops())
        .map(|(level, progress)| {
            let flags = path.nodes[level.depth].flags;
            let may_infer =
                !flags.intersects(FrameFlags::SETTING_UP | FrameFlags::CALLING_A_MODULE);
            Running { scope: Scope::Loop(level), depth: level.depth, progress, may_infer }
        })
        .collect();
    let handler_depth = path.handler();
    let (scope, depth) = match (setting, handler_depth) {
        (Setting::BesideATest, _) => return scopes,
        (Setting::Test, _) => (Scope::Test, handler_depth.unwrap_or(0)),
        (Setting::Program { .. }, Some(depth)) => (handler(path.nodes[depth]), depth),
        (Setting::Program { has_unseen_loop }, None) => {
            if !has_unseen_loop && !path.flags().contains(FrameFlags::WITHOUT_SOURCE) {
                return scopes;
            }
            (Scope::Unseen, 0)
        }
    };
    let position = match scope {
        Scope::Handler(..) => scopes.partition_point(|it| it.depth < depth),
        _ => 0,
    };
    scopes.insert(position, Running { scope, depth, progress: Progress::Unknown, may_infer: true });
    scopes
}

/// The call of the outermost module on a path, if no loop that can be seen and no handler makes it.
/// It may come again all the same: from `map`, from `timeit` or from code with no source.
pub(super) fn lone_call(path: &CallPath) -> Option<Running> {
    let depth = path.nodes.iter().position(|it| it.flags.contains(FrameFlags::CALLING_A_MODULE))?;
    let node = path.nodes[depth];
    let scope = Scope::Handler(ptr::from_ref(node.stack).addr(), 0);
    let is_alone = node.handler.is_none()
        && !node.flags.intersects(FrameFlags::LOOPING | FrameFlags::SETTING_UP);
    is_alone.then_some(Running { scope, depth, progress: Progress::Unknown, may_infer: true })
}

pub(super) fn handler(node: &Node) -> Scope {
    Scope::Handler(ptr::from_ref(node.stack.file).addr(), node.position.first_line)
}
