//! The probe's logic, on programs that are data. No test here needs torch or Python.

mod borrowed;
mod confirmation;
mod launches;
mod lineage;
mod loops;
mod samples;
mod sampling;
mod steps;
mod support;
mod tensors;
