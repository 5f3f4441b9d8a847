//! Reads Python objects through CPython's public functions, while the GIL is held. None of those
//! that are used here runs Python code.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;

use super::layout::OBJECT_TYPE;
use super::{Python, methods::Samples};
use crate::Failure;
use crate::peek::{Checked, Direct, Memory};
use crate::torch::symbols::Library;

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
    /// Where a tensor's object points to its `TensorImpl`.
    tensor: usize,
    is_subclass: unsafe extern "C" fn(usize, usize) -> c_int,
    tuple_length: unsafe extern "C" fn(usize) -> isize,
    tuple_item: unsafe extern "C" fn(usize, isize) -> usize,
    attributes: unsafe extern "C" fn(usize, usize) -> usize,
    dict_item: unsafe extern "C" fn(usize, *const c_char) -> usize,
    dict_next: unsafe extern "C" fn(usize, *mut isize, *mut usize, *mut usize) -> c_int,
    release: unsafe extern "C" fn(usize),
    clear_error: unsafe extern "C" fn(),
}

impl Objects {
    /// Takes the functions, if the samples are laid out as expected.
    pub fn checked(memory: &Checked, samples: &Samples) -> Result<Self, Failure> {
        let ([object, tensor], [file, descriptor]) = (samples.tensor, samples.file);
        let tensor = memory.search(object, 64, |at| memory.word(at) == tensor);
        let tensor = tensor.filter(|_| memory.half_word(file + DESCRIPTOR) as usize == descriptor);
        let process = Library::process();
        let class = |name: &CStr| process.address(name).ok_or("a built-in class is missing");
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        unsafe {
            Ok(Self {
                tensor_class: samples.tensor_class,
                tuple_class: class(c"PyTuple_Type")?,
                dict_class: class(c"PyDict_Type")?,
                text_class: class(c"PyUnicode_Type")?,
                tensor: tensor.ok_or("its objects are not laid out as expected")?,
                is_subclass: process.function(c"PyType_IsSubtype")?,
                tuple_length: process.function(c"PyTuple_Size")?,
                tuple_item: process.function(c"PyTuple_GetItem")?,
                attributes: process.function(c"PyObject_GenericGetDict")?,
                dict_item: process.function(c"PyDict_GetItemString")?,
                dict_next: process.function(c"PyDict_Next")?,
                release: process.function(c"Py_DecRef")?,
                clear_error: process.function(c"PyErr_Clear")?,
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
            let attributes = (self.attributes)(module, 0);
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
