//! What is known of the program's torch and Python. A forked child inherits it.

use std::sync::OnceLock;

use super::extensions::Extensions;
use super::schemas::Schemas;
use super::sources::Sources;
use super::switchboard::Switchboard;
use crate::sys::python::FrameBuffer;
use crate::sys::python::hooks::Watched;
use crate::sys::torch::CallbackLock;
use crate::sys::{Frames, Python, Torch};

pub static HOST: OnceLock<Host> = OnceLock::new();

pub struct Host {
    pub framework: String,
    /// The folder of torch's libraries.
    pub libraries: String,
    pub python: &'static Python,
    pub torch: &'static Torch,
    pub schemas: Schemas,
    pub sources: Sources,
    pub extensions: Extensions,
    pub switchboard: Switchboard,
    pub callback_lock: CallbackLock,
    pub sees_compilations: bool,
    pub sees_collectives: bool,
    pub watched: Watched,
    pub sees_allocations: bool,
}

impl Host {
    /// Lends the calling thread's frames to `body`. It allocates, so it is not for every op.
    pub fn with_frames<T>(&self, body: impl FnOnce(Frames<'_>) -> T) -> T {
        self.python.with_frames(&mut FrameBuffer::default(), body)
    }
}
