//! Finds torch's layout by looking for the values that `python/_dltop/calibration.py` puts there.

use std::cell::RefCell;
use std::ffi::CStr;

use dltop_pytorch_core::DType;
use serde::Deserialize;

use super::call::{self, CONTENTS, TAG, VALUE};
use super::callback::RawObserver;
use super::storage::{self, RESIZABLE, STRONG, WEAK, WEAK_MASK};
use super::tensor::{self, DEVICE, DTYPE, ELEMENTS, KEYS, OFFSET};
use super::{Callback, CallbackHandle, Functions, Scope, TORCH, Torch, boxing};
use crate::sys::Failure;
use crate::sys::library::Library;
use crate::sys::peek::{Checked, Memory};

/// The addresses of the sample objects.
#[derive(Deserialize)]
pub struct Samples {
    torch_libraries: String,
    /// Has sizes 3, 5, 7, strides 211, 31, 2 and offset 13.
    view: usize,
    /// The view's, of 4,000 bytes.
    storage: usize,
    data: usize,
    /// Has sizes 1, 2, 3, 1, 2, 3.
    wide: usize,
    foreign_storage: usize,
    weakly_held_storage: usize,
    meta: usize,
    unusual: Vec<usize>,
    dtypes: Vec<(usize, String, u8)>,
    /// What the sample ops are called with.
    operands: [usize; 3],
}

struct Calibration {
    memory: Checked,
    functions: Functions,
    handle: CallbackHandle,
    operands: [usize; 3],
    tensors: tensor::Layout,
    storages: storage::Layout,
    calls: call::Layout,
    step_callbacks: Option<usize>,
    /// The sample ops that have read as expected.
    understood: Vec<&'static str>,
}

const SAMPLE_OPS: [&str; 5] = ["div", "div's result", "cat", "dropout", "empty"];

thread_local! {
    static IN_PROGRESS: RefCell<Option<Calibration>> = const { RefCell::new(None) };
}

/// Finds the layout of tensors, and starts to watch this thread for the sample ops.
pub fn begin(samples: &Samples) -> Result<(), Failure> {
    let (memory, functions) = (Checked::open()?, Functions::find(&samples.torch_libraries)?);
    let (tensors, storages) =
        layouts(&memory, samples).ok_or("this torch's tensors are not laid out as expected")?;
    let handle = functions.add_to_thread(Callback::raw::<Calibration>(Scope::Function));
    let (operands, calls, understood) = (samples.operands, call::Layout::default(), Vec::new());
    IN_PROGRESS.set(Some(Calibration {
        memory,
        functions,
        handle,
        operands,
        tensors,
        storages,
        calls,
        step_callbacks: None,
        understood,
    }));
    Ok(())
}

/// Ends the calibration, if one was begun.
pub fn end() -> Result<(), Failure> {
    let Some(calibration) = IN_PROGRESS.take() else { return Ok(()) };
    let Calibration {
        functions, handle, tensors, storages, calls, step_callbacks, understood, ..
    } = calibration;
    functions.remove(handle);
    if let Some(op) = SAMPLE_OPS.iter().find(|op| !understood.contains(op)) {
        return Err(format!("this torch does not pass {op} to callbacks as expected"));
    }
    TORCH.get_or_init(|| Torch { functions, calls, tensors, storages, step_callbacks });
    Ok(())
}

