//! Known values, edge cases and writes.

use dltop_runtime::{AdamW, DType, Generator, Optimizer, Result, Sgd, Tensor, no_grad};

fn indices(values: &[i64], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

#[test]
fn values_are_the_known_ones() -> Result<()> {
    let array = ndarray::array![[1.0_f32, 2.0], [3.0, 4.0]];
    let x = Tensor::from_ndarray(&array)?;
    assert_eq!(
        x.matmul(&x.transpose(0, 1)?)?.to_ndarray::<f32>()?,
        array.dot(&array.t()).into_dyn()
    );
    let bias = Tensor::from_slice(&[10.0_f32, 20.0], &[2])?;
    assert_eq!(x.linear(&x, &bias)?.to_vec::<f32>()?, [17.0, 30.0, 25.0, 42.0]);
    assert_eq!(x.sub(&bias)?.argmax()?.to_vec::<i64>()?, [0, 0]);
    let loss = Tensor::zeros(&[1, 4])?.cross_entropy(&indices(&[2], &[1]))?;
    assert!((loss.item()? - 4.0_f32.ln()).abs() < 1e-6);
    assert_eq!(
        Tensor::zeros(&[2, 0])?.matmul(&Tensor::zeros(&[0, 1])?)?.to_vec::<f32>()?,
        [0.0; 2]
    );
    Ok(())
}

#[test]
fn an_error_names_the_op_the_shapes_and_the_line() -> Result<()> {
    let x = Tensor::zeros(&[2, 3])?;
    let (line, error) = (line!(), x.matmul(&x).unwrap_err());
    let expected = "`matmul` of [2, 3] and [2, 3]: the inner lengths 3 and 2 differ";
    assert_eq!(error.to_string(), format!("{}:{line}: {expected}", file!()));
    let error =
        x.embedding(&indices(&[-1], &[1])).and_then(|rows| rows.to_vec::<f32>()).unwrap_err();
    assert!(error.to_string().ends_with("index -1 is not in 0..2"), "{error}");
    assert_eq!(Tensor::zeros(&[usize::MAX, 2]).unwrap_err().caller().file(), file!());
    Ok(())
}

#[test]
fn an_update_leaves_other_handles_and_cached_results_behind() -> Result<()> {
    let mut weight = Tensor::full(&[1], 3.0)?.trainable()?;
    let before = weight.clone();
    let mut optimizer = Sgd::new(0.25);
    for expected in [9.0, 2.25, 0.5625] {
        for _ in 0..3 {
            assert_eq!(no_grad(|| weight.mul(&weight))?.item()?, expected);
        }
        let gradients = weight.mul(&weight)?.backward()?;
        optimizer.step([&mut weight], &gradients)?;
    }
    assert_eq!(before.item()?, 3.0);
    Ok(())
}

#[test]
fn adamw_first_moves_by_its_rate_and_its_decay() -> Result<()> {
    let mut weight = Tensor::full(&[1], 2.0)?.trainable()?;
    let gradients = weight.scale(50.0)?.backward()?;
    AdamW::new(0.1).step([&mut weight], &gradients)?;
    assert!((weight.item()? - (2.0 * 0.999 - 0.1)).abs() < 1e-5);
    Ok(())
}

#[test]
fn a_graph_deeper_than_the_stack_is_differentiated_and_dropped() -> Result<()> {
    let weight = Tensor::full(&[1], 1.0)?.trainable()?;
    let chain = (0..100_000).try_fold(weight.clone(), |value, _| value.scale(1.0))?;
    assert_eq!(chain.backward()?.get(&weight).unwrap().item()?, 1.0);
    Ok(())
}

#[test]
fn empty_tensors_pass_through_ops_and_their_gradients() -> Result<()> {
    let (empty, vector) = (Tensor::zeros(&[0, 3])?.trainable()?, Tensor::ones(&[3])?.trainable()?);
    let images = empty.reshape(&[0, 3, 4, 4])?;
    let filters = Tensor::ones(&[2, 3, 2, 2])?.trainable()?;
    let results = [
        empty.add(&vector)?.tanh()?,
        empty.softmax()?,
        empty.softmax_along(0)?,
        empty.layer_norm(&vector, &vector, 1e-5)?,
        empty.batch_norm_by(&vector, &vector, &vector, &vector, 1e-5)?,
        empty.matmul(&vector)?,
        empty.transpose(0, 1)?.matmul(&empty)?,
        empty.attention(&vector.unsqueeze(0)?, &vector.unsqueeze(0)?, true)?,
        empty.reshape(&[0, 3, 3])?.inverse()?,
        empty.top_k(2, 1)?.0,
        empty.sum_along(0)?,
        images.conv2d(&filters, None, Default::default())?,
        images.max_pool2d([2, 2], Default::default())?,
        vector.narrow(0, 3, 0)?,
        vector.index_select(0, &indices(&[], &[0]))?,
        Tensor::concat(&[&empty, &empty], 1)?,
    ];
    for result in results {
        let total = result.sum()?;
        assert_eq!(total.item()?, 0.0, "{result:?}");
        let gradients = total.backward()?;
        for gradient in [&empty, &vector, &filters].into_iter().filter_map(|it| gradients.get(it)) {
            assert!(gradient.to_vec::<f32>()?.iter().all(|&slope| slope == 0.0), "{result:?}");
        }
    }
    Ok(())
}

#[test]
fn functions_are_accurate_over_their_whole_range() -> Result<()> {
    let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 88.7, 1e-42];
    let magnitudes = (0..f32::INFINITY.to_bits()).step_by(20_011).map(f32::from_bits);
    let inputs: Vec<f32> = magnitudes.flat_map(|it| [it, -it]).chain(special).collect();
    let x = Tensor::from_slice(&inputs, &[inputs.len()])?;
    type Exact = fn(f64) -> f64;
    let functions: [(Tensor, Exact); 4] = [
        (x.exp()?, f64::exp),
        (x.log()?, f64::ln),
        (x.tanh()?, f64::tanh),
        (x.sigmoid()?, |x| 1.0 / (1.0 + (-x).exp())),
    ];
    for (results, exact) in functions {
        for (&input, found) in inputs.iter().zip(results.to_vec::<f32>()?) {
            let expected = exact(input.into()) as f32;
            let is_close = (found - expected).abs() <= 5e-7 * expected.abs() + f32::MIN_POSITIVE;
            let is_same = found == expected || found.is_nan() && expected.is_nan();
            assert!(
                is_same || is_close && expected.is_finite(),
                "at {input}: {found} != {expected}"
            );
        }
    }
    Ok(())
}

