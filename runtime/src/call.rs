//! The one path that every op takes: identity, cache, kernel, graph, events.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dltop_trace::{Identity, OpFlags, Phase, Recipe, TensorFlags};

use crate::autograd::Node;
use crate::cache::{CACHE, Lookup};
use crate::context::{self, Context, Site};
use crate::error::{Error, Refusal, Result};
use crate::layout::Layout;
use crate::memory::{Buffer, Element, Storage};
use crate::{Mechanism, Tensor, events};

/// Numbers each call, and each value from outside.
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// What a kernel gives.
pub(crate) enum Made {
    New(Buffer, Layout),
    /// Another view of the first input's memory.
    View(Layout),
}

impl Made {
    /// A dense result, every element of which `fill` must write.
    pub fn dense<T: Element>(
        shape: &[usize],
        fill: impl FnOnce(&mut [T], &Layout),
    ) -> Result<Self, Refusal> {
        let (mut buffer, layout) = (Buffer::dirty(T::DTYPE, shape)?, Layout::dense(shape));
        fill(buffer.elements_mut()?, &layout);
        Ok(Self::New(buffer, layout))
    }
}

/// An op about to run.
pub(crate) struct Call<'a> {
    name: &'static str,
    inputs: &'a [&'a Tensor],
    recipe: Recipe,
    flags: OpFlags,
    commutative: bool,
    site: Site,
}

impl<'a> Call<'a> {
    #[track_caller]
    pub fn new(name: &'static str, inputs: &'a [&'a Tensor]) -> Self {
        let (recipe, site) = (Recipe::new(name), context::site());
        Self { name, inputs, recipe, flags: OpFlags::empty(), commutative: false, site }
    }

    /// Adds the arguments that decide the result. Leaving one out makes the cache give wrong ones.
    pub fn arguments(mut self, add: impl FnOnce(&mut Recipe) -> &mut Recipe) -> Self {
        add(&mut self.recipe);
        self
    }

    /// Adds a list of lengths or positions to the arguments.
    pub fn sizes(mut self, sizes: &[usize]) -> Self {
        self.recipe.list(sizes.len());
        for &size in sizes {
            self.recipe.int(size as i64);
        }
        self
    }

    /// Its two inputs may swap places.
    pub fn commutative(self) -> Self {
        Self { commutative: true, ..self }
    }

    /// It makes no new memory, so it is not worth caching.
    pub fn view(self) -> Self {
        Self { flags: OpFlags::VIEW, ..self }
    }

    /// Its result is new each time.
    pub fn impure(self) -> Self {
        Self { flags: OpFlags::IMPURE, ..self }
    }

    /// Runs an op through which no gradient flows.
    pub fn run_constant(self, kernel: impl FnOnce() -> Result<Made, Refusal>) -> Result<Tensor> {
        self.execute(false, kernel, |_, _| None)
    }

    /// Runs an op. `gradient` takes the result, keeps what backward will need, and gives the
    /// function from the result's gradient and an input's position to that input's gradient.
    pub fn run<G>(
        self,
        kernel: impl FnOnce() -> Result<Made, Refusal>,
        gradient: impl FnOnce(&Tensor) -> G,
    ) -> Result<Tensor>
    where
        G: Fn(&Tensor, usize) -> Result<Tensor> + Send + Sync + 'static,
    {
        let (inputs, site) = (self.inputs, self.site);
        let tracked = Context::current().records_gradients
            && inputs.iter().any(|input| input.requires_grad());
        self.execute(tracked, kernel, |result, serial| {
            tracked.then(|| Node::op(serial, site, inputs, Box::new(gradient(result))))
        })
    }

    fn execute(
        mut self,
        tracked: bool,
        kernel: impl FnOnce() -> Result<Made, Refusal>,
        node: impl FnOnce(&Tensor, u64) -> Option<Arc<Node>>,
    ) -> Result<Tensor> {
        let started = events::start_timing();
        let context = Context { site: Some(self.site), ..Context::current() };
        let repeatable = context.phase == Phase::Forward && !self.flags.contains(OpFlags::IMPURE);
        let identity = if repeatable { self.identity(tracked) } else { Identity::fresh() };
        let caching = Mechanism::Cache.is_on();
        let noted = repeatable
            && !self.flags.contains(OpFlags::VIEW)
            && (caching || events::wants_redundant());
        let lookup = if noted { CACHE.look_up(identity) } else { Lookup::New };
        let redundant = !matches!(lookup, Lookup::New);
        let serial = next_serial();

        let result = if let Lookup::Held(result) = lookup {
            self.flags |= OpFlags::CACHE_HIT;
            result
        } else {
            let made = context.run(|| kernel().map_err(|refusal| self.error(refusal)))?;
            let result = self.assemble(made, serial, identity);
            let node = node(&result, serial);
            let result = result.with_node(node);
            if noted {
                self.flags.set(OpFlags::CACHE_MISS, caching);
                CACHE.note(self.site, &result);
            }
            result
        };

        let duration = started.map(|started| started.elapsed());
        events::looked_up(self.name, self.site, self.flags, redundant);
        if let Some(duration) = duration {
            let inputs = self.inputs.iter().map(|&input| (input, TensorFlags::empty()));
            events::op(&events::Finished {
                name: self.name,
                site: self.site,
                serial,
                identity,
                flags: self.flags,
                inputs: events::encode(inputs),
                output: &result,
                output_flags: TensorFlags::empty(),
                duration_ns: duration.as_nanos() as u64,
            });
        }
        Ok(result)
    }

    fn identity(&mut self, tracked: bool) -> Identity {
        match self.inputs {
            [left, right] if self.commutative => {
                self.recipe.commutative(left.identity(), right.identity());
            }
            inputs => {
                for input in inputs {
                    self.recipe.input(input.identity());
                }
            }
        }
        self.recipe.bool(tracked).finish()
    }

    fn assemble(&self, made: Made, serial: u64, identity: Identity) -> Tensor {
        match made {
            Made::New(buffer, layout) => {
                let storage = Storage { buffer, origin: serial, value: identity };
                Tensor::assemble(Arc::new(storage), layout, identity)
            }
            Made::View(layout) => {
                Tensor::assemble(self.inputs[0].storage().clone(), layout, identity)
            }
        }
    }

    fn error(&self, refusal: Refusal) -> Error {
        let shapes: Vec<_> = self.inputs.iter().map(|input| input.shape()).collect();
        Error::new(self.name, &shapes, refusal)
    }
}
