//! A tracing Layer that lets dltop watch a Rust program.