fn layouts(memory: &Checked, samples: &Samples) -> Option<(tensor::Layout, storage::Layout)> {
    let holds = |start: usize, words: &[usize]| {
        words.iter().enumerate().all(|(at, &word)| memory.word(start.wrapping_add(8 * at)) == word)
    };
    let rank = memory.search(samples.view, 256, |at| holds(at, &[3, 3, 5, 7]))?;
    let capacity = memory.search(samples.storage, 128, |at| holds(at, &[4000]))?;
    let (view, wide) = (samples.view + rank, samples.wide + rank);
    let tensor::Axes { sizes: wide_sizes, strides: wide_strides, .. } = tensor::axes(memory, wide);
    let weak = |storage: usize| memory.half_word(storage + WEAK) & WEAK_MASK;
    let resizable = |storage: usize| memory.byte(storage + capacity + RESIZABLE);
    let extra_keys = |tensor: &usize| memory.word(tensor + rank + KEYS) & !memory.word(view + KEYS);
    let checks = [
        holds(tensor::axes(memory, view).strides, &[211, 31, 2]),
        holds(view + OFFSET, &[13]) && holds(view + ELEMENTS, &[105]),
        holds(wide_sizes, &[1, 2, 3, 1, 2, 3]) && holds(wide_strides, &[36, 18, 6, 6, 3, 1]),
        memory.byte(view + DEVICE) == 0 && memory.byte(samples.meta + rank + DEVICE) != 0,
        (2..8).contains(&memory.half_word(samples.storage + STRONG)),
        (weak(samples.storage), weak(samples.weakly_held_storage)) == (1, 2),
        (resizable(samples.storage), resizable(samples.foreign_storage)) == (1, 0),
        samples.unusual.iter().all(|tensor| (1..=2).contains(&extra_keys(tensor).count_ones())),
    ];

    let mut dtypes = vec![None; 256];
    for (tensor, name, bytes) in &samples.dtypes {
        let number = u16::from_ne_bytes(memory.bytes(tensor + rank + DTYPE));
        let dtype = DType { number, bytes: *bytes, name: name.clone() };
        if dtypes.get_mut(usize::from(number))?.replace(dtype).is_some() {
            return None;
        }
    }
    let tensors = tensor::Layout {
        plain_class: memory.word(samples.view),
        sparse_classes: sparse_classes(),
        storage: memory.search(samples.view, rank, |at| holds(at, &[samples.storage]))?,
        rank,
        unusual_keys: samples.unusual.iter().map(extra_keys).fold(0, |all, keys| all | keys),
        dtypes,
    };
    let data = memory.search(samples.storage, capacity, |at| holds(at, &[samples.data]))?;
    let of_pointer = |offset| memory.word(samples.storage + data + offset);
    let cpu_deleter =
        (of_pointer(storage::DELETED) == samples.data).then(|| of_pointer(storage::DELETER));
    let storages = storage::Layout { data, capacity, cpu_deleter };
    checks.iter().all(|&passed| passed).then_some((tensors, storages))
}

impl RawObserver for Calibration {
    unsafe fn start(record: usize) {
        // SAFETY: the caller's contract.
        unsafe { Self::observe(record, Self::study_inputs) }
    }

    unsafe fn end(record: usize) {
        // SAFETY: the caller's contract.
        unsafe { Self::observe(record, Self::study_outputs) }
    }
}

impl Calibration {
    /// # Safety
    ///
    /// `record` must be a live `RecordFunction`.
    unsafe fn observe(record: usize, study: fn(&mut Self, &[u8], usize) -> Option<&'static str>) {
        let _ = std::panic::catch_unwind(|| {
            IN_PROGRESS.with_borrow_mut(|calibration| {
                let Some(calibration) = calibration else { return };
                // SAFETY: the record is alive, and its name is a C string.
                let name = unsafe { CStr::from_ptr((calibration.functions.name)(record)) };
                let understood = study(calibration, name.to_bytes(), record);
                calibration.understood.extend(understood);
            });
        });
    }