#[test]
fn nan_is_never_lost() -> Result<()> {
    let x = Tensor::from_slice(&[1.0, f32::NAN, -1.0, 3.0], &[1, 1, 2, 2])?;
    let (row, other) = (x.flatten_from(0)?, x.full_like(2.0)?);
    let results = [
        x.relu(),
        x.gelu(),
        x.clamp(0.0, 1.0),
        x.maximum(&other),
        other.minimum(&x),
        x.max(),
        x.min(),
        row.softmax()?.narrow(0, 0, 1),
        row.cross_entropy(&indices(&[0], &[])),
        x.max_pool2d([2, 2], Default::default()),
        x.inverse(),
    ];
    for (case, result) in results.into_iter().enumerate() {
        assert!(result?.sum()?.item()?.is_nan(), "case {case}");
    }
    Ok(())
}

#[test]
fn a_write_changes_no_other_tensor() -> Result<()> {
    let mut x = Tensor::arange(6)?.to_dtype(DType::F32)?.reshape(&[2, 3])?;
    let (clone, mut view, doubled) = (x.clone(), x.transpose(0, 1)?, x.mul(2.0)?);
    x.assign_at(1, 1, &Tensor::full(&[1, 2], 9.0)?)?;
    x.add_assign(&clone)?;
    x.mul_assign(0.5)?;
    view.sub_assign(1.0)?;
    assert_eq!(x.to_vec::<f32>()?, [0.0, 5.0, 5.5, 3.0, 6.5, 7.0]);
    assert_eq!(view.to_vec::<f32>()?, [-1.0, 2.0, 0.0, 3.0, 1.0, 4.0]);
    assert_eq!(clone.to_vec::<f32>()?, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(doubled.sum()?.item()?, 30.0);
    Ok(())
}

#[test]
fn a_tied_weight_is_updated_once() -> Result<()> {
    let mut weight = Tensor::full(&[1], 3.0)?.trainable()?;
    let mut tied = weight.clone();
    let gradients = weight.mul(&tied)?.backward()?;
    let mut optimizer = Sgd::new(0.25);
    optimizer.momentum = 0.5;
    optimizer.step([&mut weight, &mut tied], &gradients)?;
    assert_eq!([weight.item()?, tied.item()?], [1.5, 1.5]);
    Ok(())
}

#[test]
fn dropout_follows_its_seed_and_keeps_the_mean() -> Result<()> {
    let x = Tensor::ones(&[20_000])?.trainable()?;
    let mut generator = Generator::new(4);
    let dropped = x.dropout(0.25, &mut generator)?;
    let values = dropped.to_vec::<f32>()?;
    assert_eq!(values, x.dropout(0.25, &mut Generator::new(4))?.to_vec::<f32>()?);
    assert_ne!(values, x.dropout(0.25, &mut generator)?.to_vec::<f32>()?);
    assert!(values.iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
    assert!((dropped.mean()?.item()? - 1.0).abs() < 0.02);
    assert_eq!(dropped.sum()?.backward()?.get(&x).unwrap().to_vec::<f32>()?, values);
    assert_eq!(x.dropout(1.0, &mut generator)?.sum()?.item()?, 0.0);
    Ok(())
}

#[test]
fn an_op_with_nothing_to_do_records_no_gradient_under_no_grad() -> Result<()> {
    let x = Tensor::ones(&[2])?.trainable()?;
    let idle = || {
        [
            x.reshape(&[2]),
            x.contiguous(),
            x.sum_to(&[2]),
            x.to_dtype(DType::F32),
            x.dropout(0.0, &mut Generator::new(0)),
        ]
    };
    assert_eq!(idle().map(|result| result.unwrap().requires_grad()), [true; 5]);
    assert_eq!(no_grad(idle).map(|result| result.unwrap().requires_grad()), [false; 5]);
    Ok(())
}

#[test]
fn long_sums_along_a_leading_axis_keep_their_precision() -> Result<()> {
    let means = Tensor::full(&[1_000_000, 2], 0.1_f32)?.mean_along(0)?.to_vec::<f32>()?;
    assert!(means.iter().all(|mean| (mean - 0.1).abs() < 1e-5), "{means:?}");
    let means = Tensor::full(&[64, 65536, 2], 0.1_f32)?.mean_along(1)?.to_vec::<f32>()?;
    assert!(means.iter().all(|mean| (mean - 0.1).abs() < 1e-5), "{means:?}");
    Ok(())
}

#[test]
fn layer_norm_keeps_its_gradients_over_many_rows_and_huge_values() -> Result<()> {
    let (weight, bias) = (Tensor::ones(&[3])?, Tensor::zeros(&[3])?.trainable()?);
    let rows = Tensor::ones(&[400_000, 3])?.layer_norm(&weight, &bias, 1e-5)?;
    let slopes = rows.mul(0.1)?.sum()?.backward()?.get(&bias).unwrap().to_vec::<f32>()?;
    assert!(slopes.iter().all(|slope| (slope - 40_000.0).abs() < 1.0), "{slopes:?}");

    let huge = Tensor::full(&[1, 3], 2.0_f32.powi(123))?.trainable()?;
    let gradients = huge.layer_norm(&weight, &bias, 1e-5)?.sum()?.backward()?;
    assert_eq!(gradients.get(&huge).unwrap().to_vec::<f32>()?, [0.0; 3]);
    Ok(())
}

#[test]
fn tanh_saturates_at_one_and_then_has_no_slope() -> Result<()> {
    let x = Tensor::from_slice(&[10.0, -20.0, f32::INFINITY], &[3])?.trainable()?;
    assert_eq!(x.tanh()?.to_vec::<f32>()?, [1.0, -1.0, 1.0]);
    assert_eq!(x.tanh()?.sum()?.backward()?.get(&x).unwrap().to_vec::<f32>()?, [0.0; 3]);
    Ok(())
}

#[test]
fn a_convolution_with_no_filters_gives_large_images_no_gradient() -> Result<()> {
    let images = Tensor::ones(&[1, 3, 128, 128])?.trainable()?;
    let result = images.conv2d(&Tensor::ones(&[0, 3, 3, 3])?, None, Default::default())?;
    let gradients = result.sum()?.backward()?;
    assert_eq!(gradients.get(&images).unwrap().abs()?.sum()?.item()?, 0.0);
    Ok(())
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_spoils_no_gradient() -> Result<()> {
    let x = Tensor::ones(&[2, 2])?.trainable()?;
    let result =
        x.masked_attention(&x, &x, &Tensor::from_slice(&[true, true, false, false], &[2, 2])?)?;
    assert_eq!(result.to_vec::<f32>()?, [1.0, 1.0, 0.0, 0.0]);
    assert_eq!(result.sum()?.backward()?.get(&x).unwrap().to_vec::<f32>()?, [0.5; 4]);
    Ok(())
}

#[test]
fn clones_of_a_parameter_that_have_parted_are_refused_and_left_as_they_are() -> Result<()> {
    let mut first = Tensor::ones(&[1])?.trainable()?;
    let mut second = first.clone();
    no_grad(|| second.assign(&Tensor::full(&[1], 100.0_f32)?))?;
    let gradients = first.sum()?.backward()?;
    let refusal = Sgd::new(0.1).step([&mut first, &mut second], &gradients).unwrap_err();
    assert!(refusal.to_string().contains("clones of one parameter"), "{refusal}");
    assert_eq!([first.item()?, second.item()?], [1.0, 100.0]);
    Ok(())
}

/// Kernels take several registers at a time, then one, then a part of one.
#[test]
fn a_functions_bits_do_not_depend_on_the_place_in_the_tensor() -> Result<()> {
    let values: Vec<f32> = (0..77).map(|at| (at as f32 - 30.0) / 7.0).collect();
    for function in [Tensor::exp, Tensor::log, Tensor::tanh, Tensor::sigmoid, Tensor::gelu] {
        let whole = function(&Tensor::from_slice(&values, &[values.len()])?)?.to_vec::<f32>()?;
        for (&value, expected) in values.iter().zip(whole) {
            let alone = function(&Tensor::from_slice(&[value], &[1])?)?.item()?;
            assert_eq!(alone.to_bits(), expected.to_bits(), "{value}");
        }
    }
    Ok(())
}
