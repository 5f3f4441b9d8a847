//! A top-level op as plain data. Each thread reuses one, and fills it in without a lock.

use std::ptr;
use std::sync::Arc;

use dltop_trace::{
    ActivityId, Fact, Identity, IdentityHasher, OpFlags, OpId, Phase, Scalar, TensorFlags,
    ThreadId, Timestamp, ValueId,
};
use smallvec::SmallVec;

use crate::confirm::{Digest, InputDigest};
use crate::content::{Frozen, Look, PaddingSign};
use crate::schema::{Arithmetic, Kind, Schema};
use crate::stack::{FrameFlags, Stack};
use crate::tensor::{Device, TensorInfo, TensorMeta};

/// How many of an op's scalar arguments are recorded.
const MAX_SCALARS: usize = 16;

/// An op's name.
#[derive(Clone, PartialEq)]
pub enum Name {
    /// Built-in ops are numbered from 0, so that a sink can find theirs without hashing the text.
    BuiltIn(u32, &'static str),
    /// Any other op.
    Other(Arc<str>),
}

impl Default for Name {
    fn default() -> Self {
        Self::Other(Arc::default())
    }
}

impl Name {
    /// The name itself.
    pub fn text(&self) -> &str {
        match self {
            Self::BuiltIn(_, text) => text,
            Self::Other(text) => text,
        }
    }
}

/// The settings of a thread that change what an op computes.
#[derive(Clone, Copy, Default)]
pub struct Modes {
    /// Whether autograd records ops.
    pub grad: bool,
    /// Whether inference mode is on.
    pub inference: bool,
    /// The number of the default dtype.
    pub default_dtype: i8,
    /// The dtype that autocast converts to on the CPU, if it is on.
    pub cpu_autocast: Option<i8>,
    /// The same on a GPU.
    pub cuda_autocast: Option<i8>,
}

/// What a thread is in as it starts an op.
#[derive(Clone, Copy, Default)]
pub struct OpContext {
    /// The thread.
    pub thread: ThreadId,
    /// The part of a step.
    pub phase: Phase,
    /// Its settings.
    pub modes: Modes,
    /// Whether it is in a region of `torch.compile`.
    pub in_compiled_region: bool,
    /// Whether it is in the forward pass of a `torch.autograd.Function`.
    pub in_custom_function: bool,
    /// Whether forward-mode autograd is on.
    pub has_tangents: bool,
    /// The sequence number of the next autograd node that it makes.
    pub first_node: u64,
}

/// An argument that is no tensor.
#[derive(Clone, Copy)]
pub enum Constant<'a> {
    /// One that was left out.
    None,
    /// A number or a flag.
    Scalar(Scalar),
    /// A string.
    Text(&'a [u8]),
    /// A device.
    Device(Device),
    /// The start of a list of this length. Its items follow.
    List(usize),
    /// A generator, a stream, an object: something that cannot be compared.
    Other,
}

/// What a storage holds.
#[derive(Clone, Copy, Default)]
pub struct Contents {
    /// The op that made or last wrote it.
    pub producer: OpId,
    /// Which of that op's results it is.
    pub output: u32,
    /// The computation whose result it equals.
    pub value: ValueId,
    pub(crate) value_output: u32,
    pub(crate) is_doubtful: bool,
    pub(crate) origin: Origin,
}

/// What a value derives from.
#[derive(Clone, Copy, Default)]
pub(crate) struct Origin {
    /// Whether it derives from a gradient, and from no update since.
    pub is_from_gradient: bool,
    /// The newest inference activity that it derives from.
    pub inference: Option<ActivityId>,
    /// Whether it derives from a product, and from no update since.
    pub is_from_model: bool,
    pub frozen: Option<Frozen>,
    /// Whether it has been read as the result of a frozen model.
    pub is_sketched: bool,
}

/// A tensor argument, as it was before the op ran.
pub struct Argument {
    /// The tensor. Lineage removes the `meta` of one that only wraps a Python number.
    pub tensor: TensorInfo,
    /// How the op uses it.
    pub flags: TensorFlags,
    /// What its storage held.
    pub contents: Contents,
    /// The time that autocast spent converting it.
    pub cast_ns: u64,
    /// The hash that its producer left. The caller hashes it again, to find an unseen write.
    pub digest: Option<Digest>,
    /// Whether code outside torch can write its memory.
    pub is_shared: bool,
    /// Whether this is the first op to see its storage, or to find that its main memory is shared.
    pub wants_count: bool,
    /// Whether this is the first op to write it as an initialiser or an update does.
    pub is_new_parameter: bool,
    /// Whether its storage has been a leaf of the autograd graph.
    pub(crate) is_weight: bool,
    /// Whether an update has written its storage.
    pub(crate) is_trained: bool,
    /// Its place in the autograd graph, if the op records a gradient for it.
    pub(crate) graph_place: Option<ValueId>,
    /// Its bytes, if it may only wrap a Python number.
    pub(crate) number: Option<[u8; 16]>,
    pub(crate) position: u8,
    scalars_before: u8,
}

impl Argument {
    /// Whether the op writes it.
    #[inline]
    pub fn is_written(&self) -> bool {
        self.flags.contains(TensorFlags::WRITTEN)
    }
}

/// A tensor that an op returned.
pub struct OpResult {
    /// The tensor.
    pub tensor: TensorInfo,
    /// The index of the argument whose storage it shares.
    pub alias_of: Option<usize>,
    /// Whether it has new memory whose allocation was not seen.
    pub is_unwatched: bool,
}

/// An op that no other op called. Its public fields are those of its record, unless they say more.
#[derive(Default)]
pub struct TopLevelOp {
    /// Its number, once it has ended.
    pub id: OpId,
    /// What it computed, once it has ended.
    pub value: ValueId,
    /// Its name.
    pub name: Name,
    /// Its schema's kind.
    pub kind: Kind,
    /// What its thread was in.
    pub context: OpContext,
    /// What kind of work it is.
    pub flags: OpFlags,
    /// Where it was called. A backward op has the stack of its forward op.
    pub stack: Option<&'static Stack>,
    /// The module that it runs in.
    pub scope: Option<Arc<str>>,
    /// The op whose gradient it computes.
    pub forward: Option<OpId>,
    /// The first accelerator that an argument is on or names.
    pub device: Option<Device>,
    /// Whether a tensor is on that device, and not only an argument that names it.
    pub has_device_tensor: bool,
    /// When it started.
    pub start: Timestamp,
    /// How long it ran.
    pub duration_ns: u64,
    /// Its tensor arguments, with lists flattened.
    pub arguments: Vec<Argument>,
    /// Its scalar arguments, each with its position.
    pub scalars: SmallVec<[(u8, Scalar); 4]>,
    /// The tensors that it returned.
    pub results: Vec<OpResult>,
    /// The addresses of the storages that ops inside it wrote.
    pub inner_writes: Vec<usize>,
    /// Whether it is to be checked by bytes. The caller then sets `input_digest`, if it can.
    pub wants_check: bool,
    /// The hash of its shared arguments. If there is one, the caller sets `result_digest`, if it can.
    pub input_digest: Option<InputDigest>,
    /// The hash of its first result.
    pub result_digest: Option<Digest>,
    /// What the caller is to read in its arguments.
    pub looks: SmallVec<[Look; 1]>,
    /// What has been read in its tensors.
    pub facts: Vec<Fact>,
    pub(crate) arithmetic: Option<Arithmetic>,
    pub(crate) data_position: u8,
    pub(crate) padding: Option<(u8, PaddingSign)>,
    /// Whether it updates the weights that it writes.
    pub(crate) is_update: bool,
    /// That of its results.
    pub(crate) origin: Origin,
    /// Whether it is the first to take for a weight what has been computed from a gradient.
    pub(crate) reads_a_new_weight: bool,
    pub(crate) frame_flags: FrameFlags,
    pub(crate) window: u64,
    /// `None` if no other call can equal this one.
    pub(crate) hasher: Option<IdentityHasher>,
    pub(crate) identity: Option<Identity>,
}

impl TopLevelOp {
    /// Makes it another op, with no arguments yet. It is too large to build anew and move.
    #[inline]
    pub fn begin(&mut self, op_name: Name, schema: &Schema, op_context: OpContext) {
        // The pattern is exhaustive, so that a new field cannot keep the last op's value.
        let Self {
            id,
            value,
            name,
            kind,
            context,
            flags,
            stack,
            scope,
            forward,
            device,
            has_device_tensor,
            start,
            duration_ns,
            arguments,
            scalars,
            results,
            inner_writes,
            wants_check,
            input_digest,
            result_digest,
            looks,
            facts,
            arithmetic,
            data_position,
            padding,
            is_update,
            origin,
            reads_a_new_weight,
            frame_flags,
            window,
            hasher,
            identity,
        } = self;
        (*name, *context, *kind, *flags) = (op_name, op_context, schema.kind, schema.flags());
        (*arithmetic, *data_position) = (schema.arithmetic, schema.data_position);
        *padding = schema.padding;
        (*id, *value, *stack, *scope, *forward, *device, *has_device_tensor) = Default::default();
        (*start, *duration_ns, *wants_check, *input_digest, *result_digest) = Default::default();
        (*is_update, *origin, *reads_a_new_weight, *frame_flags, *window) = Default::default();
        *identity = None;
        arguments.clear();
        scalars.clear();
        results.clear();
        inner_writes.clear();
        looks.clear();
        facts.clear();

        let is_comparable = matches!(context.phase, Phase::Forward | Phase::Input)
            && !matches!(schema.kind, Kind::Uninitialised | Kind::View)
            && !context.in_compiled_region;
        if !is_comparable {
            return *hasher = None;
        }
        let Modes { inference, default_dtype, cpu_autocast, cuda_autocast, .. } = context.modes;
        let [cpu, cuda] = [cpu_autocast, cuda_autocast].map(|dtype| dtype.unwrap_or(-1));
        let modes = [inference.into(), default_dtype, cpu, cuda].map(|mode| mode as u8);
        let hasher = hasher.insert(IdentityHasher::new(""));
        hasher.int(ptr::from_ref(schema).addr() as i64).int(i32::from_ne_bytes(modes).into());
    }

