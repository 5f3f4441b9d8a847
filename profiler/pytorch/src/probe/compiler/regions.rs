//! Tells which region a range of compiled code belongs to.

use std::sync::Mutex;

use dltop_pytorch_core::{AutogradNode, Node, Stack, compiler};
use dltop_trace::{GenerationalMap, RegionFlags};

use super::messages::CompileId;
use crate::probe::lock::lock;
use crate::probe::process::Probe;

const MAX_ENTRIES: usize = 1 << 12;

const REGION: &[u8] = b"Torch-Compiled Region";
/// The forward and the backward node of a region that needs gradients.
pub const FORWARD_NODE: &[u8] = b"CompiledFunction";
pub const BACKWARD_NODE: &[u8] = b"CompiledFunctionBackward";

/// A region, on top of the call that entered compiled code.
#[derive(Clone, Copy)]
pub struct Region {
    pub stack: &'static Stack,
    pub flags: RegionFlags,
}

impl Region {
    /// The same region on top of another call.
    pub fn called_by(self, probe: &Probe, call: Option<&'static Stack>) -> Self {
        if self.stack.caller == call {
            return self;
        }
        Self { stack: probe.stacks.on_top_of(call, self.stack.file, &self.stack.place), ..self }
    }
}

/// No other lock is taken while this is held.
pub struct Regions(Mutex<Tables>);

struct Tables {
    /// The functions behind one decorator are versions of its wrapper, and so share a number.
    by_id: GenerationalMap<CompileId, Region>,
    /// The function that was compiled at each stack, or `None` if several were. Only this tells the
    /// regions of a torch that does not number its ranges.
    by_caller: GenerationalMap<&'static Stack, Option<Region>>,
    by_node: GenerationalMap<AutogradNode, Region>,
}

impl Default for Regions {
    fn default() -> Self {
        Self(Mutex::new(Tables {
            by_id: GenerationalMap::new(MAX_ENTRIES),
            by_caller: GenerationalMap::new(MAX_ENTRIES),
            by_node: GenerationalMap::new(MAX_ENTRIES),
        }))
    }
}

impl Regions {
    /// `caller` is the stack at which it will run, if it was compiled.
    pub fn add(&self, id: CompileId, region: Region, caller: Option<&'static Stack>) {
        let Tables { by_id, by_caller, .. } = &mut *lock(&self.0);
        by_id.insert(id, region);
        if let Some(caller) = caller {
            let is_same =
                |known: Region| known.stack == region.stack && known.flags == region.flags;
            let is_only_one = by_caller.get(caller).is_none_or(|known| known.is_some_and(is_same));
            by_caller.insert(caller, is_only_one.then_some(region));
        }
    }

    pub fn numbered(&self, id: CompileId) -> Option<Region> {
        lock(&self.0).by_id.get(id).copied()
    }

    /// The region whose range has this name, and starts in these frames.
    pub fn starting(&self, probe: &Probe, name: &[u8], nodes: &[&'static Node]) -> Option<Region> {
        // The rest is `: 3/1`, for the second version of the fourth function.
        let id = str::from_utf8(name.strip_prefix(REGION)?).ok()?;
        let mut numbers = id.rsplit([' ', '/']).map_while(|number| number.parse().ok());
        let region = match numbers.next().zip(numbers.next()) {
            Some((version, number)) => self.numbered((number, version)),
            None => lock(&self.0).by_caller.get(nodes.last()?.stack).and_then(|it| *it),
        };
        let call = compiler::entering(nodes).last().map(|node| node.stack);
        match region {
            Some(region) => Some(region.called_by(probe, call)),
            None => Some(Region { stack: call?, flags: RegionFlags::UNNAMED }),
        }
    }

    pub fn add_node(&self, node: AutogradNode, region: Region) {
        let flags = region.flags | RegionFlags::BACKWARD;
        lock(&self.0).by_node.insert(node, Region { flags, ..region });
    }

    pub fn of_node(&self, node: AutogradNode) -> Option<Region> {
        lock(&self.0).by_node.get(node).copied()
    }
}
