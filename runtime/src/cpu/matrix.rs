//! The product of two strided matrices, by the method that suits their shapes.

use super::rows;
use super::simd::{Simd, each_wide_vector, vectorized};

#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub values: &'a [f32],
    pub size: [usize; 2],
    pub strides: [usize; 2],
}

/// A matrix to write, whose rows are `stride` apart and have no gaps.
pub(super) struct Target<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub(super) enum Base<'a> {
    Zero,
    /// The same row for each of the target's.
    Row(&'a [f32]),
    /// What the target holds.
    Target,
}

impl<'a> Matrix<'a> {
    pub fn dense(values: &'a [f32], size: [usize; 2]) -> Self {
        Self { values, size, strides: [size[1], 1] }
    }

    pub fn transposed(self) -> Self {
        let Self { values, size: [rows, columns], strides: [down, across] } = self;
        Self { values, size: [columns, rows], strides: [across, down] }
    }

    /// `count` rows from `start` on.
    pub fn rows(self, start: usize, count: usize) -> Self {
        Self {
            // A matrix with no columns has rows, but no values.
            values: self.values.get(start * self.strides[0]..).unwrap_or_default(),
            size: [count, self.size[1]],
            ..self
        }
    }

    #[cfg(target_arch = "x86_64")]
    pub fn columns(self, start: usize, count: usize) -> Self {
        self.transposed().rows(start, count).transposed()
    }

    /// Whether it has elements, and all of them lie in `values`.
    pub fn is_in_bounds(&self) -> bool {
        let last = |axis: usize| self.size[axis].checked_sub(1)?.checked_mul(self.strides[axis]);
        last(0)
            .zip(last(1))
            .and_then(|(down, across)| down.checked_add(across))
            .is_some_and(|it| it < self.values.len())
    }

    fn has_dense_rows(&self) -> bool {
        self.strides[1] == 1 || self.size[1] == 1
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.strides[0] + column * self.strides[1]]
    }

    /// Its rows must be dense.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.strides[0]..][..self.size[1]]
    }
}

#[cfg(target_arch = "x86_64")]
impl Base<'_> {
    /// For the target's columns from `column` on.
    pub fn starting_at(self, column: usize) -> Self {
        if let Self::Row(row) = self { Self::Row(&row[column..]) } else { self }
    }
}

impl Target<'_> {
    #[inline(always)]
    fn begin_row(&mut self, row: usize, width: usize, base: Base<'_>) -> &mut [f32] {
        let values = &mut self.values[row * self.stride..][..width];
        match base {
            Base::Zero => values.fill(0.0),
            Base::Row(row) => values.copy_from_slice(&row[..width]),
            Base::Target => {}
        }
        values
    }
}

/// Writes `base` plus the product to `target`, on this thread.
pub(super) fn multiply(
    mut target: Target<'_>,
    base: Base<'_>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let ([m, k], n) = (left.size, right.size[1]);
    if m == 0 || n == 0 || k == 0 {
        if n > 0 {
            for row in 0..m {
                target.begin_row(row, n, base);
            }
        }
        return;
    }
    if n == 1 && m > 1 && target.stride == 1 && !matches!(base, Base::Row(_)) {
        // A column is also a row.
        return multiply(
            Target { stride: m, ..target },
            base,
            right.transposed(),
            left.transposed(),
        );
    }
    if m <= 2 && k > 1 && left.has_dense_rows() && right.transposed().has_dense_rows() {
        vectorized!(|simd| for row in 0..m {
            for (column, sum) in target.begin_row(row, n, base).iter_mut().enumerate() {
                *sum += rows::dot(simd, left.row(row), right.transposed().row(column));
            }
        });
    } else if k == 1 && right.has_dense_rows() && matches!(base, Base::Zero) {
        vectorized!(|simd| for row in 0..m {
            let (products, factor) =
                (&mut target.values[row * target.stride..][..n], left.at(row, 0));
            each_wide_vector!(simd, n, |at| at
                .store(products, at.load(right.values).mul_add(factor, 0.0)));
        });
    } else if (m <= 2 || k == 1) && right.has_dense_rows() {
        vectorized!(|simd| for row in 0..m {
            add_scaled_rows(simd, target.begin_row(row, n, base), left.rows(row, 1), right);
        });
    } else {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = pulp::x86::V3::try_new() {
            return super::packed::multiply(simd, target, base, left, right);
        }
        multiply_portably(target, base, left, right);
    }
}

/// Streams through `right` once, which is all that a product with one row needs.
#[inline(always)]
fn add_scaled_rows<S: Simd>(simd: S, sums: &mut [f32], factors: Matrix<'_>, right: Matrix<'_>) {
    let (depth, width) = (right.size[0], sums.len());
    macro_rules! add {
        ($first:expr, $($offset:literal)+) => {{
            let terms = [$((&right.row($first + $offset)[..width], factors.at(0, $first + $offset))),+];
            each_wide_vector!(simd, width, |at| {
                let mut sum = at.load(sums);
                $(sum = at.load(terms[$offset].0).mul_add(terms[$offset].1, sum);)+
                at.store(sums, sum);
            });
        }};
    }
    for group in 0..depth / 4 {
        add!(group * 4, 0 1 2 3);
    }
    for row in depth / 4 * 4..depth {
        add!(row, 0);
    }
}

