//! The return addresses on the calling thread's stack.
//!
//! Unwinding takes ten microseconds or more. A stack that has been unwound before is recognised by
//! finding the same return addresses in the same places.

use std::ptr;
use std::sync::Arc;

use foldhash::HashMap;

const MAX_DEPTH: usize = 128;
/// So many stacks are remembered of each depth in bytes, and so many depths.
const MAX_ALIKE: usize = 16;
const MAX_DEPTHS: usize = 256;

struct Known {
    addresses: Arc<[usize]>,
    /// Each return address with its place, innermost first.
    slots: Vec<(usize, usize)>,
}

/// By where the stack ends.
#[derive(Default)]
pub(crate) struct Backtraces(HashMap<usize, Vec<Known>>);

impl Backtraces {
    /// Innermost first.
    #[inline(never)]
    pub fn take(&mut self) -> Arc<[usize]> {
        let marker = 0_u8;
        let end = ptr::from_ref(&marker).expose_provenance();
        if self.0.len() >= MAX_DEPTHS {
            self.0.clear();
        }
        let alike = self.0.entry(end).or_default();
        // SAFETY: the first slot is this function's. Each other is read only once the one before has
        // shown which function called, and so that its frame, which holds that slot, is on the stack.
        let holds = |&(slot, address): &_| unsafe { read(slot) } == address;
        if let Some(known) = alike.iter().find(|known| known.slots.iter().all(holds)) {
            return known.addresses.clone();
        }

        let mut slots = Vec::new();
        backtrace::trace(|frame| {
            // On x86-64 a call pushes its return address.
            let slot = frame.sp().addr().saturating_sub(size_of::<usize>());
            slots.push((slot, frame.ip().addr()));
            slots.len() < MAX_DEPTH
        });
        let addresses: Arc<[usize]> = slots.iter().map(|&(_, address)| address).collect();
        slots.retain(|&(slot, address)| slot > end && address != 0);
        if cfg!(target_arch = "x86_64") && !slots.is_empty() && slots.iter().all(holds) {
            alike.truncate(MAX_ALIKE - 1);
            alike.insert(0, Known { addresses: addresses.clone(), slots });
        }
        addresses
    }
}

/// # Safety
///
/// `slot` must be an aligned word within the calling thread's stack.
unsafe fn read(slot: usize) -> usize {
    // SAFETY: the caller's contract.
    unsafe { ptr::with_exposed_provenance::<usize>(slot).read_volatile() }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[inline(never)]
    fn through<const CALLER: u8>(backtraces: &mut Backtraces) -> Arc<[usize]> {
        black_box((backtraces.take(), CALLER)).0
    }

    #[test]
    fn a_stack_is_recognised_and_another_of_its_depth_is_not_taken_for_it() {
        let mut backtraces = Backtraces::default();
        let callers = [through::<0>, through::<1>, through::<0>, through::<1>];
        let taken = Vec::from_iter(black_box(&callers[..]).iter().map(|it| it(&mut backtraces)));
        assert!(taken[0] == taken[2] && taken[1] == taken[3] && taken[0] != taken[1]);
        assert_eq!(Arc::ptr_eq(&taken[0], &taken[2]), cfg!(target_arch = "x86_64"));
    }
}
