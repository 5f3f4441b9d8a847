use crate::check::{check, only_finding};
use crate::script::*;

const LARGE: &[u64] = &[256, 256];

#[test]
fn a_running_total_keeps_every_step_s_graph() {
    let summary = check(|| {
        let layer = weight(&[2048, 16]).trainable();
        let mut total = weight(&[]);
        for _ in steps(9) {
            let loss = random(&[16, 16]).linear(&layer).sum(); // waste: memory-growth detach
            total = total.zip("add", &loss); // waste: memory-growth detach
        }
        total.item();
    });
    let advice = only_finding(&summary).advice();
    assert!(
        advice.suggestion.contains("`torch.no_grad()`") && advice.label.contains("never freed")
    );
    assert!(advice.marks[0].0.text().unwrap().contains("total = "));
}

#[test]
fn plain_results_pile_up() {
    let summary = check(|| {
        let mut kept = Vec::new();
        for _ in steps(9) {
            kept.push(random(LARGE)); // waste: memory-growth manual
        }
    });
    assert_eq!(only_finding(&summary).redundant_bytes, 4.0 * 256.0 * 256.0);
}

#[test]
fn results_that_are_read_later_are_no_leak() {
    check(|| {
        let mut results = Vec::new();
        for _ in steps(9) {
            results.push(random(LARGE)); // quiet: memory-growth
        }
        results.iter().for_each(|result| result.sum().print());
    });
}

#[test]
fn a_buffer_that_fills_and_then_turns_over_is_no_leak() {
    check(|| {
        let mut recent = Vec::new();
        for _ in steps(14) {
            recent.insert(0, random(LARGE)); // quiet: memory-growth
            recent.truncate(6);
        }
    });
}

#[test]
fn graphs_that_are_freed_now_and_then_are_not_said_to_stay() {
    let summary = check(|| {
        let layer = weight(&[2048, 16]).trainable();
        let mut kept = Vec::new();
        for step in steps(19) {
            kept.push(random(&[16, 16]).linear(&layer).sum()); // waste: memory-growth detach
            if step == 9 {
                kept.clear();
            }
            random(&[8, 16]).sum().item();
        }
    });
    let advice = only_finding(&summary).advice();
    assert!(advice.title.ends_with("more in use, until it is all freed at once"));
    assert!(!advice.label.contains("never freed"));
}

#[test]
fn results_that_wait_for_the_collector_are_one_finding_with_those_that_still_wait() {
    let summary = check(|| {
        let mut garbage = Vec::new();
        for step in steps(30) {
            garbage.push(random(LARGE)); // waste: memory-growth manual
            if step == 8 {
                memory::collect(&mut garbage);
            }
            random(&[8, 16]).sum().item();
        }
    });
    assert!(only_finding(&summary).advice().title.ends_with("only a reference cycle holds"));
}

#[test]
fn a_cycle_that_is_collected_in_each_step_piles_nothing_up() {
    check(|| {
        let mut garbage = Vec::new();
        for _ in steps(20) {
            memory::collect(&mut garbage);
            garbage.push(random(LARGE)); // quiet: memory-growth
            garbage[0].print();
        }
    });
}

#[test]
fn steady_growth_outside_torch_is_found_at_its_loop() {
    let summary = check(|| {
        let sizes = steps(12).map(|step| 500 + 20 * step);
        sizes.for_each(|size| memory::measure(size, size)); // waste: memory-growth manual
    });
    assert_eq!(
        only_finding(&summary).advice().title,
        "each step leaves 20.0 MiB more in use outside torch"
    );
}

#[test]
fn resident_memory_that_rises_for_other_reasons_is_no_leak() {
    let curves: [fn(u64) -> (u64, u64); 6] = [
        |step| (500 + 20 * step, 500),
        |step| (500, 500 + 20 * step),
        |step| (500 + 100 * step.min(12), 500 + 100 * step.min(12)),
        |step| (500 + step / 25 * 900, 500 + step / 25 * 900),
        |step| (500 + step % 10 * 100, 500 + step % 10 * 100),
        |step| (500 + step, 500 + step),
    ];
    for curve in curves {
        check(|| {
            for (resident, allocated) in steps(40).map(curve) {
                memory::measure(resident, allocated);
                random(&[4]).print(); // quiet: memory-growth
            }
        });
    }
}
