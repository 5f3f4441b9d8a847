use crate::check::{check, only_finding};
use crate::script::*;

#[test]
fn an_unchanged_file_is_loaded_in_every_step() {
    let summary = check(|| {
        // loop
        for step in steps(6) {
            load("/data/table.json", 1); // waste: repeated-load hoist
            load("/data/rewritten.json", step / 3); // quiet: repeated-load
            load(&format!("/data/sample-{step}.json"), 1); // quiet: repeated-load
            random(&[8, 16]).print();
        }
    });
    let title = only_finding(&summary).advice().title;
    assert_eq!(title, "`table.json` is loaded again, unchanged, 5 times");
}

#[test]
fn each_epoch_s_new_workers_load_it_again() {
    let summary = check(|| {
        worker(|| load("/data/lasting.json", 1)); // quiet: repeated-load
        for _ in 0..3 {
            worker(|| load("/data/vocabulary.json", 1)); // waste: repeated-load persist-workers
            for _ in steps(2) {
                random(&[8, 16]).print();
            }
        }
    });
    let finding = only_finding(&summary);
    assert_eq!(finding.pids.len(), 2);
    assert!(finding.advice().suggestion.contains("`persistent_workers=True`"));
}

#[test]
fn the_loads_of_workers_that_are_no_longer_listed_still_count() {
    let summary = check(|| {
        random(&[8, 16]).print();
        for _ in 0..200 {
            worker(|| load("/data/vocabulary.json", 1)); // waste: repeated-load persist-workers
        }
    });
    assert_eq!(summary.processes.len(), 1 + 128);
    assert!(only_finding(&summary).advice().title.ends_with("199 times so far"));
}
