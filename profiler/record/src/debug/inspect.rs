//! Answers a debugger's questions about a paused op's tensors. It only ever reads them.

use std::borrow::Cow;

use dltop_trace::debug::inspection::Operands;
use dltop_trace::debug::{
    Answer, Command, MAX_ANSWER_BYTES, MAX_WINDOW_VALUES, TensorReport, Window,
};
use dltop_trace::{Op, Slot, TensorFlags};

use super::elements::Elements;
use super::statistics::{histogram, statistics};

/// An optimiser's op may list thousands, which would not fit into a message.
const MAX_TENSORS: usize = 1024;

pub(super) struct Inspection<'a> {
    op: &'a Op,
    operands: &'a dyn Operands,
    /// The tensor last copied from a device, since saving it takes many questions.
    copy: Option<(Slot, Vec<u8>)>,
}

impl<'a> Inspection<'a> {
    pub fn new(op: &'a Op, operands: &'a dyn Operands) -> Self {
        Self { op, operands, copy: None }
    }

    pub fn reports(&mut self, slots: impl Iterator<Item = Slot>) -> Vec<TensorReport> {
        slots.filter_map(|slot| self.report(slot)).take(MAX_TENSORS).collect()
    }

    pub fn answer(&mut self, question: &Command) -> Result<Answer, &'static str> {
        match *question {
            Command::Window(slot, ref part) => {
                self.read(slot, |elements, shape| window(elements, shape, part))?
            }
            Command::Bytes(slot, first) => self.read(slot, |elements, _| {
                let end = first.saturating_add(MAX_ANSWER_BYTES / elements.kind.size() as u64);
                let bytes = (first..end.min(elements.count())).flat_map(|at| elements.at(at));
                let digit = |value: u8| char::from(b"0123456789abcdef"[usize::from(value)]);
                Answer::Bytes(bytes.flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect())
            }),
            _ => Err("that is no question about a tensor"),
        }
    }

    fn report(&mut self, slot: Slot) -> Option<TensorReport> {
        let view = self.operands.view(slot)?;
        let read = self.read(slot, |elements, _| {
            let statistics = statistics(elements);
            (Some(statistics), histogram(elements, &statistics))
        });
        let unreadable = read.as_ref().err().map(|reason| (*reason).to_owned());
        let (statistics, histogram) = read.unwrap_or_else(|_| match slot {
            Slot::Input(at) => (self.operands.before(at), Vec::new()),
            _ => (None, Vec::new()),
        });
        Some(TensorReport {
            slot,
            dtype: view.dtype.to_owned(),
            device: self.operands.device(slot),
            shape: view.shape.to_vec(),
            strides: view.strides.to_vec(),
            statistics,
            histogram,
            unreadable,
        })
    }

    fn read<T>(
        &mut self,
        slot: Slot,
        body: impl FnOnce(&Elements<'_>, &[u64]) -> T,
    ) -> Result<T, &'static str> {
        let view = self.operands.view(slot).ok_or("its op has no such tensor")?;
        if let Slot::Input(at) = slot
            && self
                .op
                .inputs
                .get(at as usize)
                .is_some_and(|it| it.flags.contains(TensorFlags::WRITTEN))
        {
            return Err("the op has overwritten it");
        }
        let bytes = match self.copy.take_if(|(copied, _)| *copied == slot) {
            Some((_, bytes)) => Cow::Owned(bytes),
            None => self.operands.bytes(slot)?,
        };
        let result = body(&Elements::new(&view, &bytes)?, &view.shape);
        if let Cow::Owned(bytes) = bytes {
            self.copy = Some((slot, bytes));
        }
        Ok(result)
    }
}

fn window(elements: &Elements<'_>, shape: &[u64], part: &Window) -> Result<Answer, &'static str> {
    let (leading, height, width) = match *shape {
        _ if elements.count() == 0 => return Ok(Answer::Window(Vec::new())),
        [ref leading @ .., height, width] => (leading, height, width),
        _ => (&[][..], 1, elements.count()),
    };
    let indices = part.leading.iter().chain(std::iter::repeat(&0));
    let matrix = leading
        .iter()
        .zip(indices)
        .try_fold(0, |place, (&length, &index)| (index < length).then(|| place * length + index));
    let matrix = match matrix {
        Some(matrix) if part.leading.len() <= leading.len() => matrix,
        _ => return Err("the tensor has no such position"),
    };
    let (rows, columns) = (
        part.rows.start..part.rows.end.min(height),
        part.columns.start..part.columns.end.min(width),
    );
    let [tall, wide] = [&rows, &columns].map(|range| range.end.saturating_sub(range.start));
    if tall.saturating_mul(wide.max(1)) > MAX_WINDOW_VALUES {
        return Err("that is too many values at once");
    }
    let value =
        |row, column| elements.kind.number(elements.at((matrix * height + row) * width + column));
    Ok(Answer::Window(
        rows.map(|row| columns.clone().map(|column| value(row, column)).collect()).collect(),
    ))
}
