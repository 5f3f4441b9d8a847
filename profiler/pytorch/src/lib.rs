//! The probe that watches an unmodified PyTorch program from inside its process.
//!
//! `python/sitecustomize.py` loads this library after torch. It links to neither torch nor Python.
//! `docs/pytorch.md` explains what it does.
//!
//! - `sys` holds all `unsafe` code. It reads torch's and Python's memory, and gives plain data.
//! - The crate `dltop-pytorch-core` decides: lineage, steps, sampling and confirmation.
//! - `probe` joins the two. It owns the locks, does the slow work outside them, and encodes events.

#![deny(unsafe_code)]

#[forbid(unsafe_code)]
mod probe;
#[allow(unsafe_code)]
mod sys;

sys::export_entry_point!(probe::Requests);
