//! The start of a top-level op: where it is, what it reads, and so what it will compute.

use dltop_record::Writer;
use dltop_trace::{EscapeKind, OpFlags, Owner, Phase, Recipe, Scalar, Timestamp};
use smallvec::SmallVec;

use super::device::Site;
use super::{Argument, TopLevel};
use crate::callbacks::Thread;
use crate::confirm::Digest;
use crate::gpu::Device;
use crate::lineage::{Contents, Lineage};
use crate::probe::Probe;
use crate::ranges::Role;
use crate::schema::{Kind, OpName, Schema};
use crate::stacks::Doing;
use crate::state::State;
use crate::steps::Event;
use crate::torch::{Call, Extent, Modes, Storage, Tensor, Torch, Value};
use crate::{borrowed, hooks};

/// The numbers among one op's arguments that are recorded.
const MOST_SCALARS: usize = 16;

const UNUSUAL: &str = "Some tensors are sparse, nested, quantised, on the meta device or of a \
                       subclass. No repeat of an op on them is found.";

const FORWARD_MODE: &str = "Forward-mode autograd carries tangents that no op shows, so no repeat is \
                            found while it is on.";

impl Thread {
    pub(super) fn start_top_level(
        &mut self,
        probe: &Probe,
        state: &mut State,
        writer: &mut Writer,
        call: &Call<'_>,
        (name, schema): (&OpName, &Schema),
        now: Timestamp,
    ) -> TopLevel {
        let functions = &probe.host.torch.functions;
        let modes = functions.modes();
        let mut top = TopLevel {
            name: state.name(writer, name),
            kind: schema.kind,
            window: state.window,
            stack: None,
            scope: None,
            doing: Doing::empty(),
            phase: self.phase(functions.backward_pass().is_some(), modes),
            flags: schema.flags(),
            forward: None,
            identity: None,
            check: None,
            first_node: functions.next_node().0,
            autocasts: modes.autocasts(),
            site: None,
            is_in_flight: false,
        };
        self.place(probe, state, writer, &mut top, modes, now);
        state.borrowed.sweep(writer, borrowed::PER_OP, &mut self.dead, now);
        if top.doing.contains(Doing::CATCHING_ERRORS) {
            top.flags |= OpFlags::INFORMATIVE;
        }
        let has_tangents = hooks::is_in_forward_mode();
        if has_tangents {
            state.mark_unseen_reads(writer);
            writer.blind_spot(FORWARD_MODE);
        }

        let comparable = matches!(top.phase, Phase::Forward | Phase::Input)
            && !matches!(schema.kind, Kind::Uninitialised | Kind::View)
            && !schema.is_random(call)
            && !self.ranges.any(&[Role::Compiled])
            && top.stack.is_some_and(|stack| !state.confirmer.is_refuted(stack));
        let mut reader = Reader {
            lineage: &mut state.lineage,
            writer,
            recipe: comparable.then(|| Recipe::new("")),
            // A backward formula reads its saved tensors through new ones, which are no new leaves.
            records_gradients: modes.grad && top.phase != Phase::Backward,
            torch: &probe.host.torch,
            position: 0,
            arguments: &mut self.ops.arguments,
            scalars: &mut self.ops.scalars,
            saw_unusual: false,
            foreign: Vec::new(),
            newly_shared: Vec::new(),
            site: None,
        };
        let modes_as_one = i32::from_ne_bytes(modes.others.map(|mode| mode as u8));
        reader.add(|recipe| {
            recipe.int(std::ptr::from_ref(schema).addr() as i64).int(modes_as_one.into())
        });
        if self.ranges.any(&[Role::CustomFunction]) {
            // Its graph is hidden, so any backward pass may have used its results up.
            let passes = reader.lineage.last_backward.map_or(-1, i64::from);
            reader.add(|recipe| recipe.int(passes));
        }
        if has_tangents {
            let unique = reader.writer.next_op();
            reader.add(|recipe| recipe.int(unique.0 as i64));
        }
        for (position, value) in
            call.inputs().enumerate().take(if schema.kind == Kind::View { 1 } else { usize::MAX })
        {
            let (first, written) =
                (reader.arguments.len(), schema.may_write() && schema.writes(call, position));
            reader.position = position as u8;
            reader.value(value, written);
            if written && schema.replaces(position) {
                reader.arguments[first..].iter_mut().for_each(|argument| argument.replaced = true);
            }
        }

        let Reader { recipe, foreign, newly_shared, saw_unusual, site, .. } = reader;
        newly_shared.into_iter().for_each(|storage| state.note_shared(probe, writer, storage));
        top.site = site;
        if site.is_some() && top.phase == Phase::Backward {
            state.steps.deputise();
        }
        if saw_unusual {
            top.flags |= OpFlags::OPAQUE;
            state.mark_unseen_reads(writer);
        }
        let updates_weights =
            self.ops.arguments.iter().any(|each| each.written && each.needs_gradient);
        // Torch itself writes weights outside an optimiser only to load or to initialise them.
        let by_hand =
            || self.path.nodes.last().is_some_and(|node| node.location.owner != Owner::Framework);
        if updates_weights && !modes.grad && top.phase == Phase::Forward && by_hand() {
            state.steps.learn_training_loop(&self.path);
        }
        top.identity = recipe.map(|recipe| recipe.finish());
        let doubtful =
            !foreign.is_empty() || self.ops.arguments.iter().any(|each| each.contents.doubtful);
        let has_unseen_writers = state.lineage.doubts_everything || state.has_extensions;
        top.flags.set(OpFlags::DOUBTFUL, doubtful || has_unseen_writers);
        // Parameters mapped from a checkpoint are foreign too, but nobody edits them through NumPy.
        let reads_shared_data = state.has_extensions
            || foreign
                .iter()
                .any(|(tensor, extent)| !tensor.requires_grad() && extent.is_on_host());
        let wants = |stack| state.confirmer.wants(stack, reads_shared_data, site.is_some());
        if top.identity.and(top.stack).is_some_and(wants) {
            if site.is_none() {
                top.check = check_of(foreign.into_iter().map(Some));
            } else if foreign.iter().all(|(_, extent)| Digest::fits(extent)) {
                // They are hashed once the lock is given back, and the device has been waited for.
                top.check = Some((0, 0));
                self.ops.unhashed.extend(foreign.iter().map(|(tensor, _)| tensor.address()));
            }
        }
        top
    }

