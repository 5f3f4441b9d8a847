//! The whole product, used as people use it: real processes, sockets, terminals and PyTorch.

mod action;
mod activities;
mod agreement;
mod attaching;
mod baselines;
mod check;
mod compiling;
mod containers;
#[path = "../../tui/src/source/debugger.rs"]
#[allow(dead_code, reason = "the screens use the rest")]
mod debugger;
mod debugging;
mod demos;
mod diff;
mod evidence;
mod exporting;
mod faults;
mod first_release;
mod fixing;
mod formats;
mod gpu;
mod graph;
mod harm;
mod hostile_text;
mod importing;
mod keys;
mod learning;
mod live;
mod long_runs;
mod manual;
mod memory;
mod nans;
mod notebooks;
mod outputs;
mod outside;
mod page;
mod pytorch;
mod ranks;
mod recording;
#[path = "../programs/runtime.rs"]
mod runtime;
mod safe_advice;
mod saving;
mod screens;
mod secrets;
mod spans;
mod support;
mod terminal;
mod test_suites;
mod time;
mod traces;
#[path = "../../tui/src/whole_file.rs"]
#[allow(dead_code, reason = "the commands use the rest")]
mod whole_file;
