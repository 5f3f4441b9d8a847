//! Kernels' sources, launch shapes and arguments.

use smallvec::SmallVec;

use super::driver::gpu;
use super::view::View;
use crate::error::OpError;
use crate::plan;

/// What every kernel's source starts with.
pub(super) const COMMON: &str = include_str!("kernels/common.cuh");

/// The maximum number of threads in a block, as in `kernels/common.cuh`.
pub(super) const THREADS: usize = 256;
pub(super) const WARP: usize = 32;

/// Enough to fill a multiprocessor with blocks of any size. Kernels loop over whatever is left.
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;

/// The maximum size of a kernel's arguments that every GPU accepts.
pub(super) const MAX_ARGUMENT_BYTES: usize = 4096;

/// One file of `kernels/`, which is compiled when one of its kernels is first launched.
pub(super) struct Source(pub &'static str);

/// The work of a launch: so many blocks of so many threads.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

impl Grid {
    /// A thread for each of `elements`.
    pub fn elements(elements: usize) -> Self {
        Self { blocks: elements.div_ceil(THREADS), threads: THREADS }
    }

    /// A block of whole warps for each of `rows`, in which a thread takes about four elements.
    pub fn rows(rows: usize, length: usize) -> Self {
        Self { blocks: rows, threads: (length / 4).next_multiple_of(WARP).clamp(WARP, THREADS) }
    }
}

impl Source {
    pub fn launch(
        &'static self,
        name: &'static str,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<(), OpError> {
        let key = [std::ptr::from_ref(self).addr()];
        launch(name, &key, || [COMMON, self.0].concat(), grid, arguments)
    }
}

/// Queues the kernel `name`. `source` may depend on `key` and on nothing else.
pub(super) fn launch(
    name: &'static str,
    key: &[usize],
    source: impl FnOnce() -> String,
    grid: Grid,
    arguments: &[&dyn Argument],
) -> Result<(), OpError> {
    if grid.blocks == 0 {
        return Ok(());
    }
    let (gpu, mut packed) = (gpu()?, Arguments(SmallVec::new()));
    let module = plan::compiled(key, || gpu.compile(&source()))?;
    arguments.iter().for_each(|argument| argument.pack(&mut packed));
    let blocks = grid.blocks.min(gpu.multiprocessors * BLOCKS_PER_MULTIPROCESSOR);
    gpu.launch(&module, name, [blocks as u32, grid.threads as u32], &packed.0)
}

/// A kernel's arguments, each at the next multiple of its alignment.
pub(super) struct Arguments(SmallVec<[u8; 1024]>);

impl Arguments {
    pub fn words(&mut self, words: &[usize]) {
        self.0.resize(self.0.len().next_multiple_of(size_of::<u64>()), 0);
        words.iter().for_each(|&word| self.0.extend_from_slice(&(word as u64).to_ne_bytes()));
    }
}

/// What a kernel can be given. A `usize` is an `i64` there, and a view points to its first element.
pub(super) trait Argument {
    fn pack(&self, arguments: &mut Arguments);
}

impl Argument for usize {
    fn pack(&self, arguments: &mut Arguments) {
        arguments.words(&[*self]);
    }
}

impl Argument for bool {
    fn pack(&self, arguments: &mut Arguments) {
        usize::from(*self).pack(arguments);
    }
}

impl Argument for f32 {
    fn pack(&self, arguments: &mut Arguments) {
        arguments.0.extend_from_slice(&self.to_ne_bytes());
    }
}

impl Argument for View<'_> {
    fn pack(&self, arguments: &mut Arguments) {
        (self.address() as usize).pack(arguments);
    }
}

/// Each is an argument of its own.
impl<T: Argument> Argument for &[T] {
    fn pack(&self, arguments: &mut Arguments) {
        self.iter().for_each(|each| each.pack(arguments));
    }
}
