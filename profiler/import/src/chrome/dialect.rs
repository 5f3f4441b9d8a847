//! Which tool wrote a file, and so which of its events are ops.

use super::Events;
use crate::event::{Event, Kind};
use crate::json::Header;
use crate::texts::{NONE, StringTable};

/// What a file's events reveal about the tool that wrote it, and about what was recorded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Evidence {
    pub(super) kineto: bool,
    pub(super) onnx_runtime: bool,
    xla: bool,
    mxnet_devices: bool,
    nodes: bool,
    pub kernels: bool,
    pub python: bool,
    pub host_memory: bool,
    pub device_memory: bool,
}

impl Evidence {
    pub(super) fn note(&mut self, kind: &Kind) {
        match kind {
            Kind::Node => self.nodes = true,
            Kind::Kernel { .. } => self.kernels = true,
            Kind::Python { .. } => self.python = true,
            Kind::Memory { device: None, .. } => self.host_memory = true,
            Kind::Memory { .. } => self.device_memory = true,
            _ => {}
        }
    }

    pub(super) fn note_process(&mut self, name: &[u8]) {
        self.xla |= name.starts_with(b"/host:") || name.starts_with(b"/device:");
        self.mxnet_devices |= name.starts_with(b"cpu/") || name.starts_with(b"gpu/");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Producer {
    Kineto,
    OnnxRuntime,
    Xla,
    Mxnet,
    Other,
}

pub(crate) struct Dialect {
    producer: Producer,
    pub evidence: Evidence,
    /// Whether each thread is in one of XLA's host processes.
    is_host: Vec<bool>,
}

impl Dialect {
    pub fn of(events: &Events, header: &Header) -> Self {
        let mut evidence = events.evidence;
        let producer = match evidence {
            Evidence { onnx_runtime: true, .. } => Producer::OnnxRuntime,
            Evidence { kineto: true, .. } => Producer::Kineto,
            _ if header.is_kineto => Producer::Kineto,
            Evidence { xla: true, .. } if !events.hosts.is_empty() || evidence.kernels => {
                Producer::Xla
            }
            Evidence { mxnet_devices: true, nodes: true, .. } => Producer::Mxnet,
            _ => Producer::Other,
        };
        evidence.kernels &= !matches!(producer, Producer::Mxnet | Producer::Other);
        let is_host = events.processes.iter().map(|pid| events.hosts.contains(pid)).collect();
        Self { producer, evidence, is_host }
    }

    /// The dialect of the events that are made from an execution trace.
    pub fn of_nodes() -> Self {
        Self { producer: Producer::Kineto, evidence: Evidence::default(), is_host: Vec::new() }
    }

    pub fn is_pytorch(&self) -> bool {
        self.producer == Producer::Kineto
    }

    /// Whether the tool stops recording at a million events, and does not say so.
    pub fn has_silent_event_cap(&self) -> bool {
        matches!(self.producer, Producer::OnnxRuntime | Producer::Xla)
    }

    pub fn hides_gpu_work(&self) -> bool {
        self.producer == Producer::Mxnet
    }

    pub fn name(&self) -> &'static str {
        match self.producer {
            Producer::Kineto => "torch.profiler",
            Producer::OnnxRuntime => "ONNX Runtime",
            Producer::Xla => "XLA profiler",
            Producer::Mxnet => "MXNet",
            Producer::Other => "Chrome trace",
        }
    }

    /// How to treat an event, or `None` to drop it. In the result, a `Node` or a `Span` is an op,
    /// and an `Annotation` is not.
    #[inline]
    pub fn interpret(&self, event: &Event, names: &StringTable) -> Option<Kind> {
        match (self.producer, event.kind) {
            (Producer::Kineto, Kind::Node | Kind::Span { .. }) => None,
            (Producer::Kineto, kind) => Some(kind),
            (_, Kind::Memory { .. }) => None,
            (Producer::OnnxRuntime | Producer::Xla, kind @ Kind::Kernel { .. }) => Some(kind),
            (Producer::OnnxRuntime | Producer::Mxnet, Kind::Node) => Some(Kind::Node),
            (Producer::OnnxRuntime, _) if !names.get(event.name).contains("_fence_") => {
                Some(Kind::Annotation { link: 0, sequence: None })
            }
            (Producer::OnnxRuntime | Producer::Mxnet, _) => None,
            (Producer::Xla, _) if !self.is_host[event.thread as usize] => None,
            (Producer::Xla, _) if names.get(event.name).starts_with('$') => {
                Some(Kind::Python { called_from: NONE })
            }
            (_, kind @ Kind::Span { .. }) => Some(kind),
            _ => Some(Kind::Node),
        }
    }
}
