//! What all of a process's threads share. It is locked only while the recorder's writer is.

use dltop_record::{Writer, thread_id};
use dltop_trace::{Mark, MarkKind, NameId, Record, StackId, StepCause, Timestamp};

use crate::borrowed::{self, Borrowed};
use crate::confirm::Confirmer;
use crate::files::Named;
use crate::gpu::timing;
use crate::layouts::Layouts;
use crate::lineage::Lineage;
use crate::peek;
use crate::probe::{self, Host, Probe};
use crate::sampling::Sampler;
use crate::schema::OpName;
use crate::stacks::{Path, Stacks};
use crate::steps::Steps;
use crate::torch::{Storage, WeakStorage};

pub struct State {
    epoch: u64,
    /// Counts the stretches that were captured without a break. No op spans two.
    pub window: u64,
    pub stacks: Stacks,
    pub layouts: Layouts,
    pub lineage: Lineage,
    pub borrowed: Borrowed,
    pub confirmer: Confirmer,
    pub steps: Steps,
    pub sampler: Sampler,
    pub files: Named,
    /// Where the last backward pass was started. On a GPU its own thread has no frames to say.
    pub backward_call: Option<StackId>,
    /// Whether a C++ extension is loaded, as of the last step.
    pub has_extensions: bool,
    has_marked_unseen_reads: bool,
    built_in_names: Vec<Option<NameId>>,
}

impl State {
    pub fn new(host: &'static Host, epoch: u64, marks_steps: bool) -> Self {
        Self {
            epoch,
            window: 0,
            stacks: Stacks::new(host, marks_steps),
            layouts: Layouts::default(),
            lineage: Lineage::default(),
            borrowed: Borrowed::default(),
            confirmer: Confirmer::default(),
            steps: Steps::new(marks_steps),
            sampler: Sampler::default(),
            files: Named::default(),
            backward_call: None,
            has_extensions: false,
            has_marked_unseen_reads: false,
            built_in_names: Vec::new(),
        }
    }

    /// Starts afresh, and says so, if a new recording has begun.
    pub fn follow_epoch(&mut self, epoch: u64) -> bool {
        let is_new = std::mem::replace(&mut self.epoch, epoch) != epoch;
        if is_new {
            self.rejoin();
            self.borrowed.stop_counting();
            // A new recording has seen no bytes compared.
            (self.sampler, self.confirmer) = Default::default();
        }
        is_new
    }

    /// What the program does from here to the next op that is captured goes unseen.
    pub fn rejoin(&mut self) {
        self.window += 1;
        self.lineage.forget_all();
        self.steps.rejoin();
    }

    /// Writes the ends and beginnings that the step finder has found.
    pub fn mark_steps(
        &mut self,
        probe: &Probe,
        writer: &mut Writer,
        path: &Path,
        dead: &mut Vec<WeakStorage>,
        now: Timestamp,
    ) {
        let marks = self.steps.take_marks();
        if marks.is_empty() {
            return;
        }
        self.lineage.sweep_at_the_end_of_a_step(writer, dead, now);
        self.borrowed.sweep(writer, borrowed::PER_STEP, dead, now);
        self.has_extensions = probe.host.has_extensions();
        if self.lineage.doubts_everything || self.has_extensions {
            self.mark_unseen_reads(writer);
        }
        let has_ended = marks
            .iter()
            .any(|mark| matches!(mark, Record::StepEnd(end) if end.cause != StepCause::Abandoned));
        marks.into_iter().for_each(|mark| writer.emit(mark));
        self.has_marked_unseen_reads = false;
        if has_ended {
            self.lineage.begin_generation();
            self.confirmer.begin_step();
            self.sampler.count_from(self.steps.finished().saturating_sub(1));
            self.pace_steps(probe, writer, path, now);
        }
        self.sampler.begin_step(now);
    }

    /// Notes, once, a storage in main memory that torch shares with other code.
    pub fn note_shared(&mut self, probe: &Probe, writer: &mut Writer, storage: Storage<'_>) {
        let Some(tracked) = self.lineage.at(storage.address()) else { return };
        if std::mem::replace(&mut tracked.is_known_as_shared, true)
            || !probe.host.sees_allocations()
            || storage.capacity() == 0
        {
            return;
        }
        let data = storage.data();
        let is_torchs = probe.unrecorded.has(data) || probe::lock(&probe.blocks).has(data);
        if is_torchs || storage.is_foreign() && !peek::is_mapped(data) {
            self.borrowed.add(writer, storage, !is_torchs, probe.recorder.now());
        }
    }

    /// Says, once a step, that code runs which may read tensors with no op to show it.
    pub fn mark_unseen_reads(&mut self, writer: &mut Writer) {
        if !std::mem::replace(&mut self.has_marked_unseen_reads, true) {
            writer.emit(Mark { thread: thread_id(), stack: None, kind: MarkKind::UnseenReads });
        }
    }

    /// The program is ending.
    pub fn end(&mut self, probe: &Probe, writer: &mut Writer) {
        self.end_pause(probe, writer);
        timing::write_the_rest(&probe.recorder, writer);
        self.steps.end(writer);
        let mut dead = Vec::new();
        self.mark_steps(probe, writer, &Path::default(), &mut dead, probe.recorder.now());
        // Dropping them could need the GIL, and the process is about to let go of everything.
        std::mem::forget(dead);
    }

    pub fn name(&mut self, writer: &mut Writer, name: &OpName) -> NameId {
        match name {
            OpName::Other(text) => writer.name(&String::from_utf8_lossy(text)),
            &OpName::BuiltIn(number, text) => {
                if self.built_in_names.len() <= number {
                    self.built_in_names.resize(number + 1, None);
                }
                *self.built_in_names[number]
                    .get_or_insert_with(|| writer.name(&String::from_utf8_lossy(text)))
            }
        }
    }
}
