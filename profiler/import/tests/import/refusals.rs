//! Files that are no traces, and traces past the limits.

use std::io::{self, Cursor, Read as _, Write};

use dltop_import::Plan;

use crate::support::{gzip, kineto, op, read};

#[test]
fn a_file_that_is_no_trace_is_named_for_what_it_is() {
    let mut tar = vec![b'a'; 512];
    tar[257..262].copy_from_slice(b"ustar");
    for (bytes, cause) in [
        (b" \n".to_vec(), "empty"),
        (gzip(b""), "empty"),
        (gzip(&tar), "tar archive"),
        (b"PK\x03\x04....".to_vec(), "zip archive"),
        (b"\xff\xfe{\0".to_vec(), "UTF-16"),
        (b"\x80\x04\x95....".to_vec(), "pickle"),
        (b"\x0a\xc5\x01\x12\x09/host:CPU".to_vec(), "XPlane"),
        (b"<!doctype html>".to_vec(), "HTML"),
        (br#"{"workload_graph": [{"Id": 1}]}"#.to_vec(), "Chakra"),
        (br#"{"nodes": [{"id": 1}], "edges": []}"#.to_vec(), "no trace events"),
        (br#"[{"a": 1}, {"a": 2}]"#.to_vec(), "no trace events"),
        (b"[1, 2, 3]".to_vec(), "no trace events"),
        (b"[]".to_vec(), "no trace events"),
        (b"[INFO] training began\n".to_vec(), "no trace events"),
    ] {
        let error = read(bytes).unwrap_err();
        assert!(error.starts_with("trace: ") && error.contains(cause), "{cause}: {error}");
    }
}

/// These never end, so only a limit can stop the reading.
#[test]
fn an_endless_input_meets_a_limit() {
    let event = r#"{"traceEvents": [{"ph": "X", "name": "#;
    for (start, filler, cause) in [
        (event.to_owned(), b'[', "nests deeper"),
        (format!("{event}\""), b'a', "longer than the limit"),
        (r#"{"traceEvents": ["#.to_owned(), b' ', "longer than the limit"),
        (r#"{"traceName": ""#.to_owned(), b'a', "longer than the limit"),
        ("[".to_owned(), b'[', "no trace events"),
    ] {
        let error = Plan::of_stream("trace", Cursor::new(start).chain(io::repeat(filler)))
            .and_then(|plan| {
                plan.jobs.into_iter().try_for_each(|job| job.items(&plan.progress, &mut |_| {}))
            });
        let error = error.unwrap_err().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_bomb_is_refused_and_a_large_real_string_is_not() {
    let mut bomb = zstd::Encoder::new(Vec::new(), 1).unwrap();
    let event = format!("{{\"ph\": \"i\", \"name\": \"{}\"}},", "a".repeat(1 << 19));
    bomb.write_all(b"[").unwrap();
    (0..600).for_each(|_| bomb.write_all(event.as_bytes()).unwrap());
    assert!(read(bomb.finish().unwrap()).unwrap_err().contains("500 times its size"));

    let large = op(1, "aten::large")
        .replace("\"Scalar\"]", &format!("\"Scalar\"], \"source\": \"{}\"", "a".repeat(9 << 20)));
    let read = read(kineto(&[op(0, "aten::a"), large, op(2, "aten::b")])).unwrap();
    assert_eq!((read.op_names(), read.flaws.len()), (vec!["aten::a", "aten::large", "aten::b"], 0));
}
