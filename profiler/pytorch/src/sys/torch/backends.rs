//! Sees the collective calls of a `c10d::Backend`, by giving that object a copy of its virtual table.
//!
//! Every collective passes through there, whoever makes it, and also while torch has no callback for
//! ops. All backends share their table's layout, which is read from the symbols of Gloo's.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use dltop_trace::CollectiveKind;

use super::hidden_result::{self, Returning};
use super::{Tensor, Torch};
use crate::sys::library::{Library, symbol_at};
use crate::sys::peek::{Checked, Direct, Memory};

const GLOO_TABLE: &CStr = c"_ZTVN4c10d16ProcessGroupGlooE";
const GLOO_METHOD: &str = "_ZN4c10d16ProcessGroupGloo";
/// Where one of pybind11's objects points to its C++ object.
const WRAPPED: usize = 16;
/// The words that are copied from before a table's first entry, where its class is described, and
/// from that entry on. Both are more than any backend has.
const PREFIX: usize = 8;
const ENTRIES: usize = 256;
/// No collective lies further on in Gloo's table.
const SEARCHED: usize = 96;

/// How a method's first argument holds its tensors.
#[derive(Clone, Copy, PartialEq)]
enum Operand {
    None,
    Tensor,
    List,
    Lists,
}

#[derive(Clone, Copy)]
struct Method {
    entry: usize,
    kind: CollectiveKind,
    operand: Operand,
    has_peer: bool,
    /// Whether it returns nothing, and so only once the call is over.
    is_blocking: bool,
}

/// The copy of a table. A backend points to its `entries`.
#[repr(C)]
struct Table<G: 'static> {
    group: &'static G,
    original: usize,
    prefix: [usize; PREFIX],
    entries: [usize; ENTRIES],
}

/// A call that a backend is about to carry out.
pub struct BackendCall {
    pub kind: CollectiveKind,
    /// The size of its first argument, and the address of that argument's first element.
    pub bytes: u64,
    pub data: usize,
    /// For a send or a receive, the other rank in the group.
    pub peer: Option<usize>,
    pub is_blocking: bool,
}

/// What the probe keeps of a backend. Neither method may panic.
pub trait BackendObserver: Sync + 'static {
    /// It is dropped as the call returns or throws.
    type Guard;

    fn calling(&'static self, call: &BackendCall) -> Self::Guard;
    fn returned(guard: &mut Self::Guard);
}

static METHODS: OnceLock<Vec<Method>> = OnceLock::new();

/// A backend that has been checked, and is not watched yet.
pub struct Backend {
    object: usize,
    table: usize,
}

impl Backend {
    /// `None` if it is watched already, or is not laid out as expected. `folder` has torch's libraries.
    ///
    /// # Safety
    ///
    /// `wrapper` must be the Python object of a backend, and both must outlive the result.
    pub(in crate::sys) unsafe fn new(wrapper: usize, folder: &str) -> Option<Self> {
        let memory = Checked::open().ok()?;
        let methods = METHODS.get_or_init(|| find_methods(&memory, folder).unwrap_or_default());
        let object = memory.word(wrapper + WRAPPED);
        let table = memory.word(object);
        // A copy lies on the heap, and a class's own table has no offset to an outer object.
        let is_own = symbol_at(table).is_some() && memory.word(table.checked_sub(16)?) == 0;
        let is_code = |method: &Method| symbol_at(memory.word(table + 8 * method.entry)).is_some();
        (is_own && methods.first().is_some_and(is_code)).then_some(Self { object, table })
    }

    pub fn watch<G: BackendObserver>(self, group: &'static G) -> Option<()> {
        let memory = Checked::open().ok()?;
        let table = Box::leak(Box::new(Table {
            group,
            original: self.table,
            prefix: std::array::from_fn(|at| memory.word(self.table - 8 * (PREFIX - at))),
            entries: std::array::from_fn(|at| memory.word(self.table + 8 * at)),
        }));
        macro_rules! hooks {
            ($($number:literal)*) => { [$(hidden_result::address::<Hook<G, $number>>()),*] };
        }
        let hooks =
            hooks!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27);
        for (method, hook) in METHODS.get()?.iter().zip(hooks) {
            table.entries[method.entry] = hook;
        }
        // SAFETY: the object is alive, and starts with the pointer to its table. The copy is never freed.
        unsafe { AtomicUsize::from_ptr(self.object as *mut usize) }
            .store((&raw const table.entries).addr(), Ordering::Release);
        Some(())
    }
}

