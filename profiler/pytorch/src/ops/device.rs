//! What is done around a top-level op on a GPU.

use dltop_record::{Writer, is_collective, thread_id};
use dltop_trace::{DeviceWait, KernelKind, Mark, MarkKind, Op, OpFlags, Timestamp};
use smallvec::SmallVec;

use super::start::check_of;
use super::{OpenOps, TopLevel};
use crate::confirm::Digest;
use crate::gpu::{Device, reads};
use crate::probe::Probe;
use crate::schema::Kind;
use crate::state::State;
use crate::torch::{Call, Extent, Tensor};

const GRAPHS: &str = "The program uses CUDA graphs. Their kernels are not seen, so nothing is \
                      compared across a replay, and no result is called dead.";

/// The hashed results that a thread keeps in mind until they are read.
const MOST_HASHED: usize = 64;

/// The device that an op works on.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub device: Device,
    /// Whether a tensor is there, and not only an argument that names it.
    pub has_tensor: bool,
}

/// The devices to wait for.
#[derive(Default)]
pub(super) struct Sites(SmallVec<[Site; 2]>);

impl Sites {
    pub fn add(&mut self, extent: Option<&Extent>) {
        if let Some(device) = extent.and_then(|extent| Device::of(extent.device))
            && !self.0.iter().any(|site| site.device == device)
        {
            self.0.push(Site { device, has_tensor: true });
        }
    }

    /// Gives whether all are done, and adds the time to `waited_ns`. Nothing may be locked.
    pub fn wait(&self, probe: &Probe, waited_ns: &mut u64) -> bool {
        let Some(started) = self.0.first().map(|_| probe.recorder.now()) else { return true };
        let are_done = self.0.iter().all(|site| reads::wait(site.device, site.has_tensor));
        *waited_ns += probe.recorder.now().ns_since(started);
        are_done
    }
}

impl OpenOps {
    /// Comes before an op's arguments are read under the lock, and waits for those whose bytes will
    /// be. Gives when it is done.
    #[cold]
    pub(super) fn await_inputs(&mut self, probe: &Probe, call: &Call<'_>) -> Timestamp {
        let (mut sites, reads_all) = (Sites::default(), probe.recorder.reads_tensors());
        for value in call.inputs() {
            value.for_each_tensor(&mut |tensor| {
                let storage = tensor.storage().map(|storage| storage.address());
                let at = self.hashed.iter().position(|&hashed| Some(hashed) == storage);
                if at.map(|at| self.hashed.remove(at)).is_some() || reads_all {
                    sites.add(tensor.extent().as_ref());
                }
            });
        }
        sites.wait(probe, &mut self.waited_ns);
        probe.recorder.now()
    }

    /// Comes last before the op runs, with nothing locked. Gives when that was.
    #[cold]
    pub(super) fn enter_device(
        &mut self,
        probe: &Probe,
        site: Site,
        entered: Timestamp,
    ) -> Timestamp {
        let unhashed = std::mem::take(&mut self.unhashed);
        let Some(top) = &mut self.top else { return entered };
        if matches!(top.kind, Kind::View | Kind::Uninitialised) {
            return entered;
        }
        let waited_before = self.waited_ns;
        if !unhashed.is_empty() {
            let foreign = unhashed.iter().map(|&address| {
                // SAFETY: the op is starting, so the call keeps its arguments alive.
                let tensor = unsafe { probe.host.torch.tensor(address) }?;
                tensor.extent().map(|extent| (tensor, extent))
            });
            let mut sites = Sites::default();
            foreign.clone().flatten().for_each(|(_, extent)| sites.add(Some(&extent)));
            top.check = sites.wait(probe, &mut self.waited_ns).then(|| check_of(foreign)).flatten();
        }
        if self.timer.begin(&probe.recorder, site.device, site.has_tensor) {
            // It does not run now, and may run any number of times later.
            (top.identity, top.check, top.flags) = (None, None, top.flags | OpFlags::OPAQUE);
            probe.write(State::note_graph);
        }
        let now = probe.recorder.now();
        self.timer_ns = now.ns_since(entered).saturating_sub(self.waited_ns - waited_before);
        now
    }

    /// Comes first after the op has run, with nothing locked, and waits for its results if they are
    /// to be read. Gives when it is done.
    #[cold]
    pub(super) fn leave_device(
        &mut self,
        probe: &Probe,
        call: &Call<'_>,
        site: Site,
        top: &mut TopLevel,
    ) -> Timestamp {
        self.timer.end();
        let is_watched = self.examined.is_open
            && probe.recorder.reads_tensors()
            && top.kind != Kind::View
            && !is_collective(call.name());
        top.is_in_flight = true;
        if is_watched || top.check.is_some() {
            // The op's own device also fills a result in main memory, as after `non_blocking`.
            let (mut sites, mut is_hashed) = (Sites(SmallVec::from_slice(&[site])), None);
            for value in call.outputs() {
                value.for_each_tensor(&mut |tensor| {
                    is_hashed.get_or_insert_with(|| top.check.is_some() && self.will_hash(&tensor));
                    sites.add(tensor.extent().as_ref());
                });
            }
            if is_watched || is_hashed == Some(true) {
                self.arguments.iter().for_each(|argument| sites.add(argument.extent.as_ref()));
                top.is_in_flight = !sites.wait(probe, &mut self.waited_ns);
            }
        }
        probe.recorder.now()
    }

    /// Whether the first result of a checked op can be hashed. If so, its reader is to wait too.
    fn will_hash(&mut self, result: &Tensor<'_>) -> bool {
        let Some((storage, extent)) = result.storage().zip(result.extent()) else { return false };
        let storage = storage.address();
        let is_view = self.arguments.iter().any(|each| each.storage == storage)
            && !self.arguments.iter().any(|each| each.written);
        if is_view || !Digest::fits(&extent) {
            return false;
        }
        if !extent.is_on_host() && !self.hashed.contains(&storage) {
            self.hashed.truncate(MOST_HASHED - 1);
            self.hashed.insert(0, storage);
        }
        true
    }

    /// Writes the op's record, between those of its wait and of the kernels that have run.
    #[cold]
    pub(super) fn write_on_device(
        &mut self,
        writer: &mut Writer,
        call: &Call<'_>,
        top: &TopLevel,
        op: Op,
    ) {
        let Op { id, name, start, duration_ns, flags, .. } = op;
        let is_read = flags.contains(OpFlags::HOST_READ);
        if is_read {
            writer.emit(DeviceWait { name, thread: thread_id(), start, duration_ns });
        }
        writer.emit(op);
        let kind = match top.kind {
            _ if flags.contains(OpFlags::VIEW) => None,
            _ if is_collective(call.name()) => Some(KernelKind::Communication),
            _ if flags.contains(OpFlags::BLANK) => Some(KernelKind::Fill),
            kind if is_read || kind == Kind::Copy => Some(KernelKind::Copy),
            _ => Some(KernelKind::Compute),
        };
        self.timer.write(writer, id, name, kind);
        top.site.inspect(|site| site.device.name_blind_spots(writer));
    }
}

impl State {
    /// A graph reads and writes tensors with no op to show it.
    pub fn note_graph(&mut self, writer: &mut Writer) {
        self.lineage.doubts_everything = true;
        self.lineage.computations.clear();
        self.mark_unseen_reads(writer);
        writer.blind_spot(GRAPHS);
    }

    pub fn note_replay(&mut self, writer: &mut Writer) {
        self.note_graph(writer);
        writer.emit(Mark { thread: thread_id(), stack: None, kind: MarkKind::GraphReplay });
    }
}
