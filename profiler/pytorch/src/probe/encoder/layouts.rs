//! Numbers tensors' types. The same few come up again and again, so the latest are cached.

use dltop_pytorch_core::TensorMeta;
use dltop_record::Writer;
use dltop_trace::{LayoutId, TensorType};

const SLOT_BITS: u32 = 8;

/// Each with the writer's generation in which its number holds.
pub struct Layouts(Vec<Option<(u64, TensorMeta, LayoutId)>>);

impl Default for Layouts {
    fn default() -> Self {
        Self(vec![None; 1 << SLOT_BITS])
    }
}

impl Layouts {
    pub fn of(&mut self, writer: &mut Writer, meta: &TensorMeta) -> LayoutId {
        let axes = meta.shape.iter().zip(&meta.strides);
        let mix = |hash: u64, (&length, &stride): (&u64, &i64)| {
            (hash ^ length ^ (stride as u64) << 32)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(SLOT_BITS)
        };
        let hash = axes.clone().fold(meta.dtype.number.into(), mix);
        let slot = &mut self.0[(hash & ((1 << SLOT_BITS) - 1)) as usize];
        if let Some((generation, known, id)) = slot
            && (*generation, known.dtype.number, known.device)
                == (writer.generation(), meta.dtype.number, meta.device)
            && known.shape.iter().zip(&known.strides).eq(axes)
        {
            return *id;
        }
        let id = number(writer, meta);
        *slot = Some((writer.generation(), meta.clone(), id));
        id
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
