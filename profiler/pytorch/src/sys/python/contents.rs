//! Reads what dicts, lists, instances and code objects hold, while the GIL is held.
//!
//! No Python code runs meanwhile, so whatever an object holds lives as long as the object does. An
//! object of another class than the one expected holds nothing.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::sync::LazyLock;

use super::objects::{Gil, Object};
use super::text::Strings;
use crate::sys::library::Library;

static API: LazyLock<Option<Api>> = LazyLock::new(Api::find);

type Length = unsafe extern "C" fn(usize) -> isize;
type Item = unsafe extern "C" fn(usize, isize) -> usize;
type Lookup = unsafe extern "C" fn(usize, *const c_char) -> usize;

struct Api {
    strings: Strings,
    none: usize,
    bool_class: usize,
    code_class: usize,
    dict_class: usize,
    float_class: usize,
    int_class: usize,
    text_class: usize,
    /// Tuples and lists: the class, and its functions.
    sequences: [(usize, Length, Item); 2],
    bytes_length: Length,
    int_value: unsafe extern "C" fn(usize, *mut c_int) -> c_long,
    float_value: unsafe extern "C" fn(usize) -> f64,
    new_weak: unsafe extern "C" fn(usize, usize) -> usize,
    slot: unsafe extern "C" fn(usize, usize) -> usize,
    new_text: unsafe extern "C" fn(*const c_char) -> usize,
    dict_item: Lookup,
    dict_next: unsafe extern "C" fn(usize, *mut isize, *mut usize, *mut usize) -> c_int,
    is_subclass: unsafe extern "C" fn(usize, usize) -> c_int,
    builtin_class: usize,
    call: unsafe extern "C" fn(usize) -> usize,
    attribute: Lookup,
    attributes: unsafe extern "C" fn(usize, usize) -> usize,
    of_sys: unsafe extern "C" fn(*const c_char) -> usize,
    release: unsafe extern "C" fn(usize),
    clear_error: unsafe extern "C" fn(),
    stop_collecting: unsafe extern "C" fn() -> c_int,
    resume_collecting: unsafe extern "C" fn() -> c_int,
}

/// Looks the functions up. That takes the loader's lock, which a thread with the GIL must not wait for.
pub fn prepare() {
    LazyLock::force(&API);
}

impl Api {
    fn find() -> Option<Self> {
        let process = Library::process();
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        unsafe {
            let sequence = |class, length, item| {
                let class = process.address(class)?;
                Some((class, process.function(length).ok()?, process.function(item).ok()?))
            };
            Some(Self {
                strings: Strings::find(&process).ok()?,
                none: process.address(c"_Py_NoneStruct")?,
                bool_class: process.address(c"PyBool_Type")?,
                code_class: process.address(c"PyCode_Type")?,
                dict_class: process.address(c"PyDict_Type")?,
                float_class: process.address(c"PyFloat_Type")?,
                int_class: process.address(c"PyLong_Type")?,
                text_class: process.address(c"PyUnicode_Type")?,
                sequences: [
                    sequence(c"PyTuple_Type", c"PyTuple_Size", c"PyTuple_GetItem")?,
                    sequence(c"PyList_Type", c"PyList_Size", c"PyList_GetItem")?,
                ],
                bytes_length: process.function(c"PyBytes_Size").ok()?,
                int_value: process.function(c"PyLong_AsLongAndOverflow").ok()?,
                float_value: process.function(c"PyFloat_AsDouble").ok()?,
                new_weak: process.function(c"PyWeakref_NewRef").ok()?,
                slot: process.function(c"PyObject_GenericGetAttr").ok()?,
                new_text: process.function(c"PyUnicode_FromString").ok()?,
                dict_item: process.function(c"PyDict_GetItemString").ok()?,
                dict_next: process.function(c"PyDict_Next").ok()?,
                is_subclass: process.function(c"PyType_IsSubtype").ok()?,
                builtin_class: process.address(c"PyCFunction_Type")?,
                call: process.function(c"PyObject_CallNoArgs").ok()?,
                attribute: process.function(c"PyObject_GetAttrString").ok()?,
                attributes: process.function(c"PyObject_GenericGetDict").ok()?,
                of_sys: process.function(c"PySys_GetObject").ok()?,
                release: process.function(c"Py_DecRef").ok()?,
                clear_error: process.function(c"PyErr_Clear").ok()?,
                stop_collecting: process.function(c"PyGC_Disable").ok()?,
                resume_collecting: process.function(c"PyGC_Enable").ok()?,
            })
        }
    }

    /// The new reference that `call` returns. An error that it raises is cleared.
    ///
    /// # Safety
    ///
    /// `call` must return a new reference, or null.
    unsafe fn owned(&'static self, _: Gil<'_>, call: impl FnOnce() -> usize) -> Option<Owned> {
        // SAFETY: the GIL is held, and no error was pending.
        unsafe {
            // It may allocate. Up to Python 3.11 that can start a collection, which runs Python code.
            let was_collecting = (self.stop_collecting)() != 0;
            let address = call();
            if address == 0 {
                (self.clear_error)();
            }
            if was_collecting {
                (self.resume_collecting)();
            }
            (address != 0).then(|| Owned(self, address))
        }
    }
}

