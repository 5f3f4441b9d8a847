//! Dumps of the flight recorder that are damaged or hostile. `tests/product/ranks.rs` has real ones.

use std::io::Cursor;

use dltop_import::Plan;
use proptest::prelude::*;

/// `{"version": "2.9", "entries": [], "pg_config": {}, "more": `, which a value and `u.` complete.
const START: &[u8] =
    b"\x80\x04}(\x8c\x07version\x8c\x032.9\x8c\x07entries]\x8c\x09pg_config}\x8c\x04more";

fn read(name: &str, value: &[u8]) -> Result<(), String> {
    let plan = Plan::of_stream(name, Cursor::new([START, value, b"u."].concat())).unwrap();
    let read = plan.jobs.into_iter().try_for_each(|job| job.items(&plan.progress, &mut |_| {}));
    read.map_err(|error| error.to_string())
}

#[test]
fn a_pickle_that_is_more_than_plain_data_is_refused() {
    assert_eq!(read("dump_3", b"K\x01"), Ok(()));
    let doubling = [&b"]"[..], &b"q\x00h\x00\x86".repeat(60)].concat();
    for (name, value, cause) in [
        ("dump_3", &b"cos\nsystem\n(X\x02\0\0\0idtR"[..], "code to be run"),
        ("dump_3", b"\x8c\x02os\x8c\x06system\x93", "code to be run"),
        ("dump_3", b"]q\x00h\x00a", "nests too deeply"),
        ("dump_3", &doubling, "repeats its parts"),
        ("dump_3", b"X\xff\xff\xff\x7f", "cut short"),
        ("dump_3", b"h\x09", "damaged"),
        ("dump", b"K\x01", "its rank"),
    ] {
        let error = read(name, value).unwrap_err();
        assert!(error.starts_with(name) && error.contains(cause), "{cause}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_opcodes_give_a_dump_or_an_error_that_names_the_file(
        value in prop::collection::vec(prop::sample::select(&b"]})(tNKaesuqh\x00\x01\x85\x86\x8a\x8c\x94"[..]), 0..24),
    ) {
        prop_assert!(read("dump_3", &value).err().is_none_or(|error| error.starts_with("dump_3: ")));
    }
}
