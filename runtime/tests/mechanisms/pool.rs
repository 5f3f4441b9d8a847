//! The workspace pool.

use dltop_runtime::{
    AdamW, Generator, Mechanism, Module, Optimizer, Result, Tensor, TransformerLayer, end_step,
    set_pool_limit, statistics,
};

use crate::{growth, only, random};

#[test]
fn a_steady_step_takes_no_memory_from_the_system() -> Result<()> {
    let _turn = only(&Mechanism::ALL);
    let mut layer = TransformerLayer::new(32, 2, 64, &mut Generator::new(0))?;
    let mut optimizer = AdamW::new(1e-3);
    let mut step = |_| {
        let loss = layer.forward(&random(&[4, 16, 32]), true)?.square()?.mean()?;
        optimizer.step(layer.parameters(), &loss.backward()?).inspect(|()| end_step())
    };
    (0..3).try_for_each(&mut step)?;
    let [allocations, reuses] = growth!(allocations, pool_reuses; (0..40).try_for_each(step)?);
    assert!(allocations == 0 && reuses > 1000, "{allocations}, {reuses}");
    Ok(())
}

#[test]
fn a_batched_inverse_takes_one_workspace() -> Result<()> {
    let _turn = only(&[]);
    let matrices = (random(&[500, 9, 9]) + (Tensor::eye(9)? * 10.0))?;
    assert_eq!(growth!(allocations; matrices.inverse()?), [2]);
    Ok(())
}

#[test]
fn it_keeps_to_its_limit_and_gives_back_what_stays_unused() {
    let _turn = only(&[Mechanism::Pool]);
    set_pool_limit(3 << 12);
    drop([(); 5].map(|()| random(&[1024])));
    set_pool_limit(1 << 30);
    assert_eq!(statistics().pool_bytes, 3 << 12);
    for _ in 0..32 {
        drop(random(&[1024]));
        end_step();
    }
    assert_eq!(statistics().pool_bytes, 1 << 12);
    Mechanism::Pool.set(false);
    assert_eq!(statistics().pool_bytes, 0);
}
