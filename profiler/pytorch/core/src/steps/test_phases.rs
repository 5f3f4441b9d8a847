//! Keeps each test's steps apart from the others', and from those of fixtures.

use std::mem;
use std::sync::Arc;

use dltop_trace::{ThreadId, Timestamp};
use foldhash::HashMap;

use super::Steps;
use super::activity::Role;
use super::scope::{Scope, Setting};
use crate::event::Event;
use crate::path::CallPath;
use crate::stack::FrameFlags;

/// What a process that runs tests is doing.
#[derive(Clone, PartialEq)]
pub enum TestPhase {
    /// Running the test of this name.
    Test(Arc<str>),
    /// Preparing for one, or clearing up.
    Fixture,
}

pub(super) struct RunningTest {
    phase: TestPhase,
    /// The first thread to run an op in it.
    thread: Option<ThreadId>,
    /// The roles outside tests. Each test finds its own loops.
    outer_roles: HashMap<Scope, Role>,
}

impl RunningTest {
    /// Whether a thread, at `path`, runs the test itself.
    pub fn setting(&mut self, path: &CallPath) -> Setting {
        let runs_it = self.phase != TestPhase::Fixture
            && !path.flags().contains(FrameFlags::IN_A_FIXTURE)
            && *self.thread.get_or_insert(path.thread) == path.thread;
        if runs_it { Setting::Test } else { Setting::BesideATest }
    }
}

impl Steps {
    /// Notes that the process has gone on to another part of its tests, or has finished them.
    /// Returns whether that is news.
    pub fn begin_test_phase(&mut self, phase: Option<TestPhase>, time: Timestamp) -> bool {
        if !self.shared.is_enabled || self.test.as_ref().map(|test| &test.phase) == phase.as_ref() {
            return false;
        }
        self.leave_all(time);
        let shared = &mut self.shared;
        if let Some(test) = self.test.take() {
            shared.activities.roles = test.outer_roles;
            if test.phase != TestPhase::Fixture {
                shared.ledger.events.push(Event::Test(None, time));
            }
        }
        let Some(phase) = phase else { return true };
        if let TestPhase::Test(name) = &phase {
            if shared.named.is_none() {
                shared.withdraw_bare_steps();
            }
            shared.ledger.events.push(Event::Test(Some(name.clone()), time));
        }
        let outer_roles = mem::take(&mut shared.activities.roles);
        self.test = Some(RunningTest { phase, thread: None, outer_roles });
        true
    }

    /// Whether a test is under way, and not only one of its fixtures.
    pub fn is_in_a_test(&self) -> bool {
        self.test.as_ref().is_some_and(|test| test.phase != TestPhase::Fixture)
    }
}
