//! Writes small traces, and reads them back as plain lists.

use std::collections::HashMap;
use std::io::{Cursor, Write};

use dltop_import::Plan;
use dltop_trace::format::Item;
use dltop_trace::{NameId, Record};

#[derive(Debug, Default)]
pub struct Read {
    /// The name and duration of everything that counts as an op, in the order of the records.
    pub ops: Vec<(String, u64)>,
    pub records: Vec<Record>,
    pub names: HashMap<NameId, String>,
    pub flaws: Vec<String>,
    pub lost: u64,
}

impl Read {
    pub fn op_names(&self) -> Vec<&str> {
        self.ops.iter().map(|(name, _)| name.as_str()).collect()
    }
}

pub fn read(bytes: impl Into<Vec<u8>>) -> Result<Read, String> {
    let plan = Plan::of_stream("trace", Cursor::new(bytes.into())).map_err(|it| it.to_string())?;
    let mut read = Read::default();
    let mut take = |item: Item| {
        let Item::Record(_, record) = item else { return };
        let record = record.clone();
        let op = match &record {
            Record::Op(op) => Some((op.name, op.duration_ns)),
            Record::InnerOp(op) => Some((op.name, op.duration_ns)),
            Record::OuterOp(op) => Some((op.name, op.duration_ns)),
            _ => None,
        };
        read.ops.extend(op.map(|(name, duration_ns)| (read.names[&name].clone(), duration_ns)));
        match &record {
            Record::Name(name) => _ = read.names.insert(name.id, name.text.to_string()),
            Record::Flaw(flaw) => {
                read.flaws.push(flaw.text.clone());
                read.lost += flaw.lost_events;
            }
            _ => {}
        }
        read.records.push(record);
    };
    let done = plan.jobs.into_iter().try_for_each(|job| job.items(&plan.progress, &mut take));
    done.map(|()| read).map_err(|error| error.to_string())
}

/// The `index`th op of a Kineto trace. `name` is not escaped.
pub fn op(index: usize, name: &str) -> String {
    format!(
        r#"{{"ph": "X", "cat": "cpu_op", "name": "{name}", "pid": 7, "tid": 7, "ts": {}.5, "dur": {}, "args": {{"External id": {index}, "Input Dims": [[2, 3], []], "Input type": ["float", "Scalar"]}}}}"#,
        1000 + index * 10,
        1 + index % 7
    )
}

/// The `index`th node of an execution trace.
pub fn node(index: usize, name: &str) -> String {
    let tensor = format!(
        r#"{{"values": [[{index}, {index}, 0, 6, 4, "cpu"]], "shapes": [[2, 3]], "types": ["Tensor(float)"]}}"#
    );
    format!(
        r#"{{"id": {}, "name": "{name}", "ctrl_deps": 1, "inputs": {tensor}, "outputs": {tensor}, "attrs": [{{"name": "tid", "value": 1}}, {{"name": "op_schema", "value": "aten::f(Tensor self) -> Tensor"}}]}}"#,
        index + 2
    )
}

pub fn kineto(events: &[String]) -> String {
    format!(
        "{{\"schemaVersion\": 1, \"traceEvents\": [\n{}\n], \"distributedInfo\": {{\"rank\": 3}}}}",
        events.join(",\n")
    )
}

pub fn execution_trace(nodes: &[String]) -> String {
    format!(
        "{{\"schema\": \"1.1.0\", \"pid\": 7, \"nodes\": [\n{}\n], \"finish_ts\": 1}}",
        nodes.join(",\n")
    )
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}
