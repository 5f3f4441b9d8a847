//! Finds the loops and functions in Python and Rust source.
