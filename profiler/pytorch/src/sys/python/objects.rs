//! Reads Python objects through CPython's public functions, while the GIL is held. None of those
//! that are used here runs Python code.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::layout::{OBJECT_TYPE, TYPE_NAME};
use super::samples::Samples;
use super::text::Strings;
use crate::sys::library::Library;
use crate::sys::peek::{Checked, Direct, Memory};
use crate::sys::torch::{Tensor, Torch};

/// Where a `FileIO` keeps its descriptor: first after the object's header.
const DESCRIPTOR: usize = 16;

/// What CPython passes a built-in function after its receiver.
pub type Arguments = [usize; 3];

static OBJECTS: OnceLock<Objects> = OnceLock::new();

/// Shows that this thread holds the GIL, and that no error is pending.
#[derive(Clone, Copy)]
pub struct Gil<'a>(PhantomData<&'a *const ()>);

impl Gil<'_> {
    /// # Safety
    ///
    /// It must be so for as long as the result is in use.
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }
}

/// An object that is alive for `'a`.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    address: usize,
    memory: Direct<'a>,
}

impl<'a> Object<'a> {
    /// # Safety
    ///
    /// `address` must be null, or an object that is alive for `'a`.
    pub(super) unsafe fn new(address: usize) -> Option<Self> {
        // SAFETY: only the object and its class are read, as the class that they have.
        (address != 0).then_some(Self { address, memory: unsafe { Direct::new() } })
    }

    /// Its `id`.
    pub fn address(self) -> usize {
        self.address
    }

    /// The `id` of its class.
    pub fn class(self) -> usize {
        self.memory.word(self.address + OBJECT_TYPE)
    }

    pub fn class_name(self) -> String {
        let name = self.memory.word(self.class() + TYPE_NAME) as *const c_char;
        // SAFETY: an object keeps its class alive, and a class's name is a C string.
        unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
    }

    /// The name and the object of each child of an `nn.Module`. Any other object has none.
    pub fn children(self, gil: Gil<'a>) -> Vec<(String, Self)> {
        Objects::get().map(|objects| objects.children(gil, self)).unwrap_or_default()
    }
}

pub struct Objects {
    strings: Strings,
    tensor_class: usize,
    tuple_class: usize,
    dict_class: usize,
    text_class: usize,
    int_class: usize,
    /// Where a tensor's object points to its `TensorImpl`.
    tensor: usize,
    is_subclass: unsafe extern "C" fn(usize, usize) -> c_int,
    int_value: unsafe extern "C" fn(usize, *mut c_int) -> c_long,
    tuple_length: unsafe extern "C" fn(usize) -> isize,
    tuple_item: unsafe extern "C" fn(usize, isize) -> usize,
    attributes: unsafe extern "C" fn(usize, usize) -> usize,
    dict_item: unsafe extern "C" fn(usize, *const c_char) -> usize,
    dict_next: unsafe extern "C" fn(usize, *mut isize, *mut usize, *mut usize) -> c_int,
    release: unsafe extern "C" fn(usize),
    clear_error: unsafe extern "C" fn(),
    stop_collecting: unsafe extern "C" fn() -> c_int,
    resume_collecting: unsafe extern "C" fn() -> c_int,
}

