//! The one path that every op takes: identity, cache, kernel, graph, events.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dltop_trace::{Identity, IdentityHasher, OpFlags, Phase};

use crate::autograd::{Accumulating, AllInputs, InputGrads, Node, PerInput};
use crate::cache::{CACHE, Lookup, OpSite};
use crate::context::{self, Context, Site};
use crate::error::{Error, OpError, Result};
use crate::events::{self, Timing};
use crate::fusion::{Argument, Deferred};
use crate::layout::Layout;
use crate::memory::{Buffer, Contents, Origin, Storage};
use crate::{DType, Device, Mechanism, Tensor};

/// Numbers each call.
#[inline]
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The identity of a result that equals no other. Unlike [`Identity::fresh`], it needs no second
/// atomic counter for ops to contend on.
#[inline]
pub(crate) fn unique(serial: u64) -> Identity {
    Identity::from_bits(u128::from(serial) << 64)
}

/// What an op's kernel returns.
pub(crate) enum KernelOutput {
    New(Buffer, Arc<Layout>),
    Deferred(Box<Deferred>),
    /// Another view of the first input's memory.
    View(Arc<Layout>),
}

impl KernelOutput {
    /// Allocates a result with `layout`, which has no gaps. `fill` must write every element.
    #[inline]
    pub fn new(
        device: Device,
        dtype: DType,
        layout: impl Into<Arc<Layout>>,
        fill: impl FnOnce(&mut Buffer, &Layout) -> Result<(), OpError>,
    ) -> Result<Self, OpError> {
        let layout = layout.into();
        let mut buffer = Buffer::uninit(device, dtype, layout.elements())?;
        if layout.elements() > 0 {
            fill(&mut buffer, &layout)?;
        }
        Ok(Self::New(buffer, layout))
    }

    /// As [`KernelOutput::new`], for a row-major result with the device and the type of `like`.
    #[inline]
    pub fn dense(
        like: &Tensor,
        shape: &[usize],
        fill: impl FnOnce(&mut Buffer, &Layout) -> Result<(), OpError>,
    ) -> Result<Self, OpError> {
        Self::new(like.device(), like.dtype(), Layout::dense(shape)?, fill)
    }
}

/// Runs an op that is made of others, so that an error names the one that the program called.
#[track_caller]
pub(crate) fn composite<T>(
    name: &'static str,
    inputs: &[&Tensor],
    body: impl FnOnce() -> Result<T, OpError>,
) -> Result<T> {
    let site = context::site();
    context::at(site, body).map_err(|cause| Call { site, ..Call::new(name, inputs) }.error(cause))
}

/// An op about to run.
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub inputs: &'a [&'a Tensor],
    pub flags: OpFlags,
    pub site: Site,
    arguments: &'a [usize],
    commutative: bool,
    /// Floating-point operations per element of the result.
    flops: usize,
    content: Option<&'a Identity>,
}

