//! Events that wait for the translator's thread.

use dltop_runtime::{Tensor, end_step};
use dltop_trace::Record;

use crate::watch;

fn steps(count: usize) {
    for _ in 0..count {
        for _ in 0..1000 {
            Tensor::zeros(&[2]).unwrap();
        }
        end_step();
    }
}

#[test]
fn many_batches_lose_nothing_and_keep_their_order() {
    let Some((_, records)) = watch(|| {
        dltop_layer::init();
        steps(40);
    }) else {
        return;
    };
    let steps = records.split(|record| matches!(record, Record::StepEnd(_)));
    let ops = steps.map(|step| step.iter().filter(|it| matches!(it, Record::Op(_))).count());
    assert_eq!(Vec::from_iter(ops), [&[1000; 40][..], &[0]].concat());
}

#[test]
fn a_forked_child_is_not_recorded_and_so_waits_for_no_lock() {
    watch(|| {
        dltop_layer::init();
        steps(2);
        let is_wanted = || tracing::event_enabled!(target: "dltop::op", tracing::Level::TRACE);
        assert!(is_wanted());
        let mut status = 0;
        // SAFETY: the child only asks the layer's filter, and exits. The wait writes only `status`.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(is_wanted().into()),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    });
}
