//! What the ids in a process's events stand for.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::num::NonZeroUsize;
use std::sync::Arc;

use dltop_loops::{Position, SourceOutline};
use dltop_trace::{
    Frame, Layout, LayoutId, Location, Name, NameId, Owner, Skeleton, Source, StackId, TensorType,
};
use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use lru::LruCache;

use crate::nesting::Level;
use crate::time::{SampledStack, is_the_loaders};
use crate::{Place, text};

/// Frames and loops further out than this are left out.
const MAX_DEPTH: usize = 1024;
const SHARED_OUTLINES: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// A tensor's type.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Tensor {
    /// `f32[32, 128]`.
    pub text: Arc<str>,
    /// The length of each axis.
    pub shape: Box<[u64]>,
    /// The stride of each axis.
    pub strides: Box<[i64]>,
    /// The number of its elements.
    pub elements: u64,
    /// Their size.
    pub bytes: u64,
    /// Whether it is in the CPU's memory.
    pub is_on_host: bool,
    /// Whether its ops run on a device, some time after their calls.
    pub(crate) is_on_accelerator: bool,
    /// The length and the stride of its last axis.
    pub(crate) row: Option<(u64, i64)>,
    /// A hash of `text`.
    pub(crate) key: u64,
}

struct File {
    text: Option<Arc<str>>,
    outline: OnceCell<Arc<SourceOutline>>,
}

/// Every rank has the same files, and parsing them would be most of the time of reading a short trace.
fn shared_outline(name: Arc<str>, text: &Arc<str>) -> Arc<SourceOutline> {
    type Outlines = LruCache<(Arc<str>, Arc<str>), Arc<SourceOutline>, FixedState>;
    thread_local! {
        static LATEST: RefCell<Outlines> =
            RefCell::new(LruCache::with_hasher(SHARED_OUTLINES, FixedState::default()));
    }
    let parse = || Arc::new(SourceOutline::parse(&name, text));
    LATEST.with_borrow_mut(|it| it.get_or_insert((name.clone(), text.clone()), parse).clone())
}

/// The names, stacks, tensor types and source files of one process.
#[derive(Default)]
pub struct Definitions {
    names: HashMap<NameId, Arc<str>>,
    frames: HashMap<StackId, Frame>,
    tensors: HashMap<LayoutId, Arc<Tensor>>,
    files: HashMap<NameId, File>,
    user_files: HashSet<NameId>,
    levels: RefCell<HashMap<StackId, Arc<[Level]>>>,
    sampled: RefCell<HashMap<Option<StackId>, Arc<SampledStack>>>,
}

impl Definitions {
    pub(crate) fn add_name(&mut self, name: &Name) {
        self.names.insert(name.id, text::harmless(&name.text).into());
    }

    pub(crate) fn add_frame(&mut self, frame: Frame) {
        if !self.is_whole(&frame) {
            return;
        }
        if frame.location.owner == Owner::User {
            self.user_files.insert(frame.location.file);
        }
        self.frames.insert(frame.id, frame);
    }

    pub(crate) fn add_layout(&mut self, layout: &Layout) {
        self.tensors.insert(layout.id, Arc::new(self.describe(&layout.tensor)));
    }

    pub(crate) fn add_source(&mut self, source: &Source) {
        self.files.entry(source.file).or_insert_with(|| File {
            text: Some(text::harmless_source(&source.text).into()),
            outline: OnceCell::new(),
        });
    }

    pub(crate) fn add_skeleton(&mut self, mut skeleton: Skeleton) {
        for block in &mut skeleton.blocks {
            block.name = text::harmless(&block.name);
        }
        let file = self.files.entry(skeleton.file);
        file.or_insert_with(|| File {
            text: None,
            outline: Arc::new(SourceOutline::from(skeleton)).into(),
        });
    }

    /// A stack is greater than its caller, which rules cycles out. One that has lost a part to
    /// damage would name the wrong loop, so it is not known at all.
    fn is_whole(&self, frame: &Frame) -> bool {
        let is_known = |caller| caller < frame.id && self.frames.contains_key(&caller);
        frame.caller.is_none_or(is_known) && self.names.contains_key(&frame.location.file)
    }

