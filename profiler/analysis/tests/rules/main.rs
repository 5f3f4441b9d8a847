//! The rules.

mod docs;
