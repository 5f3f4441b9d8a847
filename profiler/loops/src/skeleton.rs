//! An outline as a trace stores it in place of the source.

use dltop_trace::{Block, BlockKind, NameId, Skeleton};

use crate::{Kind, Position, Region, SourceOutline};

impl SourceOutline {
    /// The parts of the outline that an analysis needs, for the file named `file`.
    pub fn skeleton(&self, file: NameId) -> Skeleton {
        let block = |Region { kind, line, start, end }: &Region| {
            let (kind, name) = match kind {
                Kind::Function(name) => (BlockKind::Function, name.clone()),
                Kind::Anonymous => (BlockKind::Anonymous, String::new()),
                Kind::For(_) | Kind::Loop => (BlockKind::Loop, String::new()),
                Kind::Comprehension => (BlockKind::Comprehension, String::new()),
                Kind::With(_) => return None,
            };
            let [start, end] = [start, end].map(|at| (at.line, at.column));
            Some(Block { kind, name, line: *line, start, end })
        };
        let blocks = self.regions.iter().filter_map(block).collect();
        Skeleton { file, blocks, exits: self.exits.clone() }
    }
}

impl From<Skeleton> for SourceOutline {
    fn from(skeleton: Skeleton) -> Self {
        let region = |Block { kind, name, line, start, end }| {
            let kind = match kind {
                BlockKind::Function => Kind::Function(name),
                BlockKind::Anonymous => Kind::Anonymous,
                BlockKind::Loop => Kind::Loop,
                BlockKind::Comprehension => Kind::Comprehension,
                _ => return None,
            };
            let [start, end] = [start, end].map(|(line, column)| Position { line, column });
            Some(Region { kind, line, start, end })
        };
        let regions = skeleton.blocks.into_iter().filter_map(region).collect();
        Self { regions, exits: skeleton.exits, ..Self::default() }
    }
}
