//! Follows pytest from test to test, by the variable that it sets for each.

use std::{env, fs};

use dltop_pytorch_core::TestPhase;

use super::process::PROBE;

const VARIABLE: &str = "PYTEST_CURRENT_TEST";

/// What this process is doing, if it runs tests. A program that a test starts inherits the
/// variable, and is no test.
pub fn phase() -> Option<TestPhase> {
    let value = env::var_os(VARIABLE)?;
    let entry = [VARIABLE.as_bytes(), b"=", value.as_encoded_bytes()].concat();
    let inherited = fs::read("/proc/self/environ").unwrap_or_default();
    if inherited.split(|byte| *byte == 0).any(|each| each == entry) {
        return None;
    }
    Some(match value.to_string_lossy().strip_suffix(" (call)") {
        Some(name) => TestPhase::Test(name.into()),
        None => TestPhase::Fixture,
    })
}

/// The program has just changed its environment.
pub fn environment_changed() {
    let Some(probe) = PROBE.get().filter(|probe| probe.recorder.is_recording()) else { return };
    let (phase, now) = (phase(), probe.now());
    let has_extensions = phase.is_some() && probe.host.extensions.any();
    probe.write_between_windows(|state, sink| {
        // Pytest goes on from a test to its teardown. It is the test that has cleared its environment.
        if phase.is_some() || !state.steps.is_in_a_test() {
            state.begin_test_phase(sink, probe, phase, has_extensions, now);
        }
    });
}
