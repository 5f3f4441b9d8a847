//! Looking rows up in a table.

use super::check_indices;
use crate::Tensor;
use crate::call::{Call, Made};
use crate::error::{Refusal, Result};

impl Tensor {
    /// The rows of this `[rows, width]` table that `indices` name, as `[..., width]`.
    #[track_caller]
    pub fn embedding(&self, indices: &Self) -> Result<Self> {
        let (table, indices) = (self.contiguous()?, indices.contiguous()?);
        Call::new("embedding", &[&table, &indices]).run(
            || gather(&table, &indices),
            |_| {
                let (shape, indices) = (table.layout().shape.clone(), indices.clone());
                move |gradient: &Self, _| {
                    let gradient = gradient.contiguous()?;
                    Call::new("embedding_backward", &[&gradient, &indices])
                        .run_constant(|| scatter(&gradient, &indices, &shape))
                }
            },
        )
    }
}

fn gather(table: &Tensor, indices: &Tensor) -> Result<Made, Refusal> {
    let &[rows, width @ (1..)] = table.shape() else {
        return Err("the table needs two axes, and rows that are not empty".to_owned());
    };
    let shape = [indices.shape(), &[width]].concat();
    let (table, indices) = (table.dense_elements::<f32>()?, indices.dense_elements::<i64>()?);
    check_indices(indices, rows)?;
    Made::dense(&shape, |found: &mut [f32], _| {
        for (row, &index) in found.chunks_exact_mut(width).zip(indices) {
            row.copy_from_slice(&table[index as usize * width..][..width]);
        }
    })
}

fn scatter(gradient: &Tensor, indices: &Tensor, shape: &[usize]) -> Result<Made, Refusal> {
    let (gradient, indices) = (gradient.dense_elements::<f32>()?, indices.dense_elements::<i64>()?);
    Made::dense(shape, |table: &mut [f32], _| {
        table.fill(0.0);
        for (row, &index) in gradient.chunks_exact(shape[1]).zip(indices) {
            let sums = &mut table[index as usize * shape[1]..];
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
    })
}
