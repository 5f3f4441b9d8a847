//! The loader with worker processes, each of which runs this `main` again.

use std::collections::BTreeSet;
use std::{env, process};

use dltop_runtime::data::{self, Dataset, Failure, Loader, Mapped, Recipe, Resource, Transform};
use dltop_runtime::{Generator, Mechanism, Result, Tensor, statistics};
use serde::{Deserialize, Serialize};

/// Loads the id of the process that loads it.
#[derive(Serialize, Deserialize)]
enum Owner {
    Used,
    Unused,
    Failing,
    Fatal,
}

impl Recipe for Owner {
    type Loaded = u32;

    fn name(&self) -> String {
        "the owner".to_owned()
    }

    fn load(&self) -> Result<u32, Failure> {
        match self {
            Self::Used | Self::Unused => Ok(process::id()),
            Self::Failing => Err("it is missing".into()),
            Self::Fatal => process::exit(7),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Stamp {
    used: Resource<Owner>,
    unused: Resource<Owner>,
}

impl<Item: Into<i64>> Transform<Item> for Stamp {
    type Output = Vec<Tensor>;

    fn apply(&self, item: Item, _: &mut Generator) -> Result<Vec<Tensor>, Failure> {
        let facts = [item.into(), (*self.used.get()?).into(), statistics().loads as i64];
        Ok(facts.into_iter().map(Tensor::scalar).collect::<Result<_>>()?)
    }
}

fn dataset<Item: From<u8> + Into<i64> + Clone + Send + Sync + 'static>(
    owner: Owner,
) -> Mapped<Vec<Item>, Stamp> {
    let stamp = Stamp { used: Resource::new(owner), unused: Resource::new(Owner::Unused) };
    (0..10).map(Item::from).collect::<Vec<_>>().map(stamp)
}

fn main() -> Result<()> {
    data::serve::<Mapped<Vec<i64>, Stamp>>();
    if env::args().any(|argument| argument == "--list") {
        return Ok(());
    }
    Mechanism::WarmUp.set(true);
    a_type_that_is_not_served_is_an_error()?;
    each_worker_loads_what_it_uses_once_and_the_parent_nothing()?;
    a_failed_warm_up_or_a_dead_worker_is_an_error()
}

fn a_type_that_is_not_served_is_an_error() -> Result<()> {
    let error = Loader::new(dataset::<u8>(Owner::Used), 2)?
        .processes(1)?
        .epoch()
        .next()
        .unwrap()
        .unwrap_err();
    assert!(error.problem().starts_with("the program must call data::serve::<"), "{error}");
    Ok(())
}

fn each_worker_loads_what_it_uses_once_and_the_parent_nothing() -> Result<()> {
    let mut loader = Loader::new(dataset::<i64>(Owner::Used), 2)?.processes(2)?;
    let mut owners = BTreeSet::new();
    for _ in 0..2 {
        let batches = loader.epoch().collect::<Result<Vec<_>>>()?;
        let column = |at: usize| {
            Tensor::concat(&batches.iter().map(|it| &it[at]).collect::<Vec<_>>(), 0)?
                .to_vec::<i64>()
        };
        assert_eq!(column(0)?, (0..10).collect::<Vec<_>>());
        assert_eq!(column(2)?, [1; 10]);
        owners.extend(column(1)?);
    }
    assert!(owners.len() == 2 && !owners.contains(&process::id().into()), "{owners:?}");
    assert_eq!(statistics().loads, 0);
    Ok(())
}

fn a_failed_warm_up_or_a_dead_worker_is_an_error() -> Result<()> {
    for (owner, problem) in [
        (Owner::Failing, "cannot load the owner: it is missing"),
        (Owner::Fatal, "has ended: exit status: 7"),
    ] {
        let mut loader = Loader::new(dataset::<i64>(owner), 2)?.processes(2)?;
        let errors: Vec<_> = loader.epoch().map(|batch| batch.unwrap_err().to_string()).collect();
        assert!(errors.len() == 5 && errors.iter().all(|it| it.ends_with(problem)), "{errors:?}");
    }
    Ok(())
}
