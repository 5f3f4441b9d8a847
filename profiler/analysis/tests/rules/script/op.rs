//! One call of an op, with all that a trace can say about it.

use std::panic::Location;

use dltop_trace::{
    Cast, Cause, Content, Fact, Input, KernelKind, Op, OpFlags, OpId, OpStatistics, Output, Phase,
    Plan, PlanOrigin, Scalar, Scalars, Slot, Statistics, TensorFlags, ThreadId, ThreadState,
    TimeKind,
};

use super::recorder::{THREAD, with};
use super::tensor::{Block, Storage, Tensor};

/// A call that has not run yet.
#[must_use]
pub struct Call<'a> {
    at: &'static Location<'static>,
    name: &'a str,
    inputs: Vec<&'a Tensor>,
    flags: OpFlags,
    shape: Vec<u64>,
    duration_ns: u64,
    kernel_ns: u64,
    waits: bool,
    thread: ThreadId,
    scalar: Option<f64>,
    plan: Option<Plan>,
    workspaces: Vec<u64>,
    casts_weight: bool,
    facts: Vec<Fact>,
    /// The op whose gradient it computes.
    forward: Option<OpId>,
    phase: Phase,
    /// Why its result has a NaN, and why an infinity.
    causes: Option<(Cause, Cause)>,
}