    fn phase(&self, in_backward: bool, modes: Modes) -> Phase {
        if in_backward {
            Phase::Backward
        } else if self.ranges.any(&[Role::ZeroGrad])
            || self.ranges.any(&[Role::OptimizerStep]) && !modes.grad
        {
            // With gradients on, it is the closure that the optimiser was given.
            Phase::Optimizer
        } else if self.ranges.any(&[Role::Input]) {
            Phase::Input
        } else {
            Phase::Forward
        }
    }

    /// Finds the op's stack, and with it whether a step has ended.
    fn place(
        &mut self,
        probe: &Probe,
        state: &mut State,
        writer: &mut Writer,
        top: &mut TopLevel,
        modes: Modes,
        now: Timestamp,
    ) {
        if top.phase == Phase::Backward {
            let recomputes = modes.grad && {
                state.stacks.locate(writer, &mut self.path);
                self.path.doing().contains(Doing::CHECKPOINTING)
            };
            if !recomputes {
                (top.forward, top.stack) =
                    self.ranges.forward().map_or((None, None), |(op, at)| (Some(op), at));
                return;
            }
            top.flags |= OpFlags::DELIBERATE;
        } else {
            state.stacks.locate(writer, &mut self.path);
        }
        (top.stack, top.scope, top.doing) = (self.path.stack(), self.path.scope, self.path.doing());
        self.files.iter_mut().for_each(|file| file.follow(&self.path));
        if top.doing.contains(Doing::STARTING_BACKWARD) {
            state.backward_call = top.stack;
        }
        if top.phase == Phase::Forward {
            state.steps.observe(&self.path, Event::Op(top.name), now);
            state.mark_steps(probe, writer, &self.path, &mut self.dead, now);
        }
    }
}

/// The hash and size of an op's foreign inputs, if all can be read.
pub(super) fn check_of<'a>(
    mut foreign: impl Iterator<Item = Option<(Tensor<'a>, Extent)>>,
) -> Option<(u64, usize)> {
    foreign.try_fold((0_u64, 0), |(hash, bytes), input| {
        let (tensor, extent) = input?;
        let digest = Digest::of(&tensor, &extent)?;
        Some((hash.rotate_left(7) ^ digest.hash, bytes + digest.bytes()))
    })
}

/// Reads arguments into a recipe, which it gives up at the first that cannot be compared.
struct Reader<'a, 'call> {
    lineage: &'a mut Lineage,
    writer: &'a mut Writer,
    recipe: Option<Recipe>,
    records_gradients: bool,
    torch: &'a Torch,
    /// That of the argument being read.
    position: u8,
    arguments: &'a mut Vec<Argument>,
    scalars: &'a mut SmallVec<[(u8, Scalar); 4]>,
    /// Whether a tensor may hide others, whose reading would not be seen.
    saw_unusual: bool,
    /// The tensors whose memory can change unseen.
    foreign: Vec<(Tensor<'call>, Extent)>,
    /// The storages in main memory that are seen for the first time not to be torch's alone.
    newly_shared: Vec<Storage<'call>>,
    /// The first device that an argument is on or names, but for the CPU.
    site: Option<Site>,
}

impl<'call> Reader<'_, 'call> {
    fn add(&mut self, add: impl FnOnce(&mut Recipe) -> &mut Recipe) {
        self.recipe.as_mut().map(add);
    }