    fn study_inputs(&mut self, name: &[u8], record: usize) -> Option<&'static str> {
        let (memory, calls, [left, right, _]) = (&self.memory, &mut self.calls, self.operands);
        let starts_with_operands = |values: usize| {
            memory.word(values) == left && memory.word(values.wrapping_add(VALUE)) == right
        };
        if name == b"aten::div" && calls.inputs == 0 {
            let fits = |at| memory.word(at + 8) == 4 && starts_with_operands(memory.word(at));
            calls.inputs = memory.search(record, 512, fits).filter(|&offset| offset > 0)?;
        }
        let (values, count) =
            (memory.word(record + calls.inputs), memory.word(record + calls.inputs + 8));
        let payload = |position: usize| memory.word(values.wrapping_add(position * VALUE));
        let tag = |position: usize| memory.half_word(values.wrapping_add(position * VALUE + TAG));
        let is_new = |op| calls.inputs > 0 && !self.understood.contains(&op);
        match (name, count) {
            (b"aten::div", 4) if is_new("div") => {
                let reads = |old: &bool| {
                    let (start, length) =
                        call::string_parts(memory, payload(2).wrapping_add(CONTENTS), *old);
                    length == 5 && memory.bytes(start) == *b"floor"
                };
                calls.old_strings = [false, true].into_iter().find(reads)?;
                let (old, size) = (calls.old_strings, call::string_size(calls.old_strings));
                let is_schema = |at| {
                    let schema = memory.word(at);
                    let (start, length) =
                        call::string_parts(memory, schema.wrapping_add(size), old);
                    memory.word(schema) == name.as_ptr().addr()
                        && length == 8
                        && memory.bytes(start) == *b"out_mode"
                };
                calls.schema = memory.search(record, calls.inputs, is_schema)?;
                calls.tags.tensor = tag(0);
                calls.tags.text = tag(2);
                self.step_callbacks = boxing::find(memory, &self.functions);
                Some("div")
            }
            (b"aten::cat", 2) if is_new("cat") => {
                calls.tags.list = tag(0);
                calls.tags.int = tag(1);
                let [start, end] =
                    [0, 8].map(|at| memory.word(payload(0).wrapping_add(CONTENTS + at)));
                let fits = end.wrapping_sub(start) == 2 * VALUE && starts_with_operands(start);
                (fits && payload(1) as i64 == -1).then_some("cat")
            }
            (b"aten::dropout", 3) if is_new("dropout") => {
                calls.tags.float = tag(1);
                calls.tags.bool = tag(2);
                (payload(1) as u64 == 0.25_f64.to_bits() && payload(2) as u8 == 0)
                    .then_some("dropout")
            }
            // The ops before it may call `empty` too, with other arguments.
            (b"aten::empty", 6) if self.understood.contains(&"dropout") && is_new("empty") => {
                calls.tags.device = tag(3);
                calls.tags.none = tag(5);
                let call::Tags { none, tensor, float, int, bool, text, list, device } = calls.tags;
                let tags = [none, tensor, float, int, bool, text, list, device];
                let distinct =
                    tags.iter().all(|tag| tags.iter().filter(|other| *other == tag).count() == 1);
                (distinct && tag(0) == list && tag(1) == int).then_some("empty")
            }
            _ => None,
        }
    }

    fn study_outputs(&mut self, name: &[u8], record: usize) -> Option<&'static str> {
        if name != b"aten::div" || self.calls.outputs > 0 {
            return None;
        }
        let memory = &self.memory;
        let fits = |at| {
            let start = memory.word(at);
            memory.word(at + 8).wrapping_sub(start) == VALUE
                && memory.word(start) == self.operands[2]
        };
        self.calls.outputs =
            self.calls.inputs + memory.search(record + self.calls.inputs, 256, fits)?;
        Some("div's result")
    }
}

/// The virtual tables of sparse tensors. Making a sample could print a warning, so they are looked up.
fn sparse_classes() -> Vec<usize> {
    // An object points past its table's offset and type.
    const HEADER: usize = 2 * size_of::<usize>();
    let Ok(library) = Library::loaded("", "libtorch_cpu.so") else { return Vec::new() };
    let tables = [c"_ZTVN2at16SparseTensorImplE", c"_ZTVN2at19SparseCsrTensorImplE"];
    tables.iter().filter_map(|table| Some(library.address(table)? + HEADER)).collect()
}
