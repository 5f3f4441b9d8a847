//! The matrix product for AVX2: a block of the right factor is packed to stay in the L2 cache, and
//! tiles of 6 by 16 sums stay in registers.

use std::arch::x86_64::*;
use std::cell::RefCell;

use pulp::x86::V3;

use super::matrix::{Base, Matrix, Target};

const WIDTH: usize = 16;
const DEPTH: usize = 256;
/// The rows of the left factor that are copied at once: two tiles' worth.
const BAND: usize = 12;
/// The values in a packed block: half of a 512 KiB cache.
const BLOCK: usize = 64 << 10;
/// A factor that spans no more values than this is read in place, without packing.
const MAX_UNPACKED_VALUES: usize = 4 << 10;

#[repr(C, align(64))]
struct Packs {
    right: [f32; BLOCK],
    left: [f32; BAND * (DEPTH + WIDTH)],
}

// SAFETY: it holds nothing but floats, for which zeros are valid.
unsafe impl bytemuck::Zeroable for Packs {}

thread_local! {
    /// Their size follows the caches, and does not depend on that of any tensor.
    static PACKS: RefCell<Box<Packs>> = RefCell::new(bytemuck::zeroed_box());
}

/// No size may be 0.
pub(super) fn multiply(
    _: V3,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    // SAFETY: a `V3` exists only on a processor that has AVX2 and FMA.
    PACKS.with_borrow_mut(|packs| unsafe { in_blocks(packs, target, base, left, right) });
}

#[target_feature(enable = "avx2,fma")]
fn in_blocks(
    packs: &mut Packs,
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let ([m, k], n) = (left.size, right.size[1]);
    let depth = k.div_ceil(k.div_ceil(DEPTH));
    let panels = n.div_ceil(WIDTH);
    let breadth = panels.div_ceil(panels.div_ceil(BLOCK / WIDTH / depth)) * WIDTH;
    for column in (0..n).step_by(breadth) {
        let width = breadth.min(n - column);
        for level in (0..k).step_by(depth) {
            let depth = depth.min(k - level);
            let block =
                Panels::of(right.rows(level, depth).columns(column, width), &mut packs.right);
            let base = match base {
                _ if level > 0 => Base::Target,
                Base::Row(row) => Base::Row(&row[column..]),
                other => other,
            };
            let mut row = 0;
            while row < m {
                // A tile of one or two rows would leave the multipliers waiting.
                let rows = if matches!(m - row, 13 | 14) { 6 } else { BAND.min(m - row) };
                let band =
                    pack_left(left.rows(row, rows).columns(level, depth), width, &mut packs.left);
                let mut prefetcher = Prefetcher::of(left.columns(level, depth), row + rows);
                let first = if rows > 8 {
                    6
                } else if rows > 6 {
                    4
                } else {
                    rows
                };
                for (start, count) in [(0, first), (first, rows - first)] {
                    if count > 0 {
                        let values = &mut target.values[(row + start) * target.stride + column..];
                        strip(
                            Target { values, stride: target.stride },
                            base,
                            band.rows(start, count),
                            &block,
                            &mut prefetcher,
                        );
                    }
                }
                row += rows;
            }
        }
    }
}

/// A block of the right factor, as panels of [`WIDTH`] columns that can each be read whole.
struct Panels<'a> {
    values: &'a [f32],
    size: [usize; 2],
    row_stride: usize,
    panel_stride: usize,
}

impl<'a> Panels<'a> {
    #[target_feature(enable = "avx2,fma")]
    fn of(block: Matrix<'a>, pack: &'a mut [f32; BLOCK]) -> Self {
        let Matrix { values, size: size @ [depth, width], strides } = block;
        if strides[1] == 1 && width % WIDTH == 0 && depth * strides[0] <= MAX_UNPACKED_VALUES {
            return Self { values, size, row_stride: strides[0], panel_stride: WIDTH };
        }
        let lines = pack.as_chunks_mut::<WIDTH>().0;
        // The rows and columns that the fast ways below cover.
        let mut done = [0, 0];
        if strides[1] == 1 {
            done = [depth, width / WIDTH * WIDTH];
            for level in 0..depth {
                for (panel, line) in block.row(level).as_chunks::<WIDTH>().0.iter().enumerate() {
                    lines[panel * depth + level] = *line;
                }
            }
        } else if strides[0] == 1 {
            done = [depth / 8 * 8, width / 8 * 8];
            for column in (0..done[1]).step_by(8) {
                let panel = &mut lines[column / WIDTH * depth..][..done[0]];
                transpose(block.transposed().rows(column, 8), panel, column % WIDTH);
            }
        }
        for column in 0..width.next_multiple_of(WIDTH) {
            for level in if column < done[1] { done[0] } else { 0 }..depth {
                let value = if column < width { block.at(level, column) } else { 0.0 };
                lines[column / WIDTH * depth + level][column % WIDTH] = value;
            }
        }
        Self { values: pack, size, row_stride: WIDTH, panel_stride: depth * WIDTH }
    }
}

