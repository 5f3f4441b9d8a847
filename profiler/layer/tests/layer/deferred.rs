//! Deferred work is recorded at its own lines, in the order of the calls, with its own time.

use dltop_runtime::{Generator, Mechanism, Result, end_step};
use dltop_trace::{NameId, OpFlags, Record};

use crate::watch;

const FIRST_LINE: u32 = line!() + 2;
fn work() -> Result<()> {
    let x = Generator::new(0).uniform(&[4096], 0.0, 1.0)?;
    let sum = x.add(1.0)?;
    let chain = sum.tanh()?;
    x.max()?;
    chain.sum()?.to_vec::<f32>()?;
    end_step();
    sum.argmax()?;
    x.exp().map(drop)
}

#[test]
fn a_pass_is_charged_to_the_ops_that_it_ran() {
    let Some((_, records)) = watch(|| {
        dltop_layer::init();
        Mechanism::Fusion.set(true);
        work().unwrap();
    }) else {
        return;
    };
    let name = |id: NameId| {
        records.iter().find_map(|record| match record {
            Record::Name(name) if name.id == id => Some(&*name.text),
            _ => None,
        })
    };
    let line = |stack| {
        records.iter().find_map(|record| match record {
            Record::Frame(frame) if Some(frame.id) == stack => Some(frame.location.line),
            _ => None,
        })
    };
    let (mut story, mut ops, mut blocks) = (Vec::new(), Vec::new(), 0);
    for record in &records {
        match record {
            Record::Alloc(_) => blocks += 1,
            Record::Op(op) if !op.flags.contains(OpFlags::VIEW) => {
                let (line, blocks) =
                    (line(op.stack).unwrap() - FIRST_LINE, std::mem::take(&mut blocks));
                story.push((
                    name(op.name).unwrap(),
                    line,
                    op.flags.contains(OpFlags::FUSED),
                    blocks,
                ));
                ops.push(op);
            }
            Record::Escape(escape) => assert_eq!(escape.producer, ops[5].id),
            _ => {}
        }
    }
    let expected = [
        ("uniform", 0, false, 1),
        ("add", 1, true, 0),
        ("tanh", 2, false, 1),
        ("max_along", 3, false, 0),
        ("gather", 3, false, 0),
        ("sum", 4, false, 0),
        ("deferred_pass", 1, false, 1),
        ("argmax", 6, false, 0),
        // It never ran, and was still waiting when the program ended.
        ("exp", 7, true, 0),
    ];
    assert_eq!(story, expected);
    assert!(ops[4].start < ops[1].start && ops[1].start < ops[2].start, "the pass came later");
}
