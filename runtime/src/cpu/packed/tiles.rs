//! The innermost loops of the product, whose sums stay in registers.
//!
//! They are assembly because the compiler runs out of registers for their addresses, and then
//! spends about 100 instructions between two tiles.

use std::arch::asm;
use std::mem::offset_of;

use super::HEIGHT;

/// What tiles do at each level besides their products, at [`Tiles::places`].
#[derive(Clone, Copy)]
pub(super) enum Extra {
    Nothing,
    /// The place need not exist.
    Prefetch,
    /// Copies the left factor's column, which must be dense and have four rows or more.
    KeepLeft,
    /// Copies the right factor's line.
    KeepRight,
}

/// Addresses along two axes. The steps are in bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Grid {
    start: *const f32,
    inner: usize,
    outer: usize,
}

impl Grid {
    pub const NONE: Self = Self { start: std::ptr::null(), inner: 0, outer: 0 };

    /// `strides` count values.
    #[inline(always)]
    pub fn new(start: *const f32, strides: [usize; 2]) -> Self {
        let [inner, outer] = strides.map(|stride| stride.wrapping_mul(size_of::<f32>()));
        Self { start, inner, outer }
    }
}

/// Tiles side by side, each of which writes its terms plus its products to its target.
#[repr(C)]
pub(super) struct Tiles<const WIDTH: usize> {
    pub depth: usize,
    /// By row and level.
    pub left: Grid,
    /// These two are by level and tile.
    pub right: Grid,
    pub places: Grid,
    /// These two are by row and tile.
    pub terms: Grid,
    pub target: Grid,
}

type Kernel<const WIDTH: usize> = unsafe fn(&mut Tiles<WIDTH>, usize);

impl<const WIDTH: usize> Tiles<WIDTH> {
    /// By their extra work and their rows.
    const KERNELS: &[[Kernel<WIDTH>; HEIGHT]; 4] =
        &[Self::by_rows::<0>(), Self::by_rows::<1>(), Self::by_rows::<2>(), Self::by_rows::<3>()];

    const fn by_rows<const X: u8>() -> [Kernel<WIDTH>; HEIGHT] {
        [
            run::<WIDTH, 1, X>,
            run::<WIDTH, 2, X>,
            run::<WIDTH, 3, X>,
            run::<WIDTH, 4, X>,
            run::<WIDTH, 5, X>,
            run::<WIDTH, 6, X>,
        ]
    }

    /// Computes `count` tiles, and moves the grids that it uses past them.
    ///
    /// # Safety
    ///
    /// The processor has AVX2 and FMA, and AVX-512 for wide tiles. For those tiles, `rows` and the
    /// depth: each address of `left` has a value, each of `right`, `target` and `terms` has a tile's
    /// width of them, and each of `places` has room for what `extra` copies. Only `terms` may be
    /// [`Grid::NONE`].
    #[inline(always)]
    pub unsafe fn run(&mut self, rows: usize, extra: Extra, count: usize) {
        if count > 0 {
            // SAFETY: as the caller promises.
            unsafe { Self::KERNELS[extra as usize][rows - 1](self, count) }
        }
    }
}

/// # Safety
///
/// As for [`Tiles::run`], and `count` is not 0.
#[target_feature(enable = "avx2,fma")]
unsafe fn run<const WIDTH: usize, const ROWS: usize, const EXTRA: u8>(
    tiles: &mut Tiles<WIDTH>,
    count: usize,
) {
    // SAFETY: it touches only `tiles` and the addresses that the caller vouches for, and every
    // register that it changes is declared.
    unsafe {
        asm!(
            include_str!("tiles.s"),
            vector = const WIDTH / 2 * size_of::<f32>(),
            rows = const ROWS,
            extra = const EXTRA,
            prefetch = const Extra::Prefetch as u8,
            keep_left = const Extra::KeepLeft as u8,
            keep_right = const Extra::KeepRight as u8,
            depth = const offset_of!(Tiles<WIDTH>, depth),
            left = const offset_of!(Tiles<WIDTH>, left),
            right = const offset_of!(Tiles<WIDTH>, right),
            places = const offset_of!(Tiles<WIDTH>, places),
            terms = const offset_of!(Tiles<WIDTH>, terms),
            target = const offset_of!(Tiles<WIDTH>, target),
            inner = const offset_of!(Grid, inner),
            outer = const offset_of!(Grid, outer),
            in("r8") tiles.left.inner,
            in("r9") tiles.left.outer,
            in("r11") tiles.right.inner,
            in("r13") tiles.places.inner,
            in("rdi") tiles,
            in("rsi") count,
            out("r12") _,
            out("r14") _,
            clobber_abi("sysv64"),
            options(nostack),
        );
    }
}