/// A reference that is released before the GIL is.
struct Owned(&'static Api, usize);

impl Owned {
    /// # Safety
    ///
    /// The object must be alive for `'a`: by this reference, or by another object's.
    unsafe fn object<'a>(&self) -> Option<Object<'a>> {
        // SAFETY: the caller's contract.
        unsafe { Object::new(self.1) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and the GIL is held. It can free a tuple of names, or a list
        // of objects that others hold too.
        unsafe { (self.0.release)(self.1) }
    }
}

/// A weak reference with no callback. Dropping it without [`Weak::release`] leaks that small object.
pub struct Weak(usize);

impl Weak {
    pub fn get<'a>(&self, gil: Gil<'a>) -> Option<Object<'a>> {
        let api = API.as_ref()?;
        // SAFETY: calling a weak reference runs no Python code, and returns a new reference to
        // `None` or to an object that others hold.
        let object = unsafe { api.owned(gil, || (api.call)(self.0))?.object() }?;
        (object.address() != api.none).then_some(object)
    }

    pub fn release(self, _: Gil<'_>) {
        drop(API.as_ref().map(|api| Owned(api, self.0)));
    }
}

impl<'a> Object<'a> {
    pub fn downgrade(self, gil: Gil<'a>) -> Option<Weak> {
        let api = API.as_ref()?;
        // SAFETY: the function takes any object, and returns a new reference or null.
        let owned = unsafe { api.owned(gil, || (api.new_weak)(self.address(), 0)) }?;
        Some(Weak(std::mem::ManuallyDrop::new(owned).1))
    }

    pub(super) fn is_instance(self, _: Gil<'a>, class: Self) -> bool {
        // SAFETY: the function only looks for the second address among the bases of the first class.
        API.as_ref()
            .is_some_and(|api| unsafe { (api.is_subclass)(self.class(), class.address()) } != 0)
    }

    /// The value of a `float`, of a subclass's instance or of a small `int`.
    pub(super) fn real_number(self, gil: Gil<'a>) -> Option<f64> {
        let api = API.as_ref()?;
        // SAFETY: both classes are alive. Reading a `float` runs no Python code and raises no error.
        unsafe {
            let is_float = (api.is_subclass)(self.class(), api.float_class) != 0;
            is_float.then(|| (api.float_value)(self.address()))
        }
        .or_else(|| Some(self.whole_number(gil)? as f64))
    }

    /// This rank's part of a `DTensor`.
    pub(super) fn local_tensor(self, gil: Gil<'a>) -> Option<Self> {
        let module = Self::module(gil, c"torch.distributed.tensor")?;
        let api = API.as_ref().filter(|_| {
            module.field(gil, c"DTensor").is_some_and(|it| it.address() == self.class())
        })?;
        // SAFETY: both calls return new references. That class keeps the attribute in a slot, which
        // is read in C and holds another.
        unsafe {
            let name = api.owned(gil, || (api.new_text)(c"_local_tensor".as_ptr()))?;
            api.owned(gil, || (api.slot)(self.address(), name.1))?.object()
        }
    }

    /// A module that has been imported.
    pub(super) fn module(gil: Gil<'a>, name: &CStr) -> Option<Self> {
        // SAFETY: the GIL is held. The function raises nothing, and lends what `sys` holds.
        unsafe { Object::new((API.as_ref()?.of_sys)(c"modules".as_ptr())) }?.entry(gil, name)
    }

    /// What a dict holds under a string.
    pub(super) fn entry(self, _: Gil<'a>, key: &CStr) -> Option<Self> {
        let api = API.as_ref().filter(|api| self.class() == api.dict_class)?;
        // SAFETY: it is a dict, and the GIL is held. The function raises nothing, and lends the value.
        unsafe { Object::new((api.dict_item)(self.address(), key.as_ptr())) }
    }

    /// The keys and values of a dict, or of an instance of a subclass.
    pub(super) fn pairs(self, gil: Gil<'a>) -> Vec<(Self, Self)> {
        self.first_pairs(gil, usize::MAX)
    }

    pub(super) fn first_pairs(self, _: Gil<'a>, limit: usize) -> Vec<(Self, Self)> {
        let (mut pairs, mut position, mut key, mut value) = (Vec::new(), 0, 0, 0);
        let Some(api) = API.as_ref() else { return pairs };
        // SAFETY: both classes are alive, and the GIL is held. The dict lends its keys and values.
        unsafe {
            let is_dict = (api.is_subclass)(self.class(), api.dict_class) != 0;
            while is_dict
                && pairs.len() < limit
                && (api.dict_next)(self.address(), &mut position, &mut key, &mut value) != 0
            {
                pairs.extend(Object::new(key).zip(Object::new(value)));
            }
        }
        pairs
    }

