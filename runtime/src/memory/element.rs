//! The types of elements.

use crate::error::{OpError, require};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// Values.
    F32,
    /// Indices.
    I64,
    /// Masks.
    Bool,
}

impl DType {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::I64 => "i64",
            Self::Bool => "bool",
        }
    }

    #[inline]
    pub(crate) fn bytes(self) -> usize {
        with_stored!(self, T => size_of::<T>())
    }

    #[inline]
    pub(crate) fn expect(self, wanted: Self) -> Result<(), OpError> {
        require!(self == wanted, "it needs {} elements, not {}", wanted.name(), self.name());
        Ok(())
    }
}

/// Runs `$body` with `$stored` as the [`Stored`] type of `$dtype`.
macro_rules! with_stored {
    ($dtype:expr, $stored:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $stored = f32;
                $body
            }
            $crate::DType::I64 => {
                type $stored = i64;
                $body
            }
            $crate::DType::Bool => {
                type $stored = u8;
                $body
            }
        }
    };
}
pub(crate) use with_stored;

mod sealed {
    /// An element as it lies in memory, where any bits must be a value: a mask is bytes.
    pub trait Stored: bytemuck::Pod + Default + PartialOrd + Send + Sync {
        const DTYPE: super::DType;
    }

    pub trait Sealed: bytemuck::NoUninit + Default + Send + Sync {
        type Stored: Stored;
        fn from_stored(stored: Self::Stored) -> Self;
    }
}
pub(crate) use sealed::Stored;

/// A Rust type that a tensor can hold: `f32`, `i64` or `bool`.
pub trait Element: sealed::Sealed {
    /// Its name at run time.
    const DTYPE: DType = <Self::Stored as Stored>::DTYPE;
}

macro_rules! element {
    ($dtype:ident, $element:ty, $stored:ty, $from_stored:expr) => {
        impl Stored for $stored {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $element {
            type Stored = $stored;
            fn from_stored(stored: $stored) -> Self {
                $from_stored(stored)
            }
        }

        impl Element for $element {}
    };
}

element!(F32, f32, f32, std::convert::identity);
element!(I64, i64, i64, std::convert::identity);
element!(Bool, bool, u8, |byte| byte != 0);