/// Writes the columns of eight dense rows to half of each of `lines`, which come in eights.
#[target_feature(enable = "avx2,fma")]
fn transpose(rows: Matrix<'_>, lines: &mut [[f32; WIDTH]], half: usize) {
    assert!(
        rows.size[0] == 8
            && lines.len() <= rows.size[1]
            && rows.strides[1] == 1
            && rows.is_in_bounds()
            && half <= 8
    );
    for (group, lines) in lines.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        // SAFETY: by the assertion, each of the rows has four values from this group's first on.
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| unsafe {
            let low = rows.values.as_ptr().add(row * rows.strides[0] + group * 4);
            _mm256_loadu2_m128(low.add(4 * rows.strides[0]), low)
        });
        let pairs = [
            (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)),
            (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)),
        ];
        for (at, (ab, cd)) in pairs.into_iter().enumerate() {
            // SAFETY: a line has eight values from `half` on.
            unsafe {
                _mm256_storeu_ps(
                    lines[2 * at].as_mut_ptr().add(half),
                    _mm256_shuffle_ps::<0x44>(ab, cd),
                );
                _mm256_storeu_ps(
                    lines[2 * at + 1].as_mut_ptr().add(half),
                    _mm256_shuffle_ps::<0xee>(ab, cd),
                );
            }
        }
    }
}

/// A band of the left factor that stays in the L1 cache while `width` columns pass it.
#[target_feature(enable = "avx2,fma")]
fn pack_left<'a>(band: Matrix<'a>, width: usize, pack: &'a mut [f32]) -> Matrix<'a> {
    let Matrix { size: size @ [rows, depth], strides, .. } = band;
    if width <= 2 * WIDTH {
        band
    } else if strides[1] == 1 && strides[0] % 512 == 0 {
        // Such rows all fall in the same sets of the cache.
        for (row, copy) in pack.chunks_exact_mut(DEPTH + WIDTH).take(rows).enumerate() {
            copy[..depth].copy_from_slice(band.row(row));
        }
        Matrix { values: pack, size, strides: [DEPTH + WIDTH, 1] }
    } else if strides[0] == 1 && depth * strides[1] > MAX_UNPACKED_VALUES {
        for (level, copy) in pack.as_chunks_mut::<BAND>().0[..depth].iter_mut().enumerate() {
            let column = &band.values[level * strides[1]..];
            match column.first_chunk() {
                Some(whole) => *copy = *whole,
                None => copy[..rows].copy_from_slice(&column[..rows]),
            }
        }
        Matrix { values: pack, size, strides: [1, BAND] }
    } else {
        band
    }
}

/// The lines of the next band, which are fetched a few at a time while this one is multiplied.
struct Prefetcher {
    next: *const f32,
    stride: usize,
    /// The runs of lines that are left, the lines in each, and those done in the first.
    runs: usize,
    lines: usize,
    done: usize,
}

