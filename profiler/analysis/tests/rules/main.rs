//! The rules, on made-up runs that need no framework.
//!
//! A case is a small [`script`] of ops on tensors, and its own source is the program that the
//! analysis reads. Comments on its lines say what must be found: see [`check::check`].

mod cases;
mod check;
mod docs;
mod gpu;
mod script;
