//! Bad input gives an error that names the op, the shapes and the caller's line.

use dltop_runtime::{Device, Generator, Gru, Result, SelfAttention, Tensor, Window};

#[track_caller]
fn refuses<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let line = std::panic::Location::caller().line();
    assert_eq!(result.unwrap_err().to_string(), format!("{}:{line}: {expected}", file!()));
}

/// The same for bad values, which a GPU tells of when a result is next read.
#[track_caller]
fn finds(result: Result<Tensor>, expected: &str) {
    if Device::current() == Device::Cpu {
        return refuses(result, expected);
    }
    let (place, problem) = (std::panic::Location::caller(), expected.split_once(": ").unwrap().1);
    let error = result.unwrap().sum().unwrap().to_device(Device::Cpu).unwrap_err();
    assert_eq!(
        error.problem(),
        format!("the op at {}:{} failed on the GPU: {problem}", file!(), place.line())
    );
}

#[test]
#[rustfmt::skip]
fn wrong_shapes_and_types() -> Result<()> {
    let (x, v, n) = (Tensor::ones(&[2, 3])?, Tensor::ones(&[2])?, Tensor::arange(2)?);
    let (images, plain, generator) = (Tensor::ones(&[1, 2, 3, 3])?, Window::default(), &mut Generator::new(0));
    refuses(&x + &v, "`add` of [2, 3] and [2]: lengths 3 and 2 do not broadcast");
    refuses(&v * &n, "`mul` of [2] and [2]: it needs f32 elements, not i64");
    refuses(n.add(0.5), "`add` of [2] and []: it needs i64 elements, not f32");
    finds(n.div(0), "`div` of [2] and []: a divisor is 0");
    refuses(n.trainable(), "`trainable` of [2]: it needs f32 elements, not i64");
    refuses(v.not(), "`not` of [2] and []: it needs bool elements, not f32");
    refuses(v.choose_between(1.0, 0.0), "`choose_between` of [2]: it needs bool elements, not f32");
    refuses(x.item(), "`item` of [2, 3]: it needs exactly one element");
    refuses(Tensor::from_slice(&[1.0_f32], &[2]), "`from_slice` of [2]: it needs 2 elements, not 1");
    refuses(x.reshape(&[5]), "`reshape` of [2, 3]: [5] has another number of elements");
    refuses(x.permute(&[0, 0]), "`permute` of [2, 3]: [0, 0] does not name each axis once");
    refuses(x.squeeze(0), "`squeeze` of [2, 3]: axis 0 has length 2, not 1");
    refuses(x.sum_along(2), "`sum_along` of [2, 3]: there is no axis 2");
    refuses(x.softmax_along(-3), "`softmax` of [2, 3]: there is no axis -3");
    refuses(Tensor::concat(&[&x, &v], 0), "`concat` of [2, 3] and [2]: they differ in an axis other than 0");
    refuses(x.matmul(&v), "`matmul` of [2, 3] and [2]: the inner lengths 3 and 2 differ");
    refuses(v.linear(&x, &v), "`linear` of [2] and [2, 3] and [2]: it needs shapes [..., k], [k, n] and [n]");
    refuses(x.layer_norm(&v, &v, 0.1), "`layer_norm` of [2, 3] and [2] and [2]: all but the first need the shape [3]");
    refuses(v.unsqueeze(0)?.batch_norm(&v, &v, 0.1), "`batch_norm` of [1, 2] and [2] and [2]: it needs more than one value for each channel");
    refuses(x.attention(&x, &v, true), "`attention` of [2, 3] and [2, 3] and [2]: each needs at least two axes");
    refuses(images.conv2d(&images.transpose(0, 1)?, None, plain), "`conv2d` of [1, 2, 3, 3] and [2, 1, 3, 3]: the images have 2 channels, and the filters 1");
    refuses(images.max_pool2d([4, 1], plain), "`max_pool2d` of [1, 2, 3, 3]: the window is larger than the padded image");
    refuses(images.avg_pool2d([2, 2], plain.stride(0)), "`avg_pool2d` of [1, 2, 3, 3]: the window's size, stride and dilation must be at least 1");
    refuses(x.dropout(1.5, generator), "`dropout` of [2, 3]: 1.5 is not a probability");
    refuses(SelfAttention::new(8, 3, generator), "`self_attention`: 3 heads do not divide the width 8");
    refuses(Gru::new(4, 3, generator)?.step(&x, &x), "`gru` of [2, 3] and [2, 3]: the inner lengths 3 and 4 differ");
    Ok(())
}

#[test]
#[rustfmt::skip]
fn bad_indices_and_sizes() -> Result<()> {
    let (x, picks) = (Tensor::ones(&[2, 3])?, Tensor::from_slice(&[0_i64, 3], &[2])?);
    refuses(x.narrow(1, 2, usize::MAX), &format!("`narrow` of [2, 3]: 2..{} is not within 0..3", usize::MAX));
    refuses(x.slice(0, 1..=2, 1), "`slice` of [2, 3]: 1..3 is not within 0..2");
    refuses(x.select(0, 2), "`select` of [2, 3]: 2..3 is not within 0..2");
    finds(x.index_select(1, &picks), "`index_select` of [2, 3] and [2]: index 3 is not in 0..3");
    finds(x.gather(1, &picks.unsqueeze(0)?), "`gather` of [2, 3] and [1, 2]: index 3 is not in 0..3");
    finds(x.cross_entropy(&picks), "`cross_entropy` of [2, 3] and [2]: index 3 is not in 0..3");
    refuses(x.top_k(4, 1), "`top_k` of [2, 3]: axis 1 has 3 elements, and it needs 4");
    refuses(Tensor::zeros(&[1 << 58]), "`zeros`: cannot allocate 1152921504606846976 bytes of memory");
    Ok(())
}

#[test]
#[rustfmt::skip]
fn singular_matrices() -> Result<()> {
    let ramp = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0], &[3, 3])?;
    let mut batch = vec![Tensor::eye(3)?; 20];
    batch[11] = ramp.clone();
    finds(ramp.inverse(), "`inverse` of [3, 3]: the matrix is singular");
    finds(Tensor::stack(&batch, 0)?.inverse(), "`inverse` of [20, 3, 3]: matrix 11 of 20 is singular");
    finds(Tensor::zeros(&[3, 3])?.solve(&ramp), "`solve` of [3, 3] and [3, 3]: the matrix is singular");
    refuses(ramp.narrow(0, 0, 2)?.inverse(), "`inverse` of [2, 3]: it needs square matrices");

    let badly_scaled = Tensor::from_slice(&[1.0_f32, 1.0, 1e-10, 2e-10], &[2, 2])?;
    assert!((badly_scaled.inverse()?.to_vec::<f32>()?[0] - 2.0).abs() < 1e-5);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn writes_that_would_lose_a_gradient() -> Result<()> {
    let (mut plain, parameter) = (Tensor::ones(&[2])?, Tensor::ones(&[2])?.trainable()?);
    refuses(parameter.exp()?.mul_assign(2.0), "`mul_assign` of [2]: it was computed from a parameter, and autograd does not follow writes: detach it first");
    refuses(plain.assign(&parameter), "`assign` of [2] and [2]: the values need a gradient, and autograd does not follow writes: detach them first");
    refuses(plain.assign_at(0, 1, &parameter.detach()), "`assign_at` of [2] and [2]: 1..3 is not within 0..2");
    refuses(plain.backward(), "`backward` of [2]: it depends on no trainable tensor");
    Ok(())
}
