//! What a process's tensors are at one moment, and who made them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use serde::Serialize;

use crate::{Place, text};

/// What tensor memory is held for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryKind {
    /// Parameters, trained or frozen.
    Parameters,
    /// What a backward pass has left.
    Gradients,
    /// An optimiser's state.
    Optimizer,
    /// What the forward pass keeps for the backward pass.
    Activations,
    /// Batches, buffers, temporaries, and results that the program keeps.
    Other,
}

impl MemoryKind {
    /// Every kind, in the order of reports.
    pub const ALL: [Self; 5] =
        [Self::Parameters, Self::Gradients, Self::Optimizer, Self::Activations, Self::Other];

    /// Its name in a sentence.
    pub fn name(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimiser state",
            Self::Activations => "saved activations",
            Self::Other => "other tensors",
        }
    }
}

/// The bytes of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "each field is a `MemoryKind`")]
pub struct Kinds {
    pub parameters: u64,
    pub gradients: u64,
    pub optimizer: u64,
    pub activations: u64,
    pub other: u64,
}

impl Kinds {
    /// Their sum.
    pub fn total(&self) -> u64 {
        MemoryKind::ALL.iter().fold(0, |sum, &kind| sum.saturating_add(self[kind]))
    }

    /// The kind that has most.
    pub fn largest(&self) -> MemoryKind {
        MemoryKind::ALL.into_iter().max_by_key(|&kind| self[kind]).unwrap_or(MemoryKind::Other)
    }

    /// Adds more of each kind.
    pub fn add(&mut self, more: &Self) {
        for kind in MemoryKind::ALL {
            self[kind] = self[kind].saturating_add(more[kind]);
        }
    }

    /// The kinds that have any, the largest first: `parameters 16.0 MiB, gradients 4.0 MiB`.
    pub fn list(&self) -> String {
        let mut kinds: Vec<_> = MemoryKind::ALL.into_iter().filter(|&it| self[it] > 0).collect();
        kinds.sort_by_key(|&kind| Reverse(self[kind]));
        let part = |kind: MemoryKind| format!("{} {}", kind.name(), text::bytes(self[kind] as f64));
        kinds.into_iter().map(part).collect::<Vec<_>>().join(", ")
    }
}

impl Index<MemoryKind> for Kinds {
    type Output = u64;

    fn index(&self, kind: MemoryKind) -> &u64 {
        match kind {
            MemoryKind::Parameters => &self.parameters,
            MemoryKind::Gradients => &self.gradients,
            MemoryKind::Optimizer => &self.optimizer,
            MemoryKind::Activations => &self.activations,
            MemoryKind::Other => &self.other,
        }
    }
}

impl IndexMut<MemoryKind> for Kinds {
    fn index_mut(&mut self, kind: MemoryKind) -> &mut u64 {
        match kind {
            MemoryKind::Parameters => &mut self.parameters,
            MemoryKind::Gradients => &mut self.gradients,
            MemoryKind::Optimizer => &mut self.optimizer,
            MemoryKind::Activations => &mut self.activations,
            MemoryKind::Other => &mut self.other,
        }
    }
}

/// How some memory came to be counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Provenance {
    /// Torch allocated it.
    #[default]
    Allocated,
    /// It is pinned, or from some other allocator of torch's.
    Pinned,
    /// It is NumPy's, a buffer's or DLPack's.
    Borrowed,
    /// It is a mapped file, or shared memory.
    Mapped,
    /// It was allocated before the recording began.
    Earlier,
    /// The trace lacks its allocation, as between two windows of a sampled recording.
    Unrecorded,
}

impl Provenance {
    /// What to say of it beside its line, or in place of one.
    pub fn note(self) -> Option<&'static str> {
        Some(match self {
            Self::Allocated => return None,
            Self::Pinned => "pinned",
            Self::Borrowed => "borrowed from NumPy or a buffer",
            Self::Mapped => "mapped from a file, or shared",
            Self::Earlier => "allocated before the recording",
            Self::Unrecorded => "allocated in steps that were not captured",
        })
    }
}

/// Whose some memory is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Holder {
    /// The line that allocated it, or that first read it if it is borrowed.
    pub place: Option<Place>,
    /// The module that owns it, or that allocated it.
    pub module: Option<Arc<str>>,
    /// How it came to be counted.
    pub provenance: Provenance,
    /// Whether it is on a GPU.
    pub is_on_device: bool,
}