    /// Notes that no other call can equal this one, as when it draws random numbers.
    #[inline]
    pub fn set_impure(&mut self) {
        self.hasher = None;
        self.identity = None;
    }

    /// Adds the argument at `position`, or an item of the list there.
    #[inline]
    pub fn add_constant(&mut self, position: usize, constant: Constant<'_>) {
        match constant {
            Constant::Scalar(scalar) if self.scalars.len() < MAX_SCALARS => {
                self.scalars.push((position as u8, scalar));
            }
            Constant::Device(device) if device.is_accelerator() => {
                self.device.get_or_insert(device);
            }
            Constant::Other => self.set_impure(),
            _ => {}
        }
        let Some(hasher) = &mut self.hasher else { return };
        match constant {
            Constant::None => hasher.none(),
            Constant::Scalar(Scalar::Bool(flag)) => hasher.bool(flag),
            Constant::Scalar(Scalar::Int(number)) => hasher.int(number),
            Constant::Scalar(Scalar::Float(number)) => hasher.float(number),
            Constant::Text(text) => hasher.text(text),
            Constant::Device(device) => hasher.text(&[device.kind, device.index as u8]),
            Constant::List(length) => hasher.list(length),
            Constant::Other => hasher,
        };
    }

    /// The same for a tensor. `read` gives its bytes if they are in torch's own main memory, and is
    /// used only on a tensor of no dimensions.
    #[inline(always)]
    pub fn add_tensor<'a>(
        &mut self,
        position: usize,
        tensor: TensorInfo,
        mut flags: TensorFlags,
        read: impl FnOnce(&TensorMeta) -> Option<&'a [u8]>,
    ) {
        flags.set(TensorFlags::REQUIRES_GRAD, tensor.requires_grad);
        let mut number = None;
        if let Some(meta) = &tensor.meta {
            if let Some(hasher) = &mut self.hasher {
                hasher.int(meta.dtype.number.into());
            }
            if meta.device.is_accelerator() && self.device.is_none() {
                self.device = Some(meta.device);
                self.has_device_tensor = true;
            }
            if meta.shape.is_empty() && flags.is_empty() {
                let pad = |bytes: &[u8]| std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0));
                number = read(meta).map(pad);
            }
        } else if tensor.is_sparse && flags.is_empty() {
            // Only its address is known, so each repeat must be confirmed by its result's bytes.
            self.flags |= OpFlags::DOUBTFUL;
            if let Some(hasher) = &mut self.hasher {
                hasher.int(tensor.address as i64);
            }
        } else {
            self.set_impure();
        }
        self.arguments.push(Argument {
            tensor,
            flags,
            contents: Contents::default(),
            cast_ns: 0,
            digest: None,
            is_shared: false,
            wants_count: false,
            is_new_parameter: false,
            is_weight: false,
            is_trained: false,
            graph_place: None,
            number,
            position: position as u8,
            scalars_before: self.scalars.len() as u8,
        });
    }

    /// A deep copy wraps both storages in tensors by `set_`, and fills the new one by `copy_`. That
    /// is taken for one op which makes the copy, as `clone` does.
    pub(crate) fn read_as_part_of_a_deep_copy(&mut self) {
        match (self.name.text(), &mut self.arguments[..]) {
            ("aten::set_", _) => self.kind = Kind::Wrap,
            ("aten::copy_", [target, _]) => {
                (target.tensor.meta, target.tensor.storage) = Default::default();
                (target.flags, target.contents, target.digest) = Default::default();
                target.is_shared = false;
                self.kind = Kind::Copy;
            }
            _ => {}
        }
    }

    /// Works out the op's identity, once lineage has said what each argument holds.
    pub fn finish_arguments(&mut self) {
        // The last goes first, so that no insertion moves the place of another.
        for argument in self.arguments.iter_mut().rev() {
            let Some([word @ .., _, _, _, _, _, _, _, _]) = argument.number else { continue };
            let scalar = match argument.tensor.meta.take().map(|meta| &*meta.dtype.name) {
                Some("f64") => Scalar::Float(f64::from_ne_bytes(word)),
                Some("i64") => Scalar::Int(i64::from_ne_bytes(word)),
                _ => continue,
            };
            self.scalars.insert(argument.scalars_before.into(), (argument.position, scalar));
            self.scalars.truncate(MAX_SCALARS);
        }
        if self.arguments.iter().any(|each| each.is_shared || each.contents.is_doubtful) {
            self.flags |= OpFlags::DOUBTFUL;
        }
        let Some(hasher) = &mut self.hasher else { return };
        for Argument { tensor, contents, graph_place, number, .. } in &self.arguments {
            if let Some(bytes) = number {
                hasher.text(bytes);
            } else if let Some(meta) = &tensor.meta {
                hasher.int(contents.value.0 as i64).int(contents.value_output.into());
                hasher.int(graph_place.unwrap_or_default().0 as i64);
                let lengths = meta.shape.iter().map(|&length| length as i64);
                hasher.view(meta.offset as i64, lengths.zip(meta.strides.iter().copied()));
            }
        }
        self.identity = Some(hasher.finish());
    }

    /// Adds a tensor that the op returned.
    #[inline(always)]
    pub fn add_result(&mut self, tensor: TensorInfo) {
        let storage = tensor.storage.address;
        let shares = |each: &Argument| storage != 0 && each.tensor.storage.address == storage;
        let alias_of = self.arguments.iter().position(shares);
        self.results.push(OpResult { tensor, alias_of, is_unwatched: false });
    }

    /// Works out what the results show of the op: whether it was a view, and what a copy did.
    pub fn finish_results(&mut self) {
        // A schema may not declare what the ops inside it write.
        for argument in &mut self.arguments {
            let is_tracked = argument.contents.producer != OpId::default();
            if is_tracked && self.inner_writes.contains(&argument.tensor.storage.address) {
                argument.flags |= TensorFlags::WRITTEN;
            }
        }
        let is_view = !self.results.is_empty()
            && self.results.iter().all(|result| result.alias_of.is_some())
            && !self.arguments.iter().any(Argument::is_written);
        self.flags.set(OpFlags::VIEW, is_view || self.kind == Kind::Wrap);
        if self.results.iter().any(|result| result.tensor.meta.is_none()) {
            self.set_impure();
            self.flags |= OpFlags::OPAQUE;
        } else if self.kind == Kind::Copy
            && !self.flags.contains(OpFlags::CONCAT)
            && let Some(source) = self.arguments.first().and_then(|it| it.tensor.meta.as_ref())
            && let Some(copy) = self.results.first().and_then(|it| it.tensor.meta.as_ref())
        {
            if source.device == copy.device {
                self.flags |= OpFlags::ELEMENTWISE;
            } else if copy.device.is_cpu() && copy.elements() == 1 {
                self.flags |= OpFlags::HOST_READ;
            }
        }
    }

    /// The index of the first tensor at a position of its schema.
    pub(crate) fn argument_at(&self, position: u8) -> Option<usize> {
        self.arguments.iter().position(|argument| argument.position == position)
    }

    /// The arguments that its record lists as inputs, each with its type.
    #[inline]
    pub fn inputs(&self) -> impl Iterator<Item = (&Argument, &TensorMeta)> {
        self.arguments.iter().filter_map(|each| Some((each, each.tensor.meta.as_ref()?)))
    }
}
