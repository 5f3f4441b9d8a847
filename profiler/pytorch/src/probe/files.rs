//! Records the files that Python opens and reads most of.

use std::ffi::c_int;
use std::fs;
use std::hash::BuildHasher;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use dltop_pytorch_core::{CallPath, Event, FrameFlags, Sink, Stack};
use dltop_trace::{Load, LoadCause, NameId, Owner, Phase, Timestamp};
use foldhash::fast::FixedState;

use super::context::Context;
use super::lock::assert_unlocked;
use super::process::Probe;
use super::ranges::{OpenRanges, Role};
use crate::sys::os;

/// Smaller files are flags and counters, which programs poll on purpose.
const MIN_BYTES: u64 = 256;
/// The size of a file's buffer before Python 3.14, and since.
const OLD_BUFFER_BYTES: u64 = 8 << 10;
const NEW_BUFFER_BYTES: u64 = 128 << 10;
/// How many open files are followed on one thread.
const MAX_OPEN: usize = 16;

/// A file on disk that could be a resource.
struct Resource {
    path: String,
    version: u64,
    size: u64,
}

/// The innermost function outside the framework that was running as a file was opened.
#[derive(Clone, Copy)]
struct Opener {
    depth: usize,
    code: usize,
}

struct OpenFile {
    /// The `id` of its Python object.
    object: usize,
    resource: Resource,
    stack: Option<&'static Stack>,
    start: Timestamp,
    opener: Option<Opener>,
    /// Whether the program has done other work while it was open.
    is_streamed: bool,
    /// At its start: what the thread had read and spent on the probe, and the steps that had ended.
    reads_before: Reads,
    overhead_before: u64,
    steps_before: u64,
}

impl OpenFile {
    /// The caller sets its times and counts, once the probe's own work is done.
    fn new(
        probe: &Probe,
        context: &mut Context,
        object: usize,
        resource: Resource,
    ) -> Option<Self> {
        let path = context.look_aside(probe);
        let depth = path.nodes.iter().rposition(|node| node.owner != Owner::Framework);
        Some(Self {
            object,
            resource,
            stack: path.stack(),
            start: Timestamp::default(),
            opener: depth.map(|depth| Opener { depth, code: path.nodes[depth].position.code }),
            is_streamed: false,
            reads_before: Reads::so_far()?,
            overhead_before: 0,
            steps_before: 0,
        })
    }
}

/// The files that a thread has open.
#[derive(Default)]
pub struct OpenFiles(Vec<OpenFile>);

impl OpenFiles {
    pub fn open(&mut self, probe: &Probe, context: &mut Context, object: usize, descriptor: c_int) {
        self.forget(object);
        if !os::is_read_only(descriptor) {
            return;
        }
        let entered = probe.recorder.now();
        let file = describe(descriptor).and_then(|it| OpenFile::new(probe, context, object, it));
        let steps = context.write_aside(probe, entered, |state, _| state.steps.finished());
        let Some((file, steps_before)) = file.zip(steps) else { return };
        if self.0.len() == MAX_OPEN {
            self.0.remove(0);
        }
        let (start, overhead_before) = (probe.recorder.now(), context.overhead_ns);
        self.0.push(OpenFile { start, overhead_before, steps_before, ..file });
    }

    /// Python has reused the address of an object whose closing was not seen.
    pub fn forget(&mut self, object: usize) {
        self.0.retain(|file| file.object != object);
    }

    /// Notes an op. Loading runs ops too, but inside the file's opener and in no new module.
    pub fn follow(&mut self, path: &CallPath) {
        let calls_a_module = |flags: FrameFlags| flags.contains(FrameFlags::CALLING_A_MODULE);
        for file in &mut self.0 {
            file.is_streamed |= file.opener.is_none_or(|Opener { depth, code }| {
                path.nodes.get(depth).is_none_or(|opener| {
                    opener.position.code != code
                        || !calls_a_module(opener.flags) && calls_a_module(path.flags())
                })
            });
        }
    }

    pub fn close(
        &mut self,
        probe: &Probe,
        context: &mut Context,
        ranges: &OpenRanges,
        object: usize,
    ) {
        let Some(at) = self.0.iter().position(|file| file.object == object) else { return };
        let file = self.0.remove(at);
        let Resource { ref path, version, size } = file.resource;
        let entered = probe.recorder.now();
        let overhead_ns = context.overhead_ns - file.overhead_before;
        let load = Load {
            resource: NameId::default(),
            version,
            bytes: Reads::so_far().map_or(0, |now| now.bytes_since(file.reads_before)).min(size),
            cause: LoadCause::Read,
            thread: context.path.thread,
            stack: None,
            phase: if ranges.has(Role::Input) { Phase::Input } else { Phase::Forward },
            start: file.start,
            duration_ns: entered.ns_since(file.start).saturating_sub(overhead_ns),
        };
        context.write_aside(probe, entered, |state, sink| {
            // A load at the top of a step ends the step before, with its first op.
            let is_streamed = file.is_streamed || state.steps.finished() > file.steps_before + 1;
            if load.bytes >= size / 2 && !is_streamed {
                sink.push(Event::Load { path, stack: file.stack, load: &load });
            }
        });
    }
}

/// `None` for an open file that could be no resource.
fn describe(descriptor: c_int) -> Option<Resource> {
    let link = format!("/proc/self/fd/{descriptor}");
    let file = fs::metadata(&link).ok().filter(|file| file.is_file() && file.len() >= MIN_BYTES)?;
    let path = fs::read_link(link).ok()?.to_string_lossy().into_owned();
    let is_young = is_young(&file);
    // Source is read for tracebacks, and the kernel's files change with no sign of it.
    let is_no_resource =
        path.ends_with(".py") || path.starts_with("/proc/") || path.starts_with("/sys/");
    let version = (
        file.dev(),
        file.ino(),
        file.len(),
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    );
    (!is_young && !is_no_resource).then(|| Resource {
        path,
        version: FixedState::default().hash_one(version),
        size: file.len(),
    })
}

/// Whether a file could be written again and keep its time, which goes by the kernel's coarse clock
/// or, on some file systems, by whole seconds.
fn is_young(file: &fs::Metadata) -> bool {
    let changed_ns = i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec());
    let age_ns = os::file_clock_ns() - changed_ns;
    (-1_000_000_000..=if file.ctime_nsec() == 0 { 2_000_000_000 } else { 0 }).contains(&age_ns)
}

/// How much this thread has read from any file. A position would not do, as programs seek.
#[derive(Clone, Copy)]
struct Reads {
    bytes: u64,
    calls: u64,
}

impl Reads {
    /// It makes one call itself, which the next count includes.
    fn so_far() -> Option<Self> {
        assert_unlocked();
        let mut text = [0; 512];
        let length = fs::File::open("/proc/thread-self/io").ok()?.read(&mut text).ok()?;
        let lines = str::from_utf8(&text[..length]).ok()?.lines();
        let count = |name| lines.clone().find_map(|line| line.strip_prefix(name))?.parse().ok();
        Some(Self { bytes: count("rchar: ")?, calls: count("syscr: ")? })
    }

    fn bytes_since(self, before: Self) -> u64 {
        let bytes = self.bytes.saturating_sub(before.bytes);
        // A single call may only have filled Python's buffer, for the sake of a few bytes.
        let is_one_fill = self.calls <= before.calls + 2 && bytes <= NEW_BUFFER_BYTES + 512;
        if is_one_fill { bytes.min(OLD_BUFFER_BYTES) } else { bytes }
    }
}
