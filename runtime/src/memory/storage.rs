//! The memory that tensors share, with its history.

use dltop_trace::Identity;

use super::{Buffer, DType};
use crate::Device;
use crate::error::OpError;
use crate::fusion::Deferred;

pub(crate) struct Storage {
    pub contents: Contents,
    pub origin: Origin,
}

/// It has a tag of its own, which is quicker to read than one hidden in a buffer.
#[repr(u64)]
pub(crate) enum Contents {
    Ready(Buffer),
    /// An elementwise result, which is computed when it is first read.
    Deferred(Box<Deferred>),
}

/// The call that made or last wrote a [`Storage`].
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub serial: u64,
    /// Which of that call's results it is.
    pub output: u8,
    /// What that call computed.
    pub value: Identity,
}

impl Storage {
    /// Its elements, which are computed now if they were deferred.
    #[inline]
    pub fn buffer(&self) -> Result<&Buffer, OpError> {
        match &self.contents {
            Contents::Ready(buffer) => Ok(buffer),
            Contents::Deferred(deferred) => deferred.force(self.origin.serial),
        }
    }

    pub fn buffer_mut(&mut self) -> Result<&mut Buffer, OpError> {
        match &mut self.contents {
            Contents::Ready(buffer) => Ok(buffer),
            Contents::Deferred(deferred) => deferred.force_mut(self.origin.serial),
        }
    }

    /// Its elements, if they have been computed.
    pub fn into_buffer(self) -> Option<Buffer> {
        match self.contents {
            Contents::Ready(buffer) => Some(buffer),
            Contents::Deferred(deferred) => deferred.into_buffer(),
        }
    }

    /// The work that is yet to be done for it.
    #[inline]
    pub fn pending(&self) -> Option<&Deferred> {
        match &self.contents {
            Contents::Deferred(deferred) if deferred.is_pending() => Some(deferred),
            _ => None,
        }
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        match &self.contents {
            Contents::Ready(buffer) => buffer.dtype(),
            Contents::Deferred(_) => DType::F32,
        }
    }

    #[inline]
    pub fn device(&self) -> Device {
        match &self.contents {
            Contents::Ready(buffer) => buffer.device(),
            Contents::Deferred(deferred) => deferred.device,
        }
    }

    /// The number of its elements, computed or not.
    pub fn length(&self) -> usize {
        match &self.contents {
            Contents::Ready(buffer) => buffer.length(),
            Contents::Deferred(deferred) => deferred.layout.elements(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.length() * self.dtype().bytes()
    }
}
