//! Reads Python objects through CPython's public functions, while the GIL is held. None of those
//! that are used here runs Python code.

use std::ffi::{c_char, c_int, c_long};
use std::marker::PhantomData;

use super::Python;
use super::layout::OBJECT_TYPE;
use super::methods::{Arguments, Samples};
use crate::library::Library;
use crate::peek::{Checked, Direct, Memory};

/// Where a `FileIO` keeps its descriptor: first after the object's header.
const DESCRIPTOR: usize = 16;

/// Shows that this thread holds the GIL, and that no error is pending.
#[derive(Clone, Copy)]
pub struct Gil<'a>(PhantomData<&'a *const ()>);

impl Gil<'_> {
    /// # Safety
    ///
    /// It must be so for as long as the result is in use, and every object that is read with it
    /// must be alive.
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }
}

pub struct Objects {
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
    /// Takes the functions, if the samples are laid out as expected.
    pub fn checked(memory: &Checked, samples: &Samples) -> Option<Self> {
        let ([object, tensor], [file, descriptor]) = (samples.tensor, samples.file);
        let tensor = memory.search(object, 64, |at| memory.word(at) == tensor);
        let tensor = tensor.filter(|_| memory.half_word(file + DESCRIPTOR) as usize == descriptor);
        let process = Library::process();
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        unsafe {
            Some(Self {
                tensor_class: samples.tensor_class,
                tuple_class: process.address(c"PyTuple_Type")?,
                dict_class: process.address(c"PyDict_Type")?,
                text_class: process.address(c"PyUnicode_Type")?,
                int_class: process.address(c"PyLong_Type")?,
                tensor: tensor?,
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
            })
        }
    }

    /// The `TensorImpl` of a tensor, or of the first item of a tuple.
    pub fn tensor(&self, gil: Gil<'_>, mut object: usize) -> Option<usize> {
        // SAFETY: the contract of `Gil`. Each object is read as the class that it has.
        unsafe {
            if self.is(gil, object, self.tuple_class) && (self.tuple_length)(object) > 0 {
                object = (self.tuple_item)(object, 0);
            }
            self.is(gil, object, self.tensor_class)
                .then(|| Direct::new().word(object + self.tensor))
        }
    }

    /// Whether a call that passes an array has one argument, by position or as `name`, and that is
    /// an `int` which fits C's.
    pub fn is_one_int(
        &self,
        gil: Gil<'_>,
        python: &Python,
        [array, positional, names]: Arguments,
        name: &str,
    ) -> bool {
        // SAFETY: the contract of `Gil`. `names` is null or a tuple of strings, the array holds an
        // object for each argument, and reading an `int` raises no error.
        unsafe {
            let named = if names == 0 { 0 } else { (self.tuple_length)(names) as usize };
            if positional + named != 1
                || named == 1 && python.text((self.tuple_item)(names, 0)) != name
            {
                return false;
            }
            let (argument, mut overflow) = (Direct::new().word(array), 0);
            self.is(gil, argument, self.int_class)
                && c_int::try_from((self.int_value)(argument, &mut overflow)).is_ok()
                && overflow == 0
        }
    }

    /// The descriptor of a `FileIO`, which is negative once it is closed.
    pub fn descriptor(&self, _: Gil<'_>, file: usize) -> c_int {
        // SAFETY: the contract of `Gil`. A sample's descriptor was found at this offset.
        unsafe { Direct::new() }.half_word(file + DESCRIPTOR) as c_int
    }

    /// The name and the object of each of a module's children, which the module keeps alive.
    pub fn children(&self, gil: Gil<'_>, python: &Python, module: usize) -> Vec<(String, usize)> {
        let mut children = Vec::new();
        // SAFETY: the contract of `Gil`. The one new reference is given back, and the one error
        // that can be raised is cleared.
        unsafe {
            // This may allocate. Up to Python 3.11 that can start a collection, which would free
            // tensors, and so wait for the lock that our caller holds.
            let was_collecting = (self.stop_collecting)() != 0;
            let attributes = (self.attributes)(module, 0);
            if was_collecting {
                (self.resume_collecting)();
            }
            if attributes == 0 {
                (self.clear_error)();
                return children;
            }
            let table = (self.dict_item)(attributes, c"_modules".as_ptr());
            let (mut position, mut name, mut child) = (0, 0, 0);
            while self.is(gil, table, self.dict_class)
                && (self.dict_next)(table, &mut position, &mut name, &mut child) != 0
            {
                children.extend(
                    self.is(gil, name, self.text_class).then(|| (python.text(name), child)),
                );
            }
            (self.release)(attributes);
        }
        children
    }

    fn is(&self, _: Gil<'_>, object: usize, class: usize) -> bool {
        // SAFETY: the contract of `Gil`. Every object starts with this header.
        object != 0
            && unsafe { (self.is_subclass)(Direct::new().word(object + OBJECT_TYPE), class) } != 0
    }
}
