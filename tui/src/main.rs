//! The `dltop` command.

fn main() {}
