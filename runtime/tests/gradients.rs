//! Every op's gradient against finite differences, and its values against known ones.

use dltop_runtime::{AdamW, Generator, Optimizer, Result, Sgd, Tensor, no_grad};

fn indices(values: &[i64], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

#[track_caller]
fn check(shapes: &[&[usize]], op: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let mut generator = Generator::new(1);
    let mut draw = |shape: &[usize]| generator.normal(shape, 1.0).unwrap();
    let inputs: Vec<_> = shapes.iter().map(|shape| draw(shape).trainable().unwrap()).collect();
    let weights = draw(op(&inputs).unwrap().shape());
    let loss = |inputs: &[Tensor]| op(inputs).unwrap().mul(&weights).unwrap().sum().unwrap();
    let gradients = loss(&inputs).backward().unwrap();
    for (which, input) in inputs.iter().enumerate() {
        let gradient = gradients.get(input).unwrap();
        assert_eq!(gradient.shape(), input.shape());
        for (at, slope) in gradient.to_vec::<f32>().unwrap().into_iter().enumerate() {
            let nudged = |by: f32| {
                let (mut inputs, mut values) = (inputs.clone(), input.to_vec::<f32>().unwrap());
                values[at] += by;
                inputs[which] = Tensor::from_slice(&values, input.shape()).unwrap();
                loss(&inputs).item().unwrap()
            };
            let expected = (nudged(2e-3) - nudged(-2e-3)) / 4e-3;
            assert!((slope - expected).abs() < 1e-2, "input {which}[{at}]: {slope} != {expected}");
        }
    }
}

#[test]
fn elementwise_ops() {
    check(&[&[2, 3], &[3]], |x| x[0].add(&x[1]));
    check(&[&[2, 1], &[2, 3]], |x| x[0].sub(&x[1]));
    check(&[&[2, 1, 3], &[4, 1]], |x| x[0].mul(&x[1]));
    check(&[&[3]], |x| x[0].mul(&x[0])?.scale(0.5));
    check(&[&[2, 3]], |x| x[0].tanh());
    check(&[&[2, 3]], |x| x[0].transpose(0, 1)?.sigmoid());
    check(&[&[2, 3]], |x| x[0].relu());
}

#[test]
fn views_and_joins() {
    check(&[&[2, 3, 2]], |x| x[0].transpose(0, -1)?.reshape(&[4, 3]));
    check(&[&[2, 4]], |x| x[0].narrow(1, 1, 2));
    check(&[&[2, 1]], |x| x[0].broadcast_to(&[3, 2, 2]));
    check(&[&[2, 3], &[2, 1]], |x| Tensor::concat(&[&x[0], &x[1], &x[0]], -1));
    check(&[&[2, 3, 2]], |x| x[0].sum_to(&[3, 1]));
    check(&[&[2, 3]], |x| x[0].mean());
}

#[test]
fn products_and_losses() {
    check(&[&[2, 3, 4], &[4, 2]], |x| x[0].matmul(&x[1]));
    check(&[&[2, 1, 3], &[2, 4, 3]], |x| x[0].matmul(&x[1].transpose(1, 2)?));
    check(&[&[2, 3, 4], &[4, 2], &[2]], |x| x[0].linear(&x[1], &x[2]));
    check(&[&[4, 3]], |x| x[0].embedding(&indices(&[3, 0, 3, 1], &[2, 2])));
    check(&[&[2, 4]], |x| x[0].softmax());
    check(&[&[2, 2, 3]], |x| x[0].cross_entropy(&indices(&[2, 0, 1, 1], &[2, 2])));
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
    let error = x.embedding(&indices(&[-1], &[1])).unwrap_err();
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