fn find_methods(memory: &Checked, folder: &str) -> Option<Vec<Method>> {
    let table = Library::loaded(folder, "libtorch_cpu.so").ok()?.address(GLOO_TABLE)? + 16;
    // The next class's table starts with a zero.
    let functions = (0..SEARCHED).map(|at| memory.word(table + 8 * at)).take_while(|&it| it != 0);
    let methods = functions.enumerate().filter_map(|(entry, function)| {
        let (symbol, start) = symbol_at(function)??;
        Method::of(entry, symbol.to_str().ok().filter(|_| start == function)?)
    });
    Some(methods.collect())
}

impl Method {
    /// A mangled name has the length of the method's name, that name, and the types of its arguments.
    fn of(entry: usize, symbol: &str) -> Option<Self> {
        let rest = symbol.strip_prefix(GLOO_METHOD)?;
        let (length, rest) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit())?);
        let (name, arguments) = rest.split_at_checked(length.parse().ok()?)?;
        let kind = CollectiveKind::named(name)?;
        let operands = [
            ("ERKNS_14BarrierOptionsE", Operand::None),
            ("ERN2at6TensorE", Operand::Tensor),
            ("ERSt6vectorIN2at6TensorE", Operand::List),
            ("ERSt6vectorIS1_IN2at6TensorE", Operand::Lists),
        ];
        let (_, operand) = operands.into_iter().find(|(start, _)| arguments.starts_with(start))?;
        let has_peer = matches!(name, "send" | "recv");
        Some(Self { entry, kind, operand, has_peer, is_blocking: name == "monitoredBarrier" })
    }
}

/// Stands in a table of [`Backend::watch`] for the method of that number. A backend's methods take
/// references and integers, and no more than are passed on here.
struct Hook<G, const NUMBER: usize>(G);

impl<G: BackendObserver, const NUMBER: usize> Returning for Hook<G, NUMBER> {
    unsafe fn call(arguments @ [a, b, c, d, ..]: [usize; 8]) -> usize {
        let method = METHODS.wait()[NUMBER];
        // SAFETY: the object points into its copy of the table, and the mangled name has said what the
        // first argument is. The arguments go on as they came. An exception drops the guard as it passes.
        unsafe {
            let memory = Direct::new();
            // On x86-64, a method with no result has no argument for one.
            let object = if method.is_blocking && cfg!(target_arch = "x86_64") { a } else { b };
            let table = memory.word(object) - std::mem::offset_of!(Table<G>, entries);
            let table = &*(table as *const Table<G>);
            let (mut bytes, mut data) = (0, 0);
            for_each_tensor(c, method.operand, &mut |tensor| {
                bytes += tensor.meta().map_or(0, |meta| meta.bytes());
                if data == 0 {
                    data = tensor.storage().map_or(0, |storage| storage.info().data);
                }
            });
            let Method { kind, is_blocking, .. } = method;
            let peer = method.has_peer.then_some(d as u32 as usize);
            let mut guard =
                table.group.calling(&BackendCall { kind, bytes, data, peer, is_blocking });
            let original = memory.word(table.original + 8 * method.entry);
            let result = hidden_result::pass_on(original, arguments);
            G::returned(&mut guard);
            result
        }
    }
}

/// # Safety
///
/// `address` must be that of a live value of that kind.
unsafe fn for_each_tensor(address: usize, operand: Operand, visit: &mut impl FnMut(Tensor<'_>)) {
    // SAFETY: the caller's contract. A tensor is a pointer, and a vector starts with its two ends.
    unsafe {
        let memory = Direct::new();
        let (item, bytes) = match operand {
            Operand::None => return,
            Operand::Tensor => {
                let tensor = Torch::get().and_then(|it| Tensor::new(it, memory.word(address)));
                return tensor.into_iter().for_each(visit);
            }
            Operand::List => (Operand::Tensor, 8),
            Operand::Lists => (Operand::List, 24),
        };
        for at in (memory.word(address)..memory.word(address + 8)).step_by(bytes) {
            for_each_tensor(at, item, visit);
        }
    }
}