    /// Lends `body` all the objects that the collector tracks. No collection runs for it.
    pub(super) fn with_all_tracked(
        gil: Gil<'a>,
        body: impl for<'b> FnOnce(Gil<'b>, Vec<Object<'b>>),
    ) {
        let function = Self::module(gil, c"gc").and_then(|gc| gc.field(gil, c"get_objects"));
        let Some((api, function)) = API.as_ref().zip(function) else { return };
        if function.class() != api.builtin_class {
            return;
        }
        // SAFETY: the call returns a new reference, to a list that keeps its items alive until `body`
        // has returned.
        unsafe {
            if let Some(owned) = api.owned(gil, || (api.call)(function.address()))
                && let Some(list) = owned.object()
            {
                body(gil, list.items(gil));
            }
        }
    }

    /// What an object holds in its `__dict__`. No property is looked at.
    pub(super) fn field(self, gil: Gil<'a>, name: &CStr) -> Option<Self> {
        self.fields(gil)?.entry(gil, name)
    }

    /// That `__dict__`.
    pub(super) fn fields(self, gil: Gil<'a>) -> Option<Self> {
        let api = API.as_ref()?;
        // SAFETY: the function takes any object and returns a new reference. The object holds another.
        unsafe { api.owned(gil, || (api.attributes)(self.address(), 0))?.object() }
    }

    /// The length of a tuple or a list.
    pub(super) fn length(self, _: Gil<'a>) -> Option<usize> {
        let (_, length, _) =
            API.as_ref()?.sequences.into_iter().find(|(class, ..)| *class == self.class())?;
        // SAFETY: the function is that of its class.
        unsafe { length(self.address()) }.try_into().ok()
    }

    /// The items of a tuple or a list.
    pub(super) fn items(self, _: Gil<'a>) -> Vec<Self> {
        let mut sequences = API.iter().flat_map(|api| api.sequences);
        let Some((_, length, item)) = sequences.find(|(class, ..)| *class == self.class()) else {
            return Vec::new();
        };
        // SAFETY: the functions are those of its class, each index is in range, and items are lent.
        unsafe {
            let indices = 0..length(self.address());
            indices.filter_map(|index| Object::new(item(self.address(), index))).collect()
        }
    }

    pub(super) fn characters(self, _: Gil<'a>) -> Option<impl Iterator<Item = char> + 'a> {
        let api = API.as_ref().filter(|api| self.class() == api.text_class)?;
        // SAFETY: it is a `str` that is alive for `'a`.
        Some(unsafe { api.strings.characters(self.address()) })
    }

    /// The value of an `int` or a `bool`, unless it is negative or huge.
    pub(super) fn whole_number(self, _: Gil<'a>) -> Option<u64> {
        let api =
            API.as_ref().filter(|it| [it.int_class, it.bool_class].contains(&self.class()))?;
        // SAFETY: reading an `int` raises no error. One that overflows reads as -1.
        unsafe { (api.int_value)(self.address(), &mut 0) }.try_into().ok()
    }

    /// A code object's `co_filename`.
    pub(super) fn code_file(self, gil: Gil<'a>) -> Option<String> {
        // SAFETY: the code holds the string.
        Some(unsafe { self.of_code(gil, c"co_filename")?.object() }?.characters(gil)?.collect())
    }

    /// A code object's constants, among which is the code of the functions in it.
    pub(super) fn constants(self, gil: Gil<'a>) -> Vec<Self> {
        // SAFETY: the code holds the tuple.
        let tuple = self.of_code(gil, c"co_consts").and_then(|it| unsafe { it.object() });
        tuple.map(|tuple| tuple.items(gil)).unwrap_or_default()
    }

    /// The place of a variable among the locals of a frame that runs this code.
    pub(super) fn local_index(self, gil: Gil<'a>, name: &str) -> Option<usize> {
        let owned = self.of_code(gil, c"co_varnames")?;
        // SAFETY: the tuple and its names are not used after `owned` is dropped.
        let names = unsafe { owned.object() }?.items(gil);
        names.iter().position(|each| each.characters(gil).is_some_and(|it| it.eq(name.chars())))
    }

    /// The names of those locals, in the order of their places.
    pub(super) fn local_names(self, gil: Gil<'a>) -> Vec<String> {
        let Some(owned) = self.of_code(gil, c"co_varnames") else { return Vec::new() };
        // SAFETY: the tuple and its names are not used after `owned` is dropped.
        let names = unsafe { owned.object() }.map(|tuple| tuple.items(gil)).unwrap_or_default();
        names.iter().map(|name| name.characters(gil).into_iter().flatten().collect()).collect()
    }

    /// The address and the size of a code object's line table, which is then never freed.
    pub(super) fn keep_line_table(self, gil: Gil<'a>) -> Option<(usize, usize)> {
        let table = std::mem::ManuallyDrop::new(self.of_code(gil, c"co_linetable")?);
        // SAFETY: a line table is `bytes`.
        Some((table.1, unsafe { (table.0.bytes_length)(table.1) } as usize))
    }

    fn of_code(self, gil: Gil<'a>, name: &CStr) -> Option<Owned> {
        let api = API.as_ref().filter(|api| self.class() == api.code_class)?;
        // SAFETY: the function returns a new reference. A code object's attributes are read in C.
        unsafe { api.owned(gil, || (api.attribute)(self.address(), name.as_ptr())) }
    }
}