impl<'a> Call<'a> {
    #[inline]
    #[track_caller]
    pub fn new(name: &'static str, inputs: &'a [&'a Tensor]) -> Self {
        let (flags, site) = (OpFlags::empty(), context::site());
        Self {
            name,
            inputs,
            flags,
            site,
            arguments: &[],
            commutative: false,
            flops: 1,
            content: None,
        }
    }

    /// Adds the arguments that decide the result. Leaving one out makes the cache return wrong
    /// results.
    #[inline]
    pub fn arguments(self, arguments: &'a [usize]) -> Self {
        Self { arguments, ..self }
    }

    /// The numbers that an elementwise op was given.
    pub fn constants(&self) -> impl Iterator<Item = f32> {
        let arguments =
            if self.flags.contains(OpFlags::ELEMENTWISE) { self.arguments } else { &[] };
        arguments.iter().filter_map(|&argument| Argument::constant_in(argument))
    }

    /// Sets whether its two inputs may swap places.
    #[inline]
    pub fn commutative(self, commutative: bool) -> Self {
        Self { commutative, ..self }
    }

    #[inline]
    pub fn flags(self, flags: OpFlags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// Estimates the work for each element of its result, which the cache weighs when it is full.
    #[inline]
    pub fn flops(self, flops: usize) -> Self {
        Self { flops, ..self }
    }

    /// Its result comes from outside, and equals every other value with this identity.
    pub fn content(self, content: Option<&'a Identity>) -> Self {
        Self { content, ..self.flags(OpFlags::IMPURE) }
    }

    /// Runs an op through which no gradient flows.
    #[inline]
    pub fn run_constant(
        &self,
        kernel: impl FnOnce() -> Result<KernelOutput, OpError>,
    ) -> Result<Tensor> {
        self.execute(false, kernel, |_, _| None)
    }

    /// Runs an op. `gradient` takes the result, keeps what backward will need with
    /// [`Tensor::saved`], and returns the function from the result's gradient and an input's
    /// position to that input's gradient.
    #[inline]
    pub fn run<G>(
        &self,
        kernel: impl FnOnce() -> Result<KernelOutput, OpError>,
        gradient: impl FnOnce(&Tensor) -> G,
    ) -> Result<Tensor>
    where
        G: Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static,
    {
        self.execute(self.is_tracked(), kernel, |result, serial| {
            Some(Node::op(serial, self.site, self.inputs, PerInput(gradient(result))))
        })
    }

    /// As [`Call::run`], for an op that computes the gradients of all its inputs together.
    pub fn run_joint<G>(
        &self,
        kernel: impl FnOnce() -> Result<KernelOutput, OpError>,
        gradient: impl FnOnce(&Tensor) -> G,
    ) -> Result<Tensor>
    where
        G: Fn(&Tensor) -> Result<InputGrads> + Send + Sync + 'static,
    {
        self.execute(self.is_tracked(), kernel, |result, serial| {
            Some(Node::op(serial, self.site, self.inputs, AllInputs(gradient(result))))
        })
    }

    /// As [`Call::run`], for an op that adds to each input's gradient so far, if there is one.
    pub fn run_cumulative<G>(
        &self,
        kernel: impl FnOnce() -> Result<KernelOutput, OpError>,
        gradient: impl FnOnce(&Tensor) -> G,
    ) -> Result<Tensor>
    where
        G: Fn(&Tensor, usize, Option<Tensor>) -> Result<Tensor> + Send + Sync + 'static,
    {
        self.execute(self.is_tracked(), kernel, |result, serial| {
            Some(Node::op(serial, self.site, self.inputs, Accumulating(gradient(result))))
        })
    }

    /// Runs a kernel of the backward pass that writes one gradient for each of `layouts`.
    pub fn run_backward_kernel<const N: usize>(
        &self,
        layouts: [Layout; N],
        kernel: impl FnOnce([&mut Buffer; N], &[Layout; N]) -> Result<(), OpError>,
    ) -> Result<InputGrads> {
        let timing = Timing::start();
        let fill = || {
            self.force_inputs()?;
            let allocate =
                |of: &Layout| Buffer::uninit(self.inputs[0].device(), DType::F32, of.elements());
            let buffers = layouts.iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
            let mut buffers: [Buffer; N] = buffers.try_into().map_err(|_| "a buffer is missing")?;
            kernel(buffers.each_mut(), &layouts).map(|()| buffers)
        };
        let buffers = fill().map_err(|cause| self.error(cause))?;
        let (serial, identity) = (next_serial(), Identity::fresh());
        let parts = buffers.into_iter().zip(layouts).zip(0..).map(|((buffer, layout), output)| {
            let origin = Origin { serial, output, value: identity.output(output.into()) };
            self.assemble(KernelOutput::New(buffer, layout.into()), origin)
        });
        let grads: InputGrads = parts.collect();
        if let Some(timing) = timing {
            events::op(self, self.flags, timing, (serial, identity), &grads);
        }
        Ok(grads)
    }

    #[cold]
    pub fn error(&self, cause: OpError) -> Error {
        let shapes: Vec<_> = self.inputs.iter().map(|input| input.shape()).collect();
        Error::at(self.site, self.name, &shapes, cause.into())
    }

    #[inline]
    pub fn is_tracked(&self) -> bool {
        self.inputs.iter().any(|input| input.requires_grad())
            && Context::current().records_gradients
    }

    /// Only this part is compiled once for each op. When nobody watches, the result stays in
    /// registers, since copying it through memory would cost as much as a small kernel.
    #[inline(always)]
    fn execute(
        &self,
        tracked: bool,
        kernel: impl FnOnce() -> Result<KernelOutput, OpError>,
        node: impl FnOnce(&Tensor, u64) -> Option<Arc<Node>>,
    ) -> Result<Tensor> {
        let serial = next_serial();
        let mut run = CallState {
            timing: Timing::start(),
            serial,
            identity: unique(serial),
            uses_cache: false,
            is_repeat: false,
        };
        // Hashing is skipped when nothing would look at the identity.
        if (Mechanism::Cache.is_on() || run.timing.is_some() || events::wants_redundant())
            && let Some(earlier) = self.look_up(&mut run, tracked)
        {
            return Ok(earlier);
        }
        let kernel_output = self.force_inputs().and_then(|()| context::at(self.site, kernel));
        let kernel_output = kernel_output.map_err(|cause| self.error(cause))?;
        let value = self.content.copied().unwrap_or(run.identity);
        let result = self.assemble(kernel_output, Origin { serial, output: 0, value });
        let node = if tracked { node(&result, serial) } else { None };
        let Tensor { storage, layout, .. } = result;
        if run.uses_cache || run.timing.is_some() {
            return Ok(self.finish(&run, Tensor { storage, layout, identity: value, node }));
        }
        Ok(Tensor { storage, layout, identity: value, node })
    }

    /// Computes the call's identity, and returns the cached result if there is one.
    #[inline(never)]
    fn look_up(&self, run: &mut CallState, tracked: bool) -> Option<Tensor> {
        if Context::current().phase != Phase::Forward || self.flags.contains(OpFlags::IMPURE) {
            return None;
        }
        run.identity = self.identity(tracked);
        run.uses_cache = !self.flags.contains(OpFlags::VIEW)
            && (Mechanism::Cache.is_on() || events::wants_redundant());
        let lookup =
            if run.uses_cache { CACHE.look_up(run.identity, self.op_site()) } else { Lookup::New };
        run.is_repeat = !matches!(lookup, Lookup::New);
        let Lookup::Held(earlier) = lookup else { return None };
        self.report(run, OpFlags::CACHE_HIT, &earlier);
        Some(earlier)
    }

    #[inline(never)]
    fn finish(&self, run: &CallState, result: Tensor) -> Tensor {
        let mut cache_flags = OpFlags::empty();
        if run.uses_cache {
            cache_flags.set(OpFlags::CACHE_MISS, Mechanism::Cache.is_on());
            CACHE.record(self.op_site(), &result, self.flops.saturating_mul(result.elements()));
        }
        self.report(run, cache_flags, &result);
        result
    }

    fn report(&self, run: &CallState, cache_flags: OpFlags, result: &Tensor) {
        events::looked_up(self.name, self.site, cache_flags, run.is_repeat);
        if let Some(timing) = run.timing {
            let results = std::slice::from_ref(result);
            events::op(self, self.flags | cache_flags, timing, (run.serial, run.identity), results);
        }
    }

    fn identity(&self, tracked: bool) -> Identity {
        let mut recipe = IdentityHasher::new(self.name);
        recipe.text(bytemuck::cast_slice(self.arguments)).bool(tracked);
        match self.inputs {
            [left, right] if self.commutative => {
                recipe.commutative(left.identity, right.identity);
            }
            inputs => {
                for input in inputs {
                    recipe.input(input.identity);
                }
            }
        }
        recipe.finish()
    }

    fn op_site(&self) -> OpSite {
        OpSite::new(self.site, self.name)
    }

    /// Computes deferred inputs before the op allocates, so that it can reuse the memory which that
    /// frees.
    #[inline]
    pub fn force_inputs(&self) -> Result<(), OpError> {
        if self.flags.intersects(OpFlags::VIEW | OpFlags::ELEMENTWISE | OpFlags::BLANK) {
            return Ok(());
        }
        self.inputs.iter().try_for_each(|input| input.storage.buffer().map(drop))
    }

    #[inline(always)]
    fn assemble(&self, kernel_output: KernelOutput, origin: Origin) -> Tensor {
        let share = |contents| Arc::new(Storage { contents, origin });
        let (storage, layout) = match kernel_output {
            KernelOutput::New(buffer, layout) => (share(Contents::Ready(buffer)), layout),
            KernelOutput::Deferred(deferred) => {
                let layout = deferred.layout.clone();
                (share(Contents::Deferred(deferred)), layout)
            }
            KernelOutput::View(layout) => (self.inputs[0].storage.clone(), layout),
        };
        Tensor { storage, layout, identity: origin.value, node: None }
    }
}

/// The state of a call in progress.
struct CallState {
    timing: Option<Timing>,
    serial: u64,
    identity: Identity,
    /// Whether the cache was consulted, and so will record the result.
    uses_cache: bool,
    is_repeat: bool,
}
