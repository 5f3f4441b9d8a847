//! Decides which of the signals that dltop catches are to be passed on, so that each reaches the
//! program exactly once.

use std::collections::HashMap;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use super::signals::Caught;

/// How long after dltop a sender may signal the rest of the job. A signal to dltop alone is passed
/// on this much later.
const GRACE: Duration = Duration::from_millis(250);
/// How long before dltop a sender may signal the rest of the job.
const HEAD_START: Duration = Duration::from_secs(3);
/// `timeout` signals its child and then its group, so dltop may catch one request twice.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(60);
/// After a terminal has gone, the shell and the kernel may each send a SIGHUP of their own.
const HANG_UP_WINDOW: Duration = Duration::from_secs(2);

/// The signals to forward: those that end a process or notify it, except those that mean a fault in
/// dltop itself.
pub fn forwarded() -> impl Iterator<Item = c_int> {
    use libc::{SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGQUIT, SIGTERM, SIGURG};
    use libc::{SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH, SIGXCPU};
    let common = [
        SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGABRT, SIGALRM, SIGIO, SIGPROF,
        SIGURG, SIGVTALRM, SIGWINCH, SIGXCPU,
    ]
    .into_iter();
    #[cfg(target_os = "linux")]
    let common = common.chain([libc::SIGPWR]).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    common
}

#[derive(Default)]
pub struct Forwarding {
    /// Caught signals that are held back in case the program is sent them too, and when each is
    /// due.
    held: Vec<(Caught, Instant)>,
    /// For each signal that the program has received, until when dltop's copy counts as the same
    /// one.
    delivered: HashMap<c_int, Instant>,
    last_poll: Option<Instant>,
    /// When the terminal was found to be gone.
    hung_up: Option<Instant>,
}

impl Forwarding {
    /// Notes that the terminal was closed. The program gets one SIGHUP, however many dltop
    /// receives.
    pub fn hang_up(&mut self, now: Instant) {
        self.held.retain(|(caught, _)| caught.signal != libc::SIGHUP);
        self.held.push((Caught { signal: libc::SIGHUP, from_kernel: true }, now));
        self.hung_up = Some(now);
    }

    /// Takes the signals that dltop has caught, and the bit mask of those sent to the witness.
    /// Returns the signals to forward now.
    pub fn advance(&mut self, caught: &[Caught], witnessed: u64, now: Instant) -> Vec<Caught> {
        // A signal that is caught now may have arrived at any time since the last poll.
        let since = self.last_poll.replace(now).unwrap_or(now);
        self.delivered.retain(|_, until| *until >= since);
        for signal in (1..=64).filter(|signal| witnessed >> (signal - 1) & 1 == 1) {
            self.delivered.insert(signal, now + HEAD_START);
        }
        for caught in caught {
            // The kernel's other signals concern dltop's own window, timers and limits.
            let is_ours = caught.from_kernel && !caught.is_terminating();
            let is_duplicate = caught.signal == libc::SIGHUP
                && self.hung_up.is_some_and(|then| since < then + HANG_UP_WINDOW);
            if !is_ours && !is_duplicate {
                self.held.push((*caught, now + GRACE));
            }
        }
        self.held.retain(|(caught, _)| {
            let Some(until) = self.delivered.get_mut(&caught.signal) else { return true };
            *until = (*until).min(now + DUPLICATE_WINDOW);
            false
        });
        self.held.extract_if(.., |(_, due)| *due <= now).map(|(caught, _)| caught).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many are passed on, when dltop and the witness are signalled at these milliseconds.
    fn passed_on(to_dltop: &[u64], to_witness: &[u64], hangs_up: Option<u64>) -> usize {
        let (mut forwarding, start) = (Forwarding::default(), Instant::now());
        let caught = Caught { signal: libc::SIGHUP, from_kernel: false };
        let poll = |at: u64| {
            let now = start + Duration::from_millis(at);
            if hangs_up == Some(at) {
                forwarding.hang_up(now);
            }
            let caught = Vec::from_iter(to_dltop.contains(&at).then_some(caught));
            forwarding.advance(&caught, to_witness.contains(&at).into(), now).len()
        };
        (0..5000).step_by(25).map(poll).sum()
    }

    #[test]
    fn only_what_the_program_was_not_sent_is_passed_on() {
        for (sender, to_dltop, to_witness, expected) in [
            ("to dltop", &[0][..], &[][..], 1),
            ("to dltop, twice", &[0, 50], &[], 2),
            ("to the group", &[0], &[0], 0),
            ("timeout", &[0, 25], &[0], 0),
            ("a scheduler, from the top", &[0], &[200], 0),
            ("a scheduler, from the bottom", &[2000], &[0], 0),
            ("to the group, and then to dltop", &[0, 150], &[0], 1),
            ("to dltop's children, and later to dltop", &[4000], &[0], 1),
        ] {
            assert_eq!(passed_on(to_dltop, to_witness, None), expected, "{sender}");
        }
    }

    #[test]
    fn a_terminal_that_goes_makes_one_hang_up() {
        assert_eq!(passed_on(&[], &[], Some(100)), 1);
        assert_eq!(passed_on(&[50, 125, 500], &[], Some(100)), 1);
        assert_eq!(passed_on(&[4000], &[], Some(100)), 2);
    }
}
