//! The frequent records, which are encoded by hand, must read back through `serde`.

use dltop_trace::format::{Batch, read_records};
use dltop_trace::{
    Alloc, Free, InnerOp, Input, LayoutId, NameId, Op, OpFlags, OpId, Output, Range, Record,
    Scalar, Scalars, StackId, TensorFlags, ThreadId, Timestamp, ValueId,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_kind_reads_back(
        // Numbers of every length.
        numbers in prop::collection::vec((any::<u64>(), 0..64_u32), 101),
        operands in 0..20_usize,
    ) {
        let mut numbers = numbers.iter().map(|(bits, shift)| bits >> shift).cycle();
        let mut n = || numbers.next().unwrap();
        let (mut batch, mut written) = (Batch::default(), Vec::<Record>::new());
        for _ in 0..3 {
            let (name, thread) = (NameId(n() as u32), ThreadId(n() as u32));
            let op = Op {
                id: OpId(n()),
                name,
                thread,
                stack: (n() % 2 == 0).then(|| StackId(n() as u32)),
                scope: (n() % 2 == 0).then(|| NameId(n() as u32)),
                phase: (n() as u8).into(),
                flags: OpFlags::from_bits_retain(n() as u32),
                value: ValueId(n()),
                forward: (n() % 2 == 0).then(|| OpId(n())),
                inputs: (0..operands).map(|_| Input {
                    producer: OpId(n()),
                    output: n() as u32,
                    value: ValueId(n()),
                    layout: LayoutId(n() as u32),
                    offset: n(),
                    flags: TensorFlags::from_bits_retain(n() as u8),
                }).collect(),
                outputs: (0..operands / 2).map(|_| Output {
                    layout: LayoutId(n() as u32),
                    flags: TensorFlags::from_bits_retain(n() as u8),
                }).collect(),
                start: Timestamp(n()),
                duration_ns: n(),
            };
            let (start, duration_ns, heap) = (Timestamp(n()), n(), (n() as u8 % 9).into());
            let inner = InnerOp { name, thread, depth: n() as u16, start, duration_ns };
            let range = Range { name, thread, kind: (n() as u8 % 7).into(), start, duration_ns };
            let alloc = Alloc { thread, block: n(), bytes: n(), from: heap, time: Timestamp(n()) };
            let free = Free { thread, block: n(), bytes: n(), to: heap, time: Timestamp(n()) };
            let values = (0..operands).map(|_| (n() as u8, match n() % 3 {
                0 => Scalar::Bool(n() % 2 == 0),
                1 => Scalar::Int(n().wrapping_sub(n()) as i64),
                _ => Scalar::Float(n() as f64 / 3.0),
            }));
            let scalars = Scalars { thread, values: values.collect() };

            for record in [op.into(), inner.into(), range.into(), alloc.into(), free.into()] {
                batch.push_ref(&record);
                written.push(record);
            }
            batch.push_scalars(thread, &scalars.values);
            written.push(scalars.into());
        }
        let mut read = Vec::new();
        read_records(batch.bytes(), |record| read.push(record.clone()));
        prop_assert_eq!(read, written);
    }
}
