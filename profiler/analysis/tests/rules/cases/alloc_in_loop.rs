use dltop_analysis::Remedy;

use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn a_buffer_that_each_pass_overwrites_is_allocated_once() {
    let summary = check(|| {
        // loop
        for _ in steps(6) {
            let mut parts = Vec::new();
            for _ in 0..3 {
                let scratch = zeros(&[64, 64]); // waste: alloc-in-loop hoist-buffer
                scratch.copy_(&random(&[64, 64]));
                scratch.sum().print();
                let part = empty(&[64, 64]); // quiet: alloc-in-loop
                part.copy_(&random(&[64, 64]));
                parts.push(part);
            }
            parts.iter().for_each(|part| part.sum().print());
        }
    });
    assert!(matches!(only_finding(&summary).remedy, Remedy::HoistBuffer { needs_refill: false }));
}

#[test]
fn a_buffer_that_is_added_to_must_be_refilled() {
    let summary = check(|| {
        // loop
        for _ in steps(8) {
            let total = zeros(&[64, 64]); // waste: alloc-in-loop hoist-buffer
            total.add_(&random(&[64, 64]));
            total.sum().print();
        }
    });
    assert!(matches!(only_finding(&summary).remedy, Remedy::HoistBuffer { needs_refill: true }));
}

#[test]
fn two_buffers_from_one_line_that_are_alive_together_cannot_be_one() {
    fn copied(data: &Tensor) -> Tensor {
        let copy = empty(&[64, 64]); // quiet: alloc-in-loop
        copy.copy_(data);
        copy
    }
    check(|| {
        for _ in steps(9) {
            let first = call(|| copied(&random(&[64, 64])));
            let second = call(|| copied(&random(&[64, 64])));
            first.zip("mul", &second).print();
        }
    });
}

#[test]
fn independent_calls_that_each_allocate_a_workspace_are_batched() {
    check(|| {
        for _ in steps(4) {
            let matrices = random(&[8, 1 << 16]);
            // loop
            for row in 0..8 {
                let matrix = matrices.rows(row..row + 1);
                op("eig", [&matrix]).workspaces(1, 999).run().print(); // waste: alloc-in-loop batch
            }
            let mut state = random(&[1, 16]);
            for row in 0..8 {
                let inputs = [&state, &matrices.rows(row..row + 1)];
                state = op("solve", inputs).workspaces(1, 999).run(); // quiet: alloc-in-loop
            }
            state.print();
        }
    });
}

#[test]
fn the_runtime_s_pool_serves_a_kernel_with_a_workspace_for_each_matrix() {
    check(|| {
        on_the_runtime();
        for _ in steps(4) {
            let batch = random(&[8, 4, 4]);
            op("inverse", [&batch]).workspaces(8, 999).run().print(); // waste: alloc-in-loop enable
        }
    });
}