    #[inline]
    fn note_device(&mut self, device: [u8; 2], has_tensor: bool) {
        if let Some(device) = Device::of(device) {
            self.site.get_or_insert(Site { device, has_tensor });
        }
    }

    fn scalar(&mut self, scalar: Option<Scalar>) {
        if let Some(scalar) = scalar.filter(|_| self.scalars.len() < MOST_SCALARS) {
            self.scalars.push((self.position, scalar));
        }
    }

    fn value(&mut self, value: Value<'call>, written: bool) {
        self.scalar(match value {
            Value::Float(number) => Some(Scalar::Float(number)),
            Value::Int(number) => Some(Scalar::Int(number)),
            Value::Bool(flag) => Some(Scalar::Bool(flag)),
            _ => None,
        });
        match value {
            Value::Tensor(tensor) => self.tensor(tensor, written),
            Value::List(values) => {
                self.add(|recipe| recipe.list(values.len()));
                values.for_each(|value| self.value(value, written));
            }
            Value::None => self.add(Recipe::none),
            Value::Float(number) => self.add(|recipe| recipe.float(number)),
            Value::Int(number) => self.add(|recipe| recipe.int(number)),
            Value::Bool(flag) => self.add(|recipe| recipe.bool(flag)),
            Value::Text(text) => self.add(|recipe| recipe.text(text)),
            Value::Device(device) => {
                self.note_device(device.to_le_bytes(), false);
                self.add(|recipe| recipe.text(&device.to_le_bytes()));
            }
            Value::Other => self.recipe = None,
        }
    }

    fn tensor(&mut self, tensor: Tensor<'call>, written: bool) {
        let (extent, needs_gradient) = (tensor.extent(), tensor.requires_grad());
        let mut argument = Argument {
            tensor: tensor.address(),
            storage: 0,
            extent: None,
            contents: Contents::default(),
            needs_gradient,
            place: None,
            written,
            replaced: false,
            cast_ns: 0,
        };
        let Some((storage, extent)) = tensor.storage().zip(extent) else {
            self.recipe = None;
            if tensor.storage().is_none_or(|storage| storage.data() != 0) {
                self.writer.blind_spot(UNUSUAL);
            }
            self.saw_unusual = true;
            argument.storage = tensor.storage().map_or(0, |storage| storage.address());
            argument.contents =
                self.lineage.at(argument.storage).map(|known| known.contents).unwrap_or_default();
            return self.arguments.push(argument);
        };
        argument.storage = storage.address();
        self.add(|recipe| recipe.int(extent.dtype.into()));

        // A Python number arrives as a new tensor each time, so it goes by its bits.
        let is_number =
            extent.shape.is_empty() && !written && !needs_gradient && !self.lineage.knows(storage);
        if let Some(bits) = tensor.bytes(&extent, extent.span()).filter(|_| is_number) {
            self.add(|recipe| recipe.text(bits));
            self.scalar(match (self.torch.dtype_name(&extent), bits.try_into()) {
                ("f64", Ok(bits)) => Some(Scalar::Float(f64::from_ne_bytes(bits))),
                ("i64", Ok(bits)) => Some(Scalar::Int(i64::from_ne_bytes(bits))),
                _ => None,
            });
            return self.arguments.push(argument);
        }

        let tracked = self.lineage.read(self.writer, storage);
        if tracked.fresh_digest.take().is_some_and(|digest| digest.is_stale(&tensor, &extent)) {
            tracked.escape(self.writer, EscapeKind::Overwritten);
            tracked.arrive(self.writer);
        }
        argument.contents = tracked.contents;
        let is_shared = tracked.is_exposed || storage.is_foreign();
        if is_shared && !tracked.is_known_as_shared && extent.is_on_host() {
            self.newly_shared.push(storage);
        }
        if needs_gradient && self.records_gradients {
            argument.place = Some(tracked.place(self.writer, tensor.address()));
        }
        let ((value, result), place) = (argument.contents.value, argument.place);
        self.add(|recipe| {
            let axes = extent
                .shape
                .iter()
                .zip(&extent.strides)
                .map(|(&length, &stride)| (length as i64, stride));
            recipe.int(value.0 as i64).int(result.into()).int(place.unwrap_or_default().0 as i64);
            recipe.view(extent.offset as i64, axes)
        });
        self.note_device(extent.device, true);
        if is_shared && self.recipe.is_some() {
            self.foreign.push((tensor, extent.clone()));
        }
        argument.extent = Some(extent);
        self.arguments.push(argument);
    }
}
