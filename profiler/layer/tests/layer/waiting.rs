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

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_is_not_recorded_and_so_waits_for_no_lock() {
    watch(|| {
        dltop_layer::init();
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count() as i32;
        let mut status = 0;
        // SAFETY: no other thread has used the runtime, whose locks the child takes. The wait writes
        // only `status`.
        unsafe {
            match libc::fork() {
                0 => {
                    steps(10);
                    libc::_exit(threads() - 1)
                }
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0, "the child has started a translator");
    });
}
