//! Tensors in safetensors files.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use crate::call::composite;
use crate::error::{OpError, Result, require};
use crate::{DType, Tensor, files};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

/// Writes tensors to a safetensors file, under their names.
#[track_caller]
pub fn save_tensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
) -> Result<()> {
    let path = path.as_ref();
    let failed = |error| OpError::from(format!("cannot write {}: {error}", path.display()));
    composite("save_tensors", &[], || {
        let mut all = BTreeMap::new();
        for (name, tensor) in tensors {
            let name = name.into();
            require!(name != "__metadata__", "the format keeps the name {name:?} for itself");
            require!(!all.contains_key(&name), "two tensors are named {name:?}");
            all.insert(name, (tensor, tensor.to_bytes("save_tensors")?));
        }
        let mut views = Vec::new();
        for (name, (tensor, bytes)) in &all {
            let dtype = match tensor.dtype() {
                DType::F32 => Dtype::F32,
                DType::I64 => Dtype::I64,
                DType::Bool => Dtype::BOOL,
            };
            views.push((
                name,
                TensorView::new(dtype, tensor.shape().to_vec(), bytes).map_err(failed)?,
            ));
        }
        safetensors::serialize_to_file(views, None, path).map_err(failed)
    })
}

/// Reads a safetensors file. Floats of other widths become `f32`, and 32-bit integers `i64`.
#[track_caller]
pub fn load_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    composite("load_tensors", &[], || {
        let bytes = files::read_for("load_tensors", path)?;
        let file = SafeTensors::deserialize(&bytes)
            .map_err(|error| format!("{} is not a safetensors file: {error}", path.display()))?;
        let mut views = file.tensors();
        views.sort_by(|a, b| a.0.cmp(&b.0));
        views.into_iter().map(|(name, view)| Ok((name.clone(), convert(&name, &view)?))).collect()
    })
}

fn convert(name: &str, view: &TensorView<'_>) -> Result<Tensor, OpError> {
    fn each<T, const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> T) -> Vec<T> {
        bytes.as_chunks().0.iter().copied().map(read).collect()
    }
    let (bytes, shape) = (view.data(), view.shape());
    Ok(match view.dtype() {
        Dtype::F32 => Tensor::from_bytes("from_slice", DType::F32, bytes, shape),
        Dtype::I64 => Tensor::from_bytes("from_slice", DType::I64, bytes, shape),
        Dtype::BOOL => Tensor::from_slice(&each(bytes, |[byte]| byte != 0), shape),
        Dtype::F16 => {
            Tensor::from_slice(&each(bytes, |it| half::f16::from_le_bytes(it).to_f32()), shape)
        }
        Dtype::BF16 => {
            Tensor::from_slice(&each(bytes, |it| half::bf16::from_le_bytes(it).to_f32()), shape)
        }
        Dtype::F64 => Tensor::from_slice(&each(bytes, |it| f64::from_le_bytes(it) as f32), shape),
        Dtype::I32 => {
            Tensor::from_slice(&each(bytes, |it| i64::from(i32::from_le_bytes(it))), shape)
        }
        other => {
            return Err(format!(
                "{name:?} has elements of the type {other}, which no tensor holds"
            )
            .into());
        }
    }?)
}
