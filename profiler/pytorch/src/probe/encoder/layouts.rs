//! Numbers tensors' types. The same few come up again and again, so the latest are cached.

use std::hash::{BuildHasher, Hasher};

use dltop_pytorch_core::TensorMeta;
use dltop_record::Writer;
use dltop_trace::{LayoutId, TensorType};
use foldhash::quality::FixedState;

const SLOTS: usize = 512;

/// Each by a 64-bit hash of the type, and of the writer's generation in which the number holds.
pub struct Layouts(Box<[(u64, LayoutId); SLOTS]>);

impl Default for Layouts {
    fn default() -> Self {
        Self(Box::new([Default::default(); SLOTS]))
    }
}

impl Layouts {
    pub fn of(&mut self, writer: &mut Writer, meta: &TensorMeta) -> LayoutId {
        let mut hasher = FixedState::default().build_hasher();
        hasher.write_u64(writer.generation());
        hasher.write_u32(meta.shape.len() as u32);
        hasher.write_u16(meta.dtype.number);
        hasher.write_u16(u16::from_ne_bytes([meta.device.kind, meta.device.index as u8]));
        for (&length, &stride) in meta.shape.iter().zip(&meta.strides) {
            hasher.write_u128(u128::from(length) << 64 | u128::from(stride as u64));
        }
        let hash = hasher.finish();
        let slot = &mut self.0[hash as usize % SLOTS];
        if slot.0 != hash {
            *slot = (hash, number(writer, meta));
        }
        slot.1
    }
}

#[cold]
fn number(writer: &mut Writer, meta: &TensorMeta) -> LayoutId {
    let device = writer.name(&meta.device.to_string());
    let tensor = TensorType {
        dtype: writer.name(&meta.dtype.name),
        element_bytes: meta.dtype.bytes,
        device,
        shape: meta.shape.clone(),
        strides: meta.strides.clone(),
    };
    writer.layout(&tensor)
}