    /// The text of a name, without control characters.
    pub fn name(&self, id: NameId) -> Arc<str> {
        self.names.get(&id).cloned().unwrap_or_else(|| "?".into())
    }

    /// An op's name without its namespace.
    pub(crate) fn op(&self, id: NameId) -> &str {
        self.names.get(&id).map_or("?", |name| dltop_frameworks::ops::short_name(name))
    }

    pub(crate) fn tensor(&self, id: LayoutId) -> Arc<Tensor> {
        self.tensors.get(&id).cloned().unwrap_or_default()
    }

    /// The path and text of each of the user's own files.
    pub(crate) fn user_sources(&self) -> Vec<(Arc<str>, Arc<str>)> {
        let source = |&name: &NameId| Some((self.name(name), self.files.get(&name)?.text.clone()?));
        self.user_files.iter().filter_map(source).collect()
    }

    /// The frames of a stack, innermost first.
    pub(crate) fn frames(&self, stack: Option<StackId>) -> impl Iterator<Item = &Frame> {
        let frame = |stack: Option<StackId>| self.frames.get(&stack?);
        std::iter::successors(frame(stack), move |inner| frame(inner.caller)).take(MAX_DEPTH)
    }

    /// The frames of a stack that are outside the framework, innermost first.
    pub fn own_frames(&self, stack: Option<StackId>) -> impl Iterator<Item = &Frame> {
        self.frames(stack).filter(|frame| frame.location.owner != Owner::Framework)
    }

    /// The innermost frame of a stack that is outside the framework.
    pub fn own_location(&self, stack: Option<StackId>) -> Option<Location> {
        self.own_frames(stack).next().map(|frame| frame.location)
    }

    /// Those frames as places, outermost first.
    pub(crate) fn own_places(&self, stack: StackId) -> Vec<Place> {
        let mut places: Vec<_> =
            self.own_frames(Some(stack)).map(|each| self.place(&each.location)).collect();
        places.reverse();
        places
    }

    /// A sample's stack as places.
    pub fn sampled_stack(&self, stack: Option<StackId>) -> Arc<SampledStack> {
        let describe = || {
            let places = Vec::from_iter(self.frames(stack).map(|it| self.place(&it.location)));
            let inner = Vec::from_iter(places.iter().take_while(|at| at.owner == Owner::Framework));
            let mut frames = stack.map(|stack| self.own_places(stack)).unwrap_or_default();
            let innermost = frames.pop();
            frames.retain(|frame| !frame.only_forwards());
            frames.extend(innermost);
            let [callee, innermost] = [inner.last(), inner.first()].map(|at| at.copied().cloned());
            let in_loader = &places[..places.iter().rposition(is_the_loaders).unwrap_or(0)];
            let in_dataset = in_loader.iter().find(|at| at.owner == Owner::User).cloned();
            Arc::new(SampledStack { frames, callee, innermost, in_dataset })
        };
        self.sampled.borrow_mut().entry(stack).or_insert_with(describe).clone()
    }

    /// The innermost line of the user's own on each stack, each once and in order.
    pub(crate) fn user_places(&self, stacks: impl Iterator<Item = StackId>) -> Vec<Place> {
        let innermost = |stack| {
            let mut frames = self.frames(Some(stack));
            frames.find(|frame| frame.location.owner == Owner::User).map(|frame| frame.location)
        };
        let lines: BTreeMap<_, _> =
            stacks.filter_map(innermost).map(|at| ((at.file, at.line), at)).collect();
        lines.values().map(|at| self.place(at)).collect()
    }

    /// Whether the framework's own code, and not its caller's, stands at the top of a stack.
    pub(crate) fn is_inside_framework(&self, stack: Option<StackId>) -> bool {
        self.frames(stack).next().is_none_or(|frame| frame.location.owner == Owner::Framework)
    }