/// The memory that one line has allocated.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LineHolding {
    /// The line, if it is known.
    #[serde(rename = "site")]
    pub place: Option<Place>,
    /// How it came to be counted.
    pub provenance: Provenance,
    /// Its size.
    #[serde(flatten)]
    pub kinds: Kinds,
}

impl LineHolding {
    /// `train.py:12`, or what is known in place of a line.
    pub fn name(&self) -> String {
        match (&self.place, self.provenance.note()) {
            (Some(place), None) => place.to_string(),
            (Some(place), Some(note)) => format!("{place} ({note})"),
            (None, note) => format!("({})", note.unwrap_or("no line")),
        }
    }
}

/// A process's tensors at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Picture {
    /// The size of all.
    pub kinds: Kinds,
    /// Its parts, which add up to that. An old step's are dropped.
    pub parts: Arc<[(Arc<Holder>, Kinds)]>,
}

impl Picture {
    pub(crate) fn of(parts: impl IntoIterator<Item = (Arc<Holder>, Kinds)>) -> Self {
        let parts: Arc<[_]> = parts.into_iter().collect();
        let mut kinds = Kinds::default();
        parts.iter().for_each(|(_, part)| kinds.add(part));
        Self { kinds, parts }
    }

    /// The same without the other parts.
    pub fn only(&self, is_wanted: impl Fn(&Holder) -> bool) -> Self {
        Self::of(self.parts.iter().filter(|(holder, _)| is_wanted(holder)).cloned())
    }

    /// The size of the parts that came to be counted in one way.
    pub fn bytes_of(&self, provenance: Provenance) -> u64 {
        self.only(|holder| holder.provenance == provenance).kinds.total()
    }

    /// Its kinds, without what counts as other only because its allocation was not captured.
    pub fn of_known_kind(&self) -> Kinds {
        let unrecorded = self.only(|holder| holder.provenance == Provenance::Unrecorded).kinds;
        Kinds { other: self.kinds.other.saturating_sub(unrecorded.other), ..self.kinds }
    }

    /// By line, the largest first.
    pub fn by_line(&self) -> Vec<LineHolding> {
        let mut lines = BTreeMap::new();
        for (holder, kinds) in self.parts.iter() {
            let Holder { place, provenance, .. } = &**holder;
            let new = || LineHolding {
                place: place.clone().map(|it| Place { column: 0, end_column: 0, ..it }),
                provenance: *provenance,
                kinds: Kinds::default(),
            };
            let key = (place.as_ref().map(|it| (&it.file, it.line)), provenance);
            lines.entry(key).or_insert_with(new).kinds.add(kinds);
        }
        let mut lines: Vec<_> = lines.into_values().collect();
        lines.sort_by_key(|line| Reverse(line.kinds.total()));
        lines
    }

    /// By module, without its children, the largest first. `None` is outside any module.
    pub fn by_module(&self) -> Vec<(Option<String>, Kinds)> {
        self.grouped(str::to_owned)
    }

    /// The same, with the members of each list of modules together: `Bert.layer.*.attention`.
    pub fn by_layer(&self) -> Vec<(Option<String>, Kinds)> {
        self.grouped(|module| {
            let fold = |part| if str::parse::<u32>(part).is_ok() { "*" } else { part };
            // The members of the innermost list are seldom alike, as in a `Sequential`.
            let (outer, last) = module.rsplit_once('.').unwrap_or_default();
            match outer {
                "" => module.to_owned(),
                _ => outer.split('.').map(fold).chain([last]).collect::<Vec<_>>().join("."),
            }
        })
    }

    fn grouped(&self, name: impl Fn(&str) -> String) -> Vec<(Option<String>, Kinds)> {
        let mut modules = BTreeMap::<_, Kinds>::new();
        for (holder, kinds) in self.parts.iter() {
            modules.entry(holder.module.as_deref().map(&name)).or_default().add(kinds);
        }
        let mut modules: Vec<_> = modules.into_iter().collect();
        modules.sort_by_key(|(_, kinds)| Reverse(kinds.total()));
        modules
    }

    pub(crate) fn equals(&self, other: &Self) -> bool {
        let mut pairs = self.parts.iter().zip(other.parts.iter());
        self.parts.len() == other.parts.len()
            && pairs.all(|(own, other)| Arc::ptr_eq(&own.0, &other.0) && own.1 == other.1)
    }
}
