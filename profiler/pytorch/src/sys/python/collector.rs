//! A callback for `gc.callbacks`. One in Python would be traced by Dynamo, and could swallow a
//! `KeyboardInterrupt`.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use super::hooks::{Intercepted, tell};
use crate::sys::Failure;
use crate::sys::library::Library;

const METH_FASTCALL: c_int = 0x80;

/// A `PyMethodDef`.
#[repr(C)]
struct Definition {
    name: &'static u8,
    function: unsafe extern "C" fn(usize, *const usize, isize) -> usize,
    flags: c_int,
    documentation: usize,
}

/// `python/_dltop/collector.py` makes a built-in function of this.
#[unsafe(no_mangle)]
static DLTOP_COLLECTOR_CALLBACK: Definition = Definition {
    name: &c"dltop".to_bytes_with_nul()[0],
    function: callback,
    flags: METH_FASTCALL,
    documentation: 0,
};

struct Functions {
    none: usize,
    retain: unsafe extern "C" fn(usize),
    compare: unsafe extern "C" fn(usize, *const c_char) -> c_int,
    dict_item: unsafe extern "C" fn(usize, *const c_char) -> usize,
    int_value: unsafe extern "C" fn(usize) -> isize,
}

impl Functions {
    fn find() -> Result<Self, Failure> {
        let process = Library::process();
        // SAFETY: each type is the function's in CPython's public headers, with pointers as words.
        unsafe {
            Ok(Self {
                none: process.address(c"_Py_NoneStruct").ok_or("None is missing")?,
                retain: process.function(c"Py_IncRef")?,
                compare: process.function(c"PyUnicode_CompareWithASCIIString")?,
                dict_item: process.function(c"PyDict_GetItemString")?,
                int_value: process.function(c"PyLong_AsSsize_t")?,
            })
        }
    }
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Must succeed before the callback is installed.
pub fn prepare() -> Result<(), Failure> {
    Functions::find().map(|functions| _ = FUNCTIONS.set(functions))
}

/// # Safety
///
/// The GIL must be held, and two arguments must be the collector's: a phase and a `dict` of `int`s.
unsafe extern "C" fn callback(_: usize, arguments: *const usize, count: isize) -> usize {
    const START: &CStr = c"start";
    let Some(python) = FUNCTIONS.get() else { return 0 };
    // SAFETY: the caller's contract. None of these raises an error on such objects.
    unsafe {
        if count == 2 && (python.compare)(*arguments, START.as_ptr()) == 0 {
            tell(Intercepted::CollectionStarts);
        } else if count == 2 {
            let freed = (python.dict_item)(*arguments.add(1), c"collected".as_ptr());
            let freed = if freed == 0 { 0 } else { (python.int_value)(freed).max(0) as u64 };
            tell(Intercepted::CollectionEnded { freed });
        }
        (python.retain)(python.none);
    }
    python.none
}