/// For processors without AVX2.
fn multiply_portably(mut target: Target<'_>, base: Base<'_>, left: Matrix<'_>, right: Matrix<'_>) {
    let ([m, k], [inner, n]) = (left.size, right.size);
    for row in 0..m {
        target.begin_row(row, n, base);
    }
    assert!(
        k == inner && (m == 1 || target.stride >= n) && left.is_in_bounds() && right.is_in_bounds()
    );
    // SAFETY: `begin_row` has reached every row of the target, which is borrowed uniquely, and the
    // assertion shows that those rows are distinct and that both factors lie within their slices.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            target.values.as_mut_ptr(),
            1,
            target.stride as isize,
            true,
            left.values.as_ptr(),
            left.strides[1] as isize,
            left.strides[0] as isize,
            right.values.as_ptr(),
            right.strides[1] as isize,
            right.strides[0] as isize,
            1.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, whose products and sums are exact in any order.
    fn numbers(count: usize) -> Vec<f32> {
        (0..count).map(|at| (at * 7919 % 13) as f32 - 6.0).collect()
    }

    #[test]
    fn every_method_gives_the_plain_product_for_every_edge_and_layout() {
        let values = numbers(700_000);
        let layouts = |size: [usize; 2]| {
            [[size[1], 1], [1, size[0] + 3], [2 * size[1], 2], [0, 1], [1024, 1]]
                .map(|strides| Matrix { values: &values, size, strides })
        };
        for [m, k, n] in [
            [1, 9, 21],
            [2, 1, 8],
            [21, 9, 1],
            [7, 5, 3],
            [13, 17, 41],
            [16, 600, 24],
            [26, 3, 32],
            [5, 260, 300],
            [47, 131, 71],
            [14, 70, 301],
        ] {
            for (left, right) in layouts([m, k])
                .into_iter()
                .flat_map(|left| layouts([k, n]).map(|right| (left, right)))
            {
                let product = |i, j| (0..k).map(|at| left.at(i, at) * right.at(at, j)).sum::<f32>();
                let products: Vec<_> = (0..m * n).map(|at| product(at / n, at % n)).collect();
                for (method, stride) in [
                    (multiply as fn(Target<'_>, Base<'_>, _, _), n),
                    (multiply, n + 1),
                    (multiply_portably, n),
                ] {
                    for base in [Base::Zero, Base::Row(&values), Base::Target] {
                        let mut result = vec![5.0; m * stride];
                        method(Target { values: &mut result, stride }, base, left, right);
                        for (at, &found) in result.iter().enumerate() {
                            let (i, j) = (at / stride, at % stride);
                            let expected = match base {
                                _ if j == n => 5.0,
                                Base::Zero => products[i * n + j],
                                Base::Row(row) => products[i * n + j] + row[j],
                                Base::Target => products[i * n + j] + 5.0,
                            };
                            assert_eq!(
                                found, expected,
                                "{m}x{k}x{n} {:?} {:?}",
                                left.strides, right.strides
                            );
                        }
                    }
                }
            }
        }
    }

    /// Few rows take other paths than many, and a thread may be given either. Few columns take the
    /// tiles of AVX2 even where there is AVX-512.
    #[test]
    #[cfg(target_arch = "x86_64")]
    fn an_elements_bits_do_not_depend_on_the_rows_and_columns_beside_it() {
        let Some(simd) = pulp::x86::V3::try_new() else { return };
        let values: Vec<_> = numbers(700_000).iter().map(|number| number / 7.0).collect();
        let [m, k, n] = [70, 301, 2011];
        let left = Matrix::dense(&values, [m, k]);
        for right in [Matrix::dense(&values, [k, n]), Matrix::dense(&values, [n, k]).transposed()] {
            for base in [Base::Zero, Base::Row(&values), Base::Target] {
                let by = |rows: usize| {
                    let mut result = values[..m * n].to_vec();
                    for (part, values) in result.chunks_mut(rows * n).enumerate() {
                        let left = left.rows(part * rows, values.len() / n);
                        let target = Target { values, stride: n };
                        super::super::packed::multiply(simd, target, base, left, right);
                    }
                    bytemuck::cast_vec::<f32, u32>(result)
                };
                let whole = by(m);
                for rows in [5, 13, 16, 23, 64] {
                    assert!(by(rows) == whole, "{rows} rows at a time, {:?}", right.strides);
                }
                let mut result = values[..m * n].to_vec();
                for column in (0..n).step_by(16) {
                    let target = Target { values: &mut result[column..], stride: n };
                    let (base, right) =
                        (base.starting_at(column), right.columns(column, 16.min(n - column)));
                    super::super::packed::multiply(simd, target, base, left, right);
                }
                assert!(bytemuck::cast_slice::<f32, u32>(&result) == whole, "{:?}", right.strides);
            }
        }
    }
}