/// A pure op that takes 100 µs, and whose result has the shape of its first input.
#[track_caller]
pub fn op<'a, const N: usize>(name: &'a str, inputs: [&'a Tensor; N]) -> Call<'a> {
    Call {
        at: Location::caller(),
        name,
        inputs: inputs.to_vec(),
        flags: OpFlags::empty(),
        shape: inputs.first().map(|input| input.shape.clone()).unwrap_or_default(),
        duration_ns: 100_000,
        kernel_ns: 0,
        waits: false,
        thread: THREAD,
        scalar: None,
        plan: None,
        workspaces: Vec::new(),
        casts_weight: false,
        facts: Vec::new(),
        forward: None,
        phase: Phase::Forward,
        causes: None,
    }
}

impl Call<'_> {
    pub fn flags(self, flags: OpFlags) -> Self {
        Self { flags, ..self }
    }

    pub fn shape(self, shape: &[u64]) -> Self {
        Self { shape: shape.to_vec(), ..self }
    }

    pub fn takes(self, duration_ns: u64) -> Self {
        Self { duration_ns, ..self }
    }

    /// On a GPU, it ends by launching a kernel of this length.
    pub fn launches(self, kernel_ns: u64) -> Self {
        Self { kernel_ns, ..self }
    }

    /// It then waits for the GPU.
    pub fn waits(self) -> Self {
        Self { waits: true, ..self }
    }

    pub fn on_thread(self, number: u32) -> Self {
        Self { thread: ThreadId(number), ..self }
    }

    pub fn scalar(self, number: f64) -> Self {
        Self { scalar: Some(number), ..self }
    }

    /// It needs a plan of the runtime.
    pub fn plan(self, signature: u64, origin: PlanOrigin) -> Self {
        Self { plan: Some(Plan { thread: THREAD, signature, origin, build_ns: 50_000 }), ..self }
    }

    /// Its kernel allocates and frees `count` blocks.
    pub fn workspaces(self, count: usize, bytes: u64) -> Self {
        Self { workspaces: vec![bytes; count], ..self }
    }

    /// It runs in a module under autocast, which converts its second input.
    pub fn autocast(self) -> Self {
        Self { casts_weight: true, ..self }
    }

    /// Its statistics are recorded, with the reasons for a NaN and for an infinity in its result.
    pub fn measured(self, nan: Cause, inf: Cause) -> Self {
        Self { causes: Some((nan, inf)), ..self }
    }

    /// The probe has read this in its tensors.
    pub fn showing(mut self, fact: Fact) -> Self {
        self.facts.push(fact);
        self
    }

    pub fn during(self, phase: Phase) -> Self {
        Self { phase, ..self }
    }

    /// It is the backward op of the one that made this result.
    pub fn differentiating(self, result: &Tensor) -> Self {
        Self { forward: Some(result.storage.producer.get()), ..self.during(Phase::Backward) }
    }

    /// Runs it into new memory.
    pub fn run(self) -> Tensor {
        let needs_gradient = self.inputs.iter().any(|input| input.storage.needs_gradient);
        self.run_into_new(needs_gradient)
    }

    /// The same for an op that is not differentiable.
    pub fn run_without_gradient(self) -> Tensor {
        self.run_into_new(false)
    }

    fn run_into_new(self, needs_gradient: bool) -> Tensor {
        let mut storage = Storage {
            needs_gradient,
            statistics: self.statistics(),
            _block: Some(Block::allocate(4 * self.shape.iter().product::<u64>())),
            ..Storage::default()
        };
        if needs_gradient {
            storage._saved = self.inputs.iter().map(|&input| input.clone()).collect();
        }
        let result = Tensor { storage: storage.into(), shape: self.shape.clone(), offset: 0 };
        self.record(Some(&result), TensorFlags::empty());
        result
    }

    /// Runs it so that it updates its first input.
    pub fn run_in_place(self) {
        self.record(Some(self.inputs[0]), TensorFlags::WRITTEN);
    }

    /// Runs it so that it overwrites its first input.
    pub fn run_overwriting(self) {
        self.record(Some(self.inputs[0]), TensorFlags::WRITTEN | TensorFlags::REPLACED);
    }

    /// Runs it with no result.
    pub fn run_for_effect(self) {
        self.record(None, TensorFlags::empty());
    }

    fn statistics(&self) -> Statistics {
        let (nan, inf) = self.causes.unwrap_or((Cause::Absent, Cause::Absent));
        let count = |cause| u64::from(cause != Cause::Absent);
        Statistics { finite: 1, nans: count(nan), positive_infs: count(inf), ..Default::default() }
    }

    /// `write` says how it writes its first input.
    fn record(&self, result: Option<&Tensor>, write: TensorFlags) {
        self.workspaces.iter().for_each(|&bytes| drop(Block::allocate(bytes)));
        let mut inputs: Vec<_> = self.inputs.iter().map(|tensor| input(tensor)).collect();
        if let Some(first) = inputs.first_mut() {
            first.flags |= write;
        }
        let output = result.map(input).map(|Input { layout, flags, .. }| Output {
            layout,
            flags: flags | write.intersection(TensorFlags::WRITTEN),
        });
        with(|recorder| {
            let id = recorder.next_id();
            let mut value = id.as_value();
            if !self.flags.contains(OpFlags::IMPURE) {
                let views: Vec<_> =
                    inputs.iter().map(|it| (it.value, it.layout, it.offset)).collect();
                let arguments = format!("{:?}", (self.name, views, self.scalar, &self.shape));
                value = *recorder.values.entry(arguments).or_insert(value);
            }
            if let Some(number) = self.scalar {
                let values = [(1, Scalar::Float(number))][..].into();
                recorder.push(Scalars { thread: THREAD, values });
            }
            if !self.facts.is_empty() {
                recorder.push(Content { op: id, facts: self.facts.clone() });
            }
            if let Some(plan) = self.plan {
                recorder.push(plan);
            }
            if self.casts_weight {
                recorder.push(Cast { thread: THREAD, input: 1, duration_ns: self.duration_ns / 2 });
            }
            if let Some((nan, inf)) = self.causes {
                let inputs = self.inputs.iter().zip(0..);
                let inputs = inputs.map(|(input, at)| (Slot::Input(at), input.storage.statistics));
                let tensors = inputs.chain([(Slot::Output(0), self.statistics())]).collect();
                recorder.push(OpStatistics { op: id, nan, inf, tensors });
            }
            let (name, start) = (recorder.name(self.name), recorder.spend(self.duration_ns));
            recorder.sample_since(start, TimeKind::Ops, ThreadState::Running);
            recorder.launch(name, KernelKind::Compute, Some(id), self.kernel_ns);
            if self.waits {
                recorder.wait(None);
            }
            let op = Op {
                id,
                name,
                thread: self.thread,
                stack: Some(recorder.stack(self.at)),
                scope: self.casts_weight.then(|| recorder.name("layer")),
                phase: self.phase,
                flags: self.flags,
                value,
                forward: self.forward,
                inputs: inputs.into(),
                outputs: output.into_iter().collect(),
                start,
                duration_ns: recorder.now().ns_since(start),
            };
            recorder.push(op);
            if let Some(result) = result {
                result.storage.producer.set(id);
                result.storage.value.set(value);
            }
        });
    }
}

fn input(Tensor { storage, shape, offset }: &Tensor) -> Input {
    let mut flags = TensorFlags::empty();
    flags.set(TensorFlags::REQUIRES_GRAD, storage.needs_gradient);
    Input {
        producer: storage.producer.get(),
        output: 0,
        value: storage.value.get(),
        layout: with(|recorder| recorder.layout(shape)),
        offset: *offset,
        flags,
    }
}