impl Objects {
    pub fn get() -> Option<&'static Self> {
        OBJECTS.get()
    }

    /// Finds the functions, if the samples are laid out as expected.
    pub fn calibrate(memory: &Checked, samples: &Samples) -> Option<()> {
        let tensor =
            memory.search(samples.tensor, 64, |at| memory.word(at) == samples.tensor_impl)?;
        if memory.half_word(samples.file + DESCRIPTOR) != samples.descriptor {
            return None;
        }
        let process = Library::process();
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        let objects = unsafe {
            Self {
                strings: Strings::find(&process).ok()?,
                tensor_class: samples.tensor_class,
                tuple_class: process.address(c"PyTuple_Type")?,
                dict_class: process.address(c"PyDict_Type")?,
                text_class: process.address(c"PyUnicode_Type")?,
                int_class: process.address(c"PyLong_Type")?,
                tensor,
                int_value: process.function(c"PyLong_AsLongAndOverflow").ok()?,
                is_subclass: process.function(c"PyType_IsSubtype").ok()?,
                tuple_length: process.function(c"PyTuple_Size").ok()?,
                tuple_item: process.function(c"PyTuple_GetItem").ok()?,
                attributes: process.function(c"PyObject_GenericGetDict").ok()?,
                dict_item: process.function(c"PyDict_GetItemString").ok()?,
                dict_next: process.function(c"PyDict_Next").ok()?,
                release: process.function(c"Py_DecRef").ok()?,
                clear_error: process.function(c"PyErr_Clear").ok()?,
                stop_collecting: process.function(c"PyGC_Disable").ok()?,
                resume_collecting: process.function(c"PyGC_Enable").ok()?,
            }
        };
        OBJECTS.set(objects).ok()
    }

    /// The tensor that an object is, or that is the first item of a tuple.
    pub fn tensor<'a>(&self, gil: Gil<'a>, mut object: Object<'a>) -> Option<Tensor<'a>> {
        // SAFETY: each object is read as the class that it has. A tuple keeps its items alive, and a
        // tensor's object keeps its `TensorImpl` alive.
        unsafe {
            if self.is(gil, object, self.tuple_class) && (self.tuple_length)(object.address) > 0 {
                object = Object::new((self.tuple_item)(object.address, 0))?;
            }
            if !self.is(gil, object, self.tensor_class) {
                return None;
            }
            Tensor::new(Torch::get()?, object.memory.word(object.address + self.tensor))
        }
    }

    /// A call's one argument, by position or as `name`, if that is an `int` which fits C's.
    ///
    /// # Safety
    ///
    /// The arguments must be those of a call in progress, by the convention that passes an array.
    pub unsafe fn one_int(&self, gil: Gil<'_>, arguments: Arguments, name: &str) -> Option<c_int> {
        let [array, positional, names] = arguments;
        // SAFETY: `names` is null or a tuple of strings, the array holds an object for each argument,
        // and reading an `int` raises no error.
        unsafe {
            let named = if names == 0 { 0 } else { (self.tuple_length)(names) as usize };
            if positional + named != 1
                || named == 1
                    && self.strings.characters((self.tuple_item)(names, 0)).ne(name.chars())
            {
                return None;
            }
            let argument = Object::new(Direct::new().word(array));
            let argument = argument.filter(|&it| self.is(gil, it, self.int_class))?;
            let mut overflow = 0;
            let value = (self.int_value)(argument.address, &mut overflow);
            c_int::try_from(value).ok().filter(|_| overflow == 0)
        }
    }

    /// # Safety
    ///
    /// `file` must be a live `FileIO`.
    pub unsafe fn descriptor(&self, file: usize) -> c_int {
        // SAFETY: the caller's contract. A sample's descriptor was found at this offset.
        unsafe { Direct::new() }.half_word(file + DESCRIPTOR) as c_int
    }

    fn children<'a>(&self, gil: Gil<'a>, module: Object<'a>) -> Vec<(String, Object<'a>)> {
        let mut children = Vec::new();
        // SAFETY: the GIL is held. The one new reference is released, and the one error that can be
        // raised is cleared. The module keeps its children alive while no Python code runs.
        unsafe {
            // This may allocate. Up to Python 3.11 that can start a collection, which runs Python code.
            let was_collecting = (self.stop_collecting)() != 0;
            let attributes = (self.attributes)(module.address, 0);
            if was_collecting {
                (self.resume_collecting)();
            }
            if attributes == 0 {
                (self.clear_error)();
                return children;
            }
            let is = |object, class| Object::new(object).is_some_and(|it| self.is(gil, it, class));
            let table = (self.dict_item)(attributes, c"_modules".as_ptr());
            let (mut position, mut name, mut child) = (0, 0, 0);
            while is(table, self.dict_class)
                && (self.dict_next)(table, &mut position, &mut name, &mut child) != 0
            {
                if is(name, self.text_class)
                    && let Some(child) = Object::new(child)
                {
                    children.push((self.strings.characters(name).collect(), child));
                }
            }
            (self.release)(attributes);
        }
        children
    }

    /// `class` is one of this struct's.
    fn is(&self, _: Gil<'_>, object: Object<'_>, class: usize) -> bool {
        // SAFETY: both are live classes, and the GIL is held.
        unsafe { (self.is_subclass)(object.class(), class) != 0 }
    }
}
