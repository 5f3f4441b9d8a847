//! Memory that tensors borrow from outside torch.

use std::collections::BTreeSet;

use dltop_pytorch_core::{State, Steps, StorageInfo};
use dltop_trace::Heap;
use proptest::prelude::*;

use crate::support::{Handle, Recorded, at, end_a_step, seeded};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_byte_counts_once_until_its_storages_are_freed(
        ranges in prop::collection::vec((1..200_usize, 1..50_usize), 1..30),
    ) {
        let mut state = State::new(Steps::new(true, None, false));
        let (mut recorded, handle) = (Recorded::default(), Handle::default());
        let mut bytes = BTreeSet::new();
        for &(data, capacity) in &ranges {
            let storage = StorageInfo { address: data, data, capacity, is_foreign: true };
            state.add_borrowed(&mut recorded, storage, handle.clone(), Some(Heap::Borrowed), at(0));
            bytes.extend(data..data + capacity);
            prop_assert_eq!(recorded.live_bytes, bytes.len() as i64);
        }
        handle.0.set(true);
        end_a_step(&mut state, &mut recorded);
        prop_assert_eq!(recorded.live_bytes, 0);
        // Every handle comes back, to be dropped outside the lock.
        prop_assert_eq!(state.dead.len(), ranges.len());
    }
}

#[test]
fn memory_that_torch_has_allocated_is_not_counted_again_by_its_borrowers() {
    let (mut state, mut recorded) =
        (State::new(Steps::new(true, None, false)), Recorded::default());
    let storage = |data, capacity| StorageInfo { address: data, data, capacity, is_foreign: true };
    state.add_borrowed(&mut recorded, storage(100, 50), Handle::default(), None, at(0));
    state.add_borrowed(
        &mut recorded,
        storage(120, 40),
        Handle::default(),
        Some(Heap::Borrowed),
        at(0),
    );
    assert_eq!(recorded.live_bytes, 10);
}
