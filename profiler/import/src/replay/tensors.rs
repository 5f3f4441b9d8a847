//! Gives an op its tensors: from an execution trace if there is one, or else their shapes alone.

use dltop_trace::{
    Escape, GenerationalMap, Input, LayoutId, Op, OpId, TensorFlags, TensorType, ValueId,
};
use foldhash::HashMap;
use serde_json::Value;
use smallvec::SmallVec;

use super::out::RecordWriter;
use crate::execution::{Lineage, ResolvedCall};
use crate::texts::StringTable;

pub(super) struct Tensors {
    shapes: StringTable,
    /// A Kineto trace does not say where a tensor is.
    device: &'static str,
    inputs: HashMap<u32, SmallVec<[Input; 3]>>,
    pub lineage: Option<Lineage>,
    layouts: HashMap<LayoutId, LayoutId>,
    /// Maps the lineage's ids to the ids in the records.
    ids: GenerationalMap<u64, OpId>,
}

impl Tensors {
    pub fn new(shapes: StringTable, has_kernels: bool, lineage: Option<Lineage>) -> Self {
        Self {
            shapes,
            device: if has_kernels { "?" } else { "cpu" },
            inputs: HashMap::default(),
            lineage,
            layouts: HashMap::default(),
            ids: GenerationalMap::new(1 << 18),
        }
    }

    pub fn have_identity(&self) -> bool {
        self.lineage.is_some()
    }

    /// Numbers an op, and fills in what it read and made. Returns a digest of its arguments.
    pub fn describe(
        &mut self,
        op: &mut Op,
        link: u64,
        shapes: u32,
        out: &mut RecordWriter<'_>,
    ) -> u64 {
        let resolved =
            self.lineage.as_mut().and_then(|it| it.resolve(link, out.names.get(op.name.0)));
        for Escape { producer, kind } in self.lineage.iter_mut().flat_map(Lineage::escapes) {
            if let Some(&mut producer) = self.ids.get(producer.0) {
                out.emit(Escape { producer, kind });
            }
        }
        let Some(ResolvedCall { id, value, flags, mut inputs, mut outputs, constants }) = resolved
        else {
            op.id = out.next_op();
            let read = || inputs_of(self.shapes.get(shapes), self.device, out);
            op.value = op.id.as_value();
            op.inputs = self.inputs.entry(shapes).or_insert_with(read).clone();
            return shapes.into();
        };
        let mut digest = constants;
        for input in &mut inputs {
            input.producer = self.id(input.producer.0, out);
            input.value = self.id(input.value.0, out).as_value();
            input.layout = self.layout(input.layout, out);
            digest = digest.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ u64::from(input.layout.0);
        }
        outputs.iter_mut().for_each(|output| output.layout = self.layout(output.layout, out));
        op.value = self.id(value.0, out).as_value();
        op.id = if value == id.as_value() { OpId(op.value.0) } else { self.id(id.0, out) };
        op.flags = flags;
        op.inputs = inputs;
        op.outputs = outputs;
        digest
    }

    fn id(&mut self, lineage_id: u64, out: &mut RecordWriter<'_>) -> OpId {
        self.ids.get(lineage_id).copied().unwrap_or_else(|| {
            let id = out.next_op();
            self.ids.insert(lineage_id, id);
            id
        })
    }

    fn layout(&mut self, lineage_id: LayoutId, out: &mut RecordWriter<'_>) -> LayoutId {
        *self.layouts.entry(lineage_id).or_insert_with(|| {
            let text = self.lineage.as_ref().map_or("", |it| it.nodes.layouts.get(lineage_id.0));
            let parts: Value = serde_json::from_str(text).unwrap_or_default();
            let [kind, device] = [1, 3].map(|at| parts[at].as_str().unwrap_or("?"));
            layout(&parts[0], element(kind).unwrap_or((kind, 1)), &parts[2], device, out)
        })
    }
}

/// Inputs from shapes alone. Equal shapes prove nothing, so these have no producer and no value.
fn inputs_of(shapes: &str, device: &str, out: &mut RecordWriter<'_>) -> SmallVec<[Input; 3]> {
    let lists: Value = serde_json::from_str(shapes).unwrap_or_default();
    let kinds = lists[1].as_array().into_iter().flatten().enumerate();
    let tensors = kinds.filter_map(|(at, kind)| Some((at, element(kind.as_str()?)?)));
    let input = |(at, element): (usize, _)| Input {
        producer: OpId::default(),
        output: 0,
        value: ValueId::default(),
        layout: layout(&lists[0][at], element, &lists[2][at], device, out),
        offset: 0,
        flags: TensorFlags::empty(),
    };
    tensors.map(input).collect()
}

fn layout(
    shape: &Value,
    (dtype, element_bytes): (&str, u8),
    strides: &Value,
    device: &str,
    out: &mut RecordWriter<'_>,
) -> LayoutId {
    let [shape, strides] = [shape, strides].map(|list| list.as_array().into_iter().flatten());
    let tensor = TensorType {
        dtype: out.text(dtype),
        element_bytes,
        device: out.text(device),
        shape: shape.filter_map(Value::as_u64).collect(),
        strides: strides.filter_map(Value::as_i64).collect(),
    };
    out.layout(tensor)
}

/// The name and size of an element, from its type in C++.
fn element(cpp_type: &str) -> Option<(&'static str, u8)> {
    Some(match cpp_type.trim_start_matches("c10::") {
        "float" => ("f32", 4),
        "double" => ("f64", 8),
        "Half" => ("f16", 2),
        "BFloat16" => ("bf16", 2),
        "long" | "long int" | "long long" | "__int64" => ("i64", 8),
        "int" => ("i32", 4),
        "short" | "short int" => ("i16", 2),
        "signed char" => ("i8", 1),
        "unsigned char" => ("u8", 1),
        "unsigned int" => ("u32", 4),
        "unsigned short" | "short unsigned int" => ("u16", 2),
        "unsigned long" | "long unsigned int" | "unsigned long long" => ("u64", 8),
        "bool" => ("bool", 1),
        "complex<c10::Half>" => ("c32", 4),
        "complex<float>" => ("c64", 8),
        "complex<double>" => ("c128", 16),
        other if other.starts_with("Float8") => ("f8", 1),
        _ => return None,
    })
}