impl Prefetcher {
    fn of(left: Matrix<'_>, row: usize) -> Self {
        let Matrix { size: [rows, depth], strides, values } = left;
        let (runs, lines, stride) = match strides {
            _ if row >= rows || rows * depth <= MAX_UNPACKED_VALUES => (0, 0, 0),
            [stride, 1] => (BAND, depth.div_ceil(WIDTH), stride),
            [_, stride] => (depth, 1, stride),
        };
        // The last value of a column's band lies in the line that earlier bands have not touched.
        let first = if strides[1] != 1 { row + BAND - 1 } else { row };
        Self {
            next: values.as_ptr().wrapping_add(first * strides[0]),
            stride,
            runs,
            lines,
            done: 0,
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn fetch(&mut self) {
        for _ in 0..8 {
            if self.runs == 0 {
                return;
            }
            _mm_prefetch::<_MM_HINT_T1>(self.next.wrapping_add(self.done * WIDTH).cast());
            self.done += 1;
            if self.done == self.lines {
                self.next = self.next.wrapping_add(self.stride);
                self.runs -= 1;
                self.done = 0;
            }
        }
    }
}

/// The product of up to six rows with a block.
#[target_feature(enable = "avx2,fma")]
fn strip(
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: &Panels<'_>,
    prefetcher: &mut Prefetcher,
) {
    match left.size[0] {
        1 => tiles::<1>(target, base, left, right, prefetcher),
        2 => tiles::<2>(target, base, left, right, prefetcher),
        3 => tiles::<3>(target, base, left, right, prefetcher),
        4 => tiles::<4>(target, base, left, right, prefetcher),
        5 => tiles::<5>(target, base, left, right, prefetcher),
        _ => tiles::<6>(target, base, left, right, prefetcher),
    }
}

#[target_feature(enable = "avx2,fma")]
fn tiles<const ROWS: usize>(
    target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: &Panels<'_>,
    prefetcher: &mut Prefetcher,
) {
    let (Target { values, stride }, [depth, width]) = (target, right.size);
    let last_line = (width - 1) / WIDTH * right.panel_stride + (depth - 1) * right.row_stride;
    assert!(
        left.size == [ROWS, depth]
            && left.is_in_bounds()
            && last_line + WIDTH <= right.values.len()
    );
    assert!(
        (ROWS - 1) * stride + width <= values.len()
            && !matches!(base, Base::Row(row) if row.len() < width)
    );
    let corner = values.as_mut_ptr();
    let (terms, terms_stride) = match base {
        Base::Zero => (None, 0),
        Base::Row(row) => (Some(row.as_ptr()), 0),
        Base::Target => (Some(corner.cast_const()), stride),
    };
    for column in (0..width).step_by(WIDTH) {
        // SAFETY: the first assertion covers every value of `left` and every line of each panel.
        // The second covers the first `width` values of each row of the target and of the terms,
        // and lanes past those are masked out.
        unsafe {
            for row in 0..ROWS {
                _mm_prefetch::<_MM_HINT_T0>(corner.add(row * stride + column).cast());
            }
            prefetcher.fetch();
            let panel = right.values.as_ptr().add(column / WIDTH * right.panel_stride);
            let sums = sum_products::<ROWS>(left, panel, right.row_stride);
            for (row, halves) in sums.into_iter().enumerate() {
                for (start, mut sum) in [(column, halves[0]), (column + 8, halves[1])] {
                    let place = corner.wrapping_add(row * stride + start);
                    let terms = terms.map(|terms| terms.wrapping_add(row * terms_stride + start));
                    if column + WIDTH <= width {
                        if let Some(terms) = terms {
                            sum = _mm256_add_ps(sum, _mm256_loadu_ps(terms));
                        }
                        _mm256_storeu_ps(place, sum);
                    } else if start < width {
                        let left_over = _mm256_set1_epi32((width - start) as i32);
                        let mask = _mm256_cmpgt_epi32(
                            left_over,
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
                        );
                        if let Some(terms) = terms {
                            sum = _mm256_add_ps(sum, _mm256_maskload_ps(terms, mask));
                        }
                        _mm256_maskstore_ps(place, mask, sum);
                    }
                }
            }
        }
    }
}

/// # Safety
///
/// `left` has `ROWS` rows and lies within its slice. For each of its columns, [`WIDTH`] values can
/// be read from `panel` on, `stride` apart.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn sum_products<const ROWS: usize>(
    left: Matrix<'_>,
    panel: *const f32,
    stride: usize,
) -> [[__m256; 2]; ROWS] {
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    for level in 0..left.size[1] {
        // SAFETY: as the caller promises.
        unsafe {
            let line = panel.add(level * stride);
            let (low, high) = (_mm256_loadu_ps(line), _mm256_loadu_ps(line.add(8)));
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = _mm256_set1_ps(
                    *left.values.as_ptr().add(row * left.strides[0] + level * left.strides[1]),
                );
                *sums =
                    [_mm256_fmadd_ps(factor, low, sums[0]), _mm256_fmadd_ps(factor, high, sums[1])];
            }
        }
    }
    sums
}
