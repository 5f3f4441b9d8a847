//! Where torch calls in, as each op and range starts and ends.

use std::panic;

use dltop_pytorch_core::{ONE_OP_IN, Observation};

use super::process::PROBE;
use super::ranges::Role;
use super::switchboard::{Callbacks, Mode};
use super::thread::{Thread, on_thread};
use super::{fork, lifecycle};
use crate::sys::torch::{Callback, Ending, Observer, Scope, Starting};

const FUNCTION: u8 = Scope::Function as u8;
const BACKWARD_NODE: u8 = Scope::BackwardNode as u8;
const USER: u8 = Scope::User as u8;

pub fn all() -> Callbacks {
    [
        (Callback::new::<Watcher<FUNCTION>>(Scope::Function), &[Mode::Capturing]),
        (Callback::new::<Watcher<BACKWARD_NODE>>(Scope::BackwardNode), &[Mode::Capturing]),
        (Callback::new::<Watcher<USER>>(Scope::User), &[Mode::Capturing, Mode::Paused]),
        (Callback::new::<Ticker>(Scope::Function).sampled(ONE_OP_IN), &[Mode::Paused]),
    ]
}

/// Sees a sample of the ops between windows.
struct Ticker;

impl Observer for Ticker {
    fn start(_: &Starting<'_>) {
        // This op may be inside a kernel that holds a lock, such as a random generator's.
        if let Some(probe) = PROBE.get()
            && !probe.is_capturing()
            && !fork::is_in_progress()
        {
            on_thread(probe, |thread| thread.context.sample(probe, true));
        }
    }

    fn end(_: &Ending<'_>) {}
}

struct Watcher<const SCOPE: u8>;

impl<const SCOPE: u8> Observer for Watcher<SCOPE> {
    fn start(call: &Starting<'_>) {
        let probe = PROBE.get().or_else(|| panic::catch_unwind(lifecycle::start).ok()?);
        let Some(probe) = probe.filter(|probe| probe.recorder.is_recording()) else { return };
        on_thread(probe, |thread| {
            let Thread { context, schemas, ranges, files, ops, .. } = thread;
            if SCOPE == USER && !probe.is_capturing() {
                // If a window begins here, it begins with this range.
                context.sample(probe, false);
                let observation = match Role::of(call.name(), Scope::User) {
                    Some(Role::OptimizerStep) => Some(Observation::OptimizerStep),
                    Some(Role::Input) => Some(Observation::Fetch),
                    _ => None,
                };
                if let Some(observation) = observation.filter(|_| !probe.is_capturing()) {
                    context.observe(probe, observation);
                    return;
                }
            }
            if !probe.is_capturing() {
                return;
            }
            if SCOPE == BACKWARD_NODE {
                ranges.start_node(probe, context, call);
            } else if SCOPE == USER {
                ranges.start(probe, context, call, Scope::User);
            } else if let Some((name, schema)) = probe.host.schemas.of(call, schemas) {
                ops.start(probe, context, ranges, files, call, (name, schema));
            } else {
                ranges.start(probe, context, call, Scope::Function);
            }
        });
    }

    fn end(call: &Ending<'_>) {
        let Some(probe) = PROBE.get() else { return };
        on_thread(probe, |Thread { context, ranges, ops, .. }| {
            if ops.is_innermost(call) {
                ops.end(probe, context, call);
            } else {
                ranges.end(probe, context, call);
            }
        });
    }
}
