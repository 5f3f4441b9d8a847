//! The plan cache.

use std::num::NonZeroUsize;

use dltop_runtime::{Mechanism, Result, Tensor, Window, set_plan_capacity, set_threads, threads};

use crate::{growth, only, random};

fn channels_last(shape: [usize; 4]) -> Result<Tensor> {
    random(&[shape[0], shape[2], shape[3], shape[1]]).permute(&[0, 3, 1, 2])
}

#[test]
fn each_part_of_a_signature_has_a_plan_of_its_own() -> Result<()> {
    let _turn = only(&[Mechanism::Plans]);
    let (x, moved, filters) =
        (random(&[2, 3, 7, 7]), channels_last([2, 3, 7, 7])?, random(&[5, 3, 2, 2]));
    let (each, cores) = (Tensor::ones(&[3])?, NonZeroUsize::new(threads()).unwrap());
    let calls: [&dyn Fn() -> Result<Tensor>; 12] = [
        &|| x.softmax(),
        &|| x.softmax_along(1),
        &|| x.log_softmax(),
        &|| moved.softmax(),
        &|| x.narrow(0, 0, 1)?.softmax(),
        &|| {
            set_threads(cores.saturating_add(1));
            x.softmax().inspect(|_| set_threads(cores))
        },
        &|| Ok(x.batch_norm(&each, &each, 0.1)?.0),
        &|| x.batch_norm_by(&each, &each, &each, &each, 0.1),
        &|| x.conv2d(&filters, None, Window::default()),
        &|| x.conv2d(&filters, None, Window::default().padding(1)),
        &|| x.matmul(&x),
        &|| x.matmul(&moved),
    ];
    for (position, call) in calls.iter().enumerate() {
        assert_eq!(growth!(plans_built; [call()?, call()?, call()?]), [1], "call {position}");
    }
    Mechanism::Plans.set(false);
    assert_eq!(growth!(plans_built, plan_hits; [calls[0]()?, calls[0]()?]), [2, 0]);
    Ok(())
}

#[test]
fn the_least_recently_used_plan_goes_first() -> Result<()> {
    let _turn = only(&[Mechanism::Plans]);
    set_plan_capacity(NonZeroUsize::new(2).unwrap());
    let built = [51, 52, 51, 53, 51, 52]
        .map(|length| growth!(plans_built; random(&[length]).softmax().unwrap())[0]);
    set_plan_capacity(NonZeroUsize::new(256).unwrap());
    assert_eq!(built, [1, 1, 0, 1, 0, 1]);
    Ok(())
}

#[test]
fn large_index_tables_push_the_oldest_out_long_before_the_capacity() {
    let _turn = only(&[Mechanism::Plans]);
    // Each table takes about 100 MiB. With no image, nothing else takes time.
    let window = Window::default().stride(1).padding(5);
    let pool = |width| Tensor::zeros(&[0, 1, 330, width])?.max_pool2d([11, 11], window);
    let built =
        [330, 331, 330, 332, 330, 331].map(|width| growth!(plans_built; pool(width).unwrap())[0]);
    assert_eq!(built, [1, 1, 0, 1, 0, 1]);
}

#[test]
fn results_keep_their_input_s_layout() -> Result<()> {
    let _turn = only(&Mechanism::ALL);
    let (x, each) = (channels_last([2, 4, 6, 5])?, Tensor::ones(&[4])?);
    let results = [
        x.softmax_along(1)?,
        x.batch_norm(&each, &each, 0.1)?.0,
        x.conv2d(&random(&[4, 4, 3, 3]), Some(&each), Window::default().padding(1))?,
        x.max_pool2d([3, 3], Window::default().stride(1).padding(1))?,
        x.add(&x)?.relu()?,
    ];
    results.iter().for_each(|result| assert_eq!(result.strides(), x.strides()));
    Ok(())
}