    /// Whether a stack runs a function whose file or name ends so.
    pub(crate) fn passes_through(&self, stack: StackId, ending: &str) -> bool {
        let names = self
            .frames(Some(stack))
            .flat_map(|frame| [Some(frame.location.file), frame.location.function]);
        names.flatten().any(|name| self.names.get(&name).is_some_and(|name| name.ends_with(ending)))
    }

    /// Whether a test can end a loop early.
    pub(crate) fn may_stop_early(&self, level: &Level) -> bool {
        self.outline(level.file).is_none_or(|outline| outline.may_stop_early(&level.found))
    }

    /// The loops that a stack is running, outermost first.
    pub(crate) fn levels(&self, stack: StackId) -> Arc<[Level]> {
        if let Some(levels) = self.levels.borrow().get(&stack) {
            return levels.clone();
        }
        let mut levels = Vec::new();
        for frame in self.frames(Some(stack)) {
            let at = &frame.location;
            let Some(outline) = self.outline(at.file) else { continue };
            let function = at.function.map(|name| self.name(name)).unwrap_or_default();
            for found in outline.loops_at(position(at), &function).into_iter().rev() {
                levels.push(Level::new(frame, found));
            }
        }
        let levels: Arc<[Level]> = levels.into_iter().take(MAX_DEPTH).rev().collect();
        self.levels.borrow_mut().insert(stack, levels.clone());
        levels
    }

    /// The loop of which a step was a pass, after those around it.
    pub(crate) fn step_loops(&self, stack: Option<StackId>, loop_line: Option<u32>) -> Vec<Level> {
        let mut levels = stack.map(|at| self.levels(at)).unwrap_or_default().to_vec();
        if let Some(line) = loop_line {
            while levels.pop_if(|level| level.found.line != line).is_some() {}
        }
        levels
    }

    /// Whether `at` is in the function that holds a loop, and outside that loop.
    pub(crate) fn is_beside(&self, at: &Location, level: &Level) -> bool {
        let lines = level.found.line..=level.found.last_line;
        let same_function = |outline: &SourceOutline| {
            let header = Position { line: level.found.line, column: 0 };
            outline.function_at(position(at)) == outline.function_at(header)
        };
        at.file == level.file
            && !lines.contains(&at.line)
            && self.outline(at.file).is_some_and(same_function)
    }

    pub(crate) fn place(&self, at: &Location) -> Place {
        let parsed = || self.outline(at.file)?.function_at(position(at)).map(Arc::from);
        Place {
            file: self.name(at.file),
            line: at.line,
            column: at.column,
            end_column: at.end_column,
            function: match at.function.map(|name| self.name(name)) {
                // Only some versions of Python give a comprehension a frame.
                Some(name) if name.ends_with("comp>") => parsed().or(Some("<module>".into())),
                name => name.or_else(parsed),
            },
            owner: at.owner,
            source: self.files.get(&at.file).and_then(|file| file.text.clone()),
        }
    }

    /// The first line of a loop.
    pub(crate) fn loop_place(&self, level: &Level) -> Place {
        let &Level { file, function, owner, found, .. } = level;
        self.place(&Location { file, function, line: found.line, column: 0, end_column: 0, owner })
    }

    fn outline(&self, name: NameId) -> Option<&SourceOutline> {
        let file = self.files.get(&name)?;
        let parse = || shared_outline(self.name(name), &file.text.clone().unwrap_or_default());
        Some(file.outline.get_or_init(parse))
    }

    fn describe(&self, tensor: &TensorType) -> Tensor {
        let text = format!("{}{:?}", self.name(tensor.dtype), &tensor.shape[..]);
        Tensor {
            key: FixedState::default().hash_one(&text),
            text: text.into(),
            strides: tensor.strides[..].into(),
            shape: tensor.shape[..].into(),
            elements: tensor.elements(),
            bytes: tensor.bytes(),
            row: tensor.shape.last().copied().zip(tensor.strides.last().copied()),
            is_on_host: &*self.name(tensor.device) == "cpu",
            is_on_accelerator: !["cpu", "meta", "?"].contains(&&*self.name(tensor.device)),
        }
    }
}

fn position(at: &Location) -> Position {
    Position { line: at.line, column: at.column }
}
