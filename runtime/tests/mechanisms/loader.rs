//! Resources, and the loader with threads.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use dltop_runtime::data::{Dataset, Failure, Loader, Recipe, Resource};
use dltop_runtime::{Generator, Mechanism, Result, Tensor};
use serde::Serialize;

use crate::{growth, only};

#[derive(Clone, Copy, Serialize)]
enum Table {
    Of(i64),
    Missing,
    Panicking,
    Circular,
}

impl Recipe for Table {
    type Loaded = i64;

    fn name(&self) -> String {
        "the table".to_owned()
    }

    fn load(&self) -> Result<i64, Failure> {
        match self {
            Self::Of(number) => Ok(*number),
            Self::Missing => Err("it is missing".into()),
            Self::Panicking => panic!("oh no"),
            Self::Circular => Ok(*Resource::new(*self).get()?),
        }
    }
}

/// Sample `i` is `i` plus the table's number, and a random number.
fn loader(table: Table, count: i64) -> Result<Loader<impl Dataset<Item = Vec<Tensor>>>> {
    let table = Resource::new(table);
    let transform = move |index: i64, generator: &mut Generator| -> Result<_, Failure> {
        Ok(vec![Tensor::scalar(index + table.get()?)?, generator.indices(&[1], 1 << 40)?])
    };
    Loader::new((0..count).collect::<Vec<_>>().map(transform), 4)
}

#[test]
fn a_resource_loads_at_its_first_use_and_once() -> Result<()> {
    let _turn = only(&[Mechanism::WarmUp]);
    let resources = [(); 4].map(|()| Resource::new(Table::Of(1)));
    assert!(!resources[0].is_loaded());
    let start = &Barrier::new(resources.len());
    let all_at_once = || {
        thread::scope(|scope| {
            for resource in &resources {
                scope.spawn(move || assert_eq!((start.wait(), *resource.get().unwrap()).1, 1));
            }
        });
    };
    assert_eq!(growth!(loads, loads_shared; all_at_once()), [1, 3]);
    assert_eq!(Resource::new(Table::Of(2)).get()?, &2);

    Mechanism::WarmUp.set(false);
    assert_eq!(growth!(loads; [(); 3].map(|()| Resource::new(Table::Of(1)))), [3]);
    Ok(())
}

#[test]
fn a_failed_warm_up_is_an_error_in_every_batch() -> Result<()> {
    for mechanisms in [&[Mechanism::WarmUp][..], &[]] {
        let _turn = only(mechanisms);
        for (table, problem) in [
            (Table::Missing, "cannot load the table: it is missing"),
            (Table::Panicking, "cannot load the table: it panicked: oh no"),
            (Table::Circular, "its load needs the resource itself"),
        ] {
            let mut loader = loader(table, 12)?.threads(3)?;
            let errors: Vec<_> =
                loader.epoch().map(|batch| batch.unwrap_err().to_string()).collect();
            assert!(
                errors.len() == 3 && errors.iter().all(|it| it.ends_with(problem)),
                "{errors:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn workers_change_neither_the_batches_nor_their_order() -> Result<()> {
    let _turn = only(&Mechanism::ALL);
    let epochs = |workers| {
        let mut loader = loader(Table::Of(100), 30)?.shuffled().seed(5).threads(workers)?;
        // The first epoch is left early.
        let mut read = |batches| -> Result<Vec<[Vec<i64>; 2]>> {
            let both = |batch: Vec<Tensor>| Ok([batch[0].to_vec()?, batch[1].to_vec()?]);
            loader.epoch().take(batches).map(|batch| both(batch?)).collect()
        };
        Ok::<_, dltop_runtime::Error>([read(1)?, read(99)?, read(99)?])
    };
    let alone = epochs(0)?;
    assert_eq!(alone, epochs(3)?);
    assert_ne!(alone[1], alone[2]);
    let mut samples: Vec<_> = alone[1].iter().flat_map(|[samples, _]| samples.clone()).collect();
    samples.sort_unstable();
    assert_eq!(samples, (100..130).collect::<Vec<_>>());
    Ok(())
}

/// One of two resources, each of which needs the other once both are being loaded.
#[derive(Serialize)]
struct Mutual(bool);

impl Recipe for Mutual {
    type Loaded = ();

    fn name(&self) -> String {
        "one of two".to_owned()
    }

    fn load(&self) -> Result<(), Failure> {
        static BEGUN: AtomicUsize = AtomicUsize::new(0);
        BEGUN.fetch_add(1, SeqCst);
        while BEGUN.load(SeqCst) < 2 {
            thread::yield_now();
        }
        Resource::new(Self(!self.0)).get()?;
        Ok(())
    }
}

#[test]
fn loads_that_need_each_other_on_two_threads_fail_and_do_not_hang() {
    let _turn = only(&[Mechanism::WarmUp]);
    let threads = [true, false]
        .map(|which| thread::spawn(move || Resource::new(Mutual(which)).get().copied()));
    for thread in threads {
        assert!(
            thread.join().unwrap().unwrap_err().to_string().contains("needs the resource itself")
        );
    }
}
