//! Classifies events. The file's [`Dialect`](super::Dialect) later decides which of them count.

use std::collections::BTreeSet;

use dltop_trace::KernelKind;

use super::dialect::Evidence;
use super::fields::{Fields, MemoryFields};
use crate::event::{Event, Kind};
use crate::json::Piece;
use crate::json::token::{signed, unsigned};
use crate::texts::LocalInterner;

/// Kineto's categories on a device's stream that only describe its work.
const NO_WORK: [&[u8]; 3] = [b"cuda_sync", b"cuda_event", b"gpu_user_annotation"];

/// The events of one part of a file. Their name, shape and thread numbers are local to the piece.
#[derive(Default)]
pub(crate) struct EventPiece<'a> {
    /// Each with its phase.
    pub(super) events: Vec<(u8, Event)>,
    pub(super) names: LocalInterner<&'a [u8]>,
    pub(super) shapes: LocalInterner<[&'a [u8]; 3]>,
    /// Process and thread ids as text, since one id may be written both as a number and as a
    /// string.
    pub(super) threads: LocalInterner<[&'a [u8]; 2]>,
    pub(super) process_names: Vec<[&'a [u8]; 2]>,
    /// The categories that are not read, of events on a device's stream.
    pub(super) of_other_devices: BTreeSet<&'a [u8]>,
    pub(super) evidence: Evidence,
    /// The process of the first op or annotation of PyTorch's.
    pub pid: Option<u64>,
}

impl<'a> Piece<'a> for EventPiece<'a> {
    type Element = Fields<'a>;

    #[inline]
    fn push(&mut self, mut fields: Fields<'a>) {
        let kind = match fields.phase {
            b'X' | b'B' | b'E' => self.span(&mut fields),
            b'i' | b'I' if fields.name == b"[memory]" => match memory(&fields) {
                Some(kind) => kind,
                None => return,
            },
            b'M' if fields.name == b"process_name" => {
                return self.process_names.push([fields.pid, fields.label]);
            }
            _ => return,
        };
        let thread = self.threads.number([fields.pid, fields.tid]);
        let name = self.names.number(fields.name);
        let event = Event { start: fields.start, duration: fields.duration, thread, name, kind };
        self.events.push((fields.phase, event));
    }
}

impl<'a> EventPiece<'a> {
    #[inline]
    fn span(&mut self, fields: &mut Fields<'a>) -> Kind {
        let correlation = unsigned(fields.correlation).unwrap_or(0);
        let category = fields.category;
        match category {
            b"cpu_op" | b"Operator" | b"user_annotation" => {
                self.evidence.kineto |= category != b"Operator" || !fields.external_id.is_empty();
                self.pid = self.pid.or_else(|| unsigned(fields.pid));
                // Older traces have no record function id. Their external id is the same number.
                let link = unsigned(fields.record_id).filter(|&id| id > 0);
                let link = link.or_else(|| unsigned(fields.external_id)).unwrap_or(0);
                let sequence = unsigned(fields.sequence);
                if category == b"user_annotation" {
                    return Kind::Annotation { link, sequence };
                }
                Kind::Operator { shapes: self.shapes.number(fields.shapes), link, sequence }
            }
            b"python_function" => {
                self.evidence.kineto = true;
                // These names hold an address, which would make a new name for every object.
                if fields.name.starts_with(b"<built-in") {
                    fields.name = b"<built-in>";
                }
                Kind::Python { called_from: self.names.number(fields.label) }
            }
            b"kernel" | b"Kernel" => {
                self.evidence.kineto |= correlation > 0 && !fields.device.is_empty();
                kernel(fields, KernelKind::Compute, correlation)
            }
            b"gpu_memcpy" | b"Memcpy" => kernel(fields, KernelKind::Copy, correlation),
            b"gpu_memset" | b"Memset" => kernel(fields, KernelKind::Fill, correlation),
            b"Node" if fields.name.ends_with(b"_kernel_time") && !fields.label.is_empty() => {
                self.evidence.onnx_runtime = true;
                fields.name = fields.label;
                Kind::Node
            }
            b"operator" if fields.phase != b'X' => Kind::Node,
            _ if category == b"Runtime"
                || category.ends_with(b"_runtime")
                || category.ends_with(b"_driver") =>
            {
                Kind::Launch { correlation }
            }
            _ => match fields.device_mark {
                b"kernel_details" => kernel(fields, KernelKind::Compute, correlation),
                b"memcpy_details" => kernel(fields, KernelKind::Copy, correlation),
                b"memset_details" => kernel(fields, KernelKind::Fill, correlation),
                _ => {
                    let is_on_a_device = !fields.stream.is_empty() || !fields.device.is_empty();
                    if is_on_a_device && !NO_WORK.contains(&category) {
                        self.of_other_devices.insert(category);
                    }
                    Kind::Span { correlation, step: unsigned(fields.step) }
                }
            },
        }
    }
}

fn kernel(fields: &Fields<'_>, kind: KernelKind, correlation: u64) -> Kind {
    // Old files call a thread `stream 7`.
    let number = |own: &[u8], track: &[u8]| {
        let digits = track.rsplit(|byte| !byte.is_ascii_digit()).next().unwrap_or_default();
        unsigned(own).or_else(|| unsigned(digits)).unwrap_or(0) as u32
    };
    let is_collective = kind == KernelKind::Compute && fields.device_mark == b"Collective name";
    Kind::Kernel {
        kind: if is_collective { KernelKind::Communication } else { kind },
        device: number(fields.device, fields.pid),
        stream: number(fields.stream, fields.tid),
        correlation,
    }
}

fn memory(fields: &Fields<'_>) -> Option<Kind> {
    let MemoryFields { address, bytes, allocated, reserved, device_type, device } = fields.memory;
    let reserved_mib = (unsigned(reserved).unwrap_or(0) >> 20) as u32;
    Some(Kind::Memory {
        // The oldest files give no address, so their blocks cannot be followed.
        address: unsigned(address)?,
        bytes: signed(bytes)?,
        live: unsigned(allocated).unwrap_or(0),
        reserved_mib,
        device: (device_type != b"0").then(|| unsigned(device).unwrap_or(0) as u8),
    })
}
