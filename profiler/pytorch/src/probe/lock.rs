//! The two rules for the probe's locks: taking one never panics, and nothing slow is done under one.

// A panic under a lock has ended the recording, so what it left behind is never written.
pub use dltop_record::lock;

/// Comes first in each function that reads a file, hashes a tensor or waits for a device.
pub fn assert_unlocked() {
    assert!(
        !dltop_record::is_writing(),
        "slow work under the probe's lock would stop every thread"
    );
}
