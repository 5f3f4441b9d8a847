//! The operation cache.

use std::thread;

use dltop_runtime::{Generator, Mechanism, Result, Tensor, end_step, set_cache_budget, statistics};

use crate::{growth, only, random};

#[test]
fn equal_constants_and_indices_share_prefixes_and_equal_parameters_do_not() -> Result<()> {
    let _turn = only(&[Mechanism::Cache]);
    let table = random(&[9, 4]);
    let replay = |tokens: &[i64]| {
        tokens.iter().try_fold(Tensor::zeros(&[4])?, |state, &token| {
            state + table.embedding(&Tensor::scalar(token)?)
        })
    };
    (0..2).try_for_each(|_| replay(&[1, 2, 3]).map(drop))?;
    assert_eq!(growth!(cache_hits, cache_misses; replay(&[1, 2, 3, 4])?), [7, 2]);

    let start = Tensor::ones(&[4])?;
    let parameters = (0..4).map(|_| start.trainable()).collect::<Result<Vec<_>>>()?;
    assert_eq!(growth!(cache_hits; parameters.iter().try_for_each(|it| it.exp().map(drop))?), [0]);
    Ok(())
}

#[test]
fn writes_invalidate_and_random_ops_never_hit() -> Result<()> {
    let _turn = only(&[Mechanism::Cache]);
    let mut x = Tensor::ones(&[4])?;
    for expected in [4.0, 8.0, 12.0] {
        (0..3).for_each(|_| assert_eq!(x.sum().unwrap().item().unwrap(), expected));
        x.add_assign(1.0)?;
    }
    let draw = |_| Generator::new(1).bernoulli(&[4], 0.5)?.sum().map(drop);
    assert_eq!(growth!(cache_hits; (0..5).try_for_each(draw)?), [0]);
    Ok(())
}

#[test]
fn a_hit_runs_backward_once() -> Result<()> {
    let _turn = only(&[Mechanism::Cache, Mechanism::Plans]);
    let (x, weight) = (random(&[4, 4]), random(&[4, 4]).trainable()?);
    let step = || {
        let uses = (0..10).map(|_| x.matmul(&weight)).collect::<Result<Vec<_>>>()?;
        Tensor::stack(&uses, 0)?.sum()?.backward().inspect(|_| end_step())
    };
    step()?;
    // Each product that runs asks for a plan: one forward, and one backward.
    assert_eq!(growth!(plan_hits, plans_built; step()?), [2, 0]);
    assert_eq!(statistics().cache_bytes, 0, "no graph outlives its step");
    Ok(())
}

#[test]
fn threads_share_results() -> Result<()> {
    let _turn = only(&[Mechanism::Cache]);
    let x = random(&[64]);
    let work = || x.exp().unwrap();
    drop([work(), work()]);
    let together = || thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(growth!(cache_hits, cache_misses; together()), [4, 0]);
    Ok(())
}

#[test]
fn only_a_line_that_goes_on_repeating_is_held() -> Result<()> {
    let _turn = only(&[Mechanism::Cache]);
    let held_after = |repeats| {
        let x = random(&[256]);
        (0..repeats).for_each(|_| drop(x.tanh().unwrap()));
        let held = statistics().cache_bytes;
        (0..2).for_each(|_| end_step());
        held
    };
    assert_eq!([1, 1, 2, 1, 1].map(held_after), [0, 0, 1024, 1024, 0]);
    Ok(())
}

#[test]
fn past_its_budget_it_keeps_what_saves_most_work() -> Result<()> {
    let _turn = only(&[Mechanism::Cache]);
    set_cache_budget(8 << 12);
    let x = random(&[32, 32]);
    let costly = || x.matmul(&x);
    drop([costly()?, costly()?]);
    let [evictions] = growth!(cache_evictions; for term in (0..100).map(|at| (at / 2) as f32) {
        x.add(term)?;
        assert!(statistics().cache_bytes <= 8 << 12);
    });
    let hits = growth!(cache_hits; costly()?);
    set_cache_budget(256 << 20);
    assert!(evictions > 40, "{evictions}");
    assert_eq!(hits, [1]);
    Ok(())
}

#[test]
fn graphs_that_only_the_cache_holds_keep_to_its_budget() -> Result<()> {
    let _turn = only(&[Mechanism::Cache]);
    let (weights, mut generator) = (random(&[256]).trainable()?, Generator::new(0));
    set_cache_budget(1 << 20);
    let [grown] = growth!(live_bytes; for _ in 0..64 {
        let hidden = generator.uniform(&[256, 256], 0.0, 1.0)?.mul(&weights)?;
        hidden.mean()?.item()?;
        hidden.mean()?.backward()?;
    });
    set_cache_budget(256 << 20);
    assert!(grown < 2 << 20, "{grown} bytes of the 16 MiB that the graphs saved are alive");
    Ok(())
}
