//! The recorder inside a process that dltop watches.
