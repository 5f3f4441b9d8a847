//! Every op, as the runtime and as PyTorch write it.

use dltop_runtime::{DType, Generator, Result, Tensor, Window};

pub struct Case {
    pub shapes: &'static [&'static [usize]],
    /// An expression in the inputs `a`, `b`, `c` and so on.
    pub python: &'static str,
    pub run: fn(&[Tensor]) -> Result<Tensor>,
}

impl Case {
    /// Its inputs, the same each time.
    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        let mut generator = Generator::new(self.python.len() as u64);
        self.shapes.iter().map(|shape| generator.normal(shape, 1.0)?.trainable()).collect()
    }
}

/// What a result is weighted by to give a loss.
pub fn weights_for(result: &Tensor) -> Result<Tensor> {
    Generator::new(1).normal(result.shape(), 1.0)
}

/// The same indices as `picks` in `reference.py`.
fn picks(shape: &[usize], limit: usize) -> Result<Tensor> {
    let picks = (0..shape.iter().product()).map(|at: usize| (at * at % 101 % limit) as i64);
    Tensor::from_slice(&picks.collect::<Vec<_>>(), shape)
}

fn positive(x: &Tensor) -> Result<Tensor> {
    x.square()? + 0.5
}

/// Far from singular, and with the large elements where only pivoting finds them.
fn regular(x: &Tensor) -> Result<Tensor> {
    let size = x.shape()[x.rank() - 1];
    let reversed = Tensor::arange(size)?.neg()?.add(size as i64 - 1)?;
    x + (Tensor::eye(size)?.index_select(0, &reversed)? * (3.0 + size as f32 / 2.0))
}

fn values(indices: Result<Tensor>) -> Result<Tensor> {
    indices?.to_dtype(DType::F32)
}

fn plain() -> Window {
    Window::default()
}

macro_rules! cases {
    ($($python:literal, |$($input:ident: $shape:tt),+| $body:expr;)*) => {
        &[$(Case {
            shapes: &[$(&$shape),+],
            python: $python,
            run: |inputs| {
                let [$($input),+] = inputs else { unreachable!() };
                $body
            },
        }),*]
    };
}

/// The larger shapes pass the sizes at which work is tiled, fused and shared between threads.
pub static CASES: &[Case] = cases! {
    "a + b", |a: [2, 3], b: [3]| a + b;
    "a - b", |a: [2, 1], b: [2, 3]| a - b;
    "a * b", |a: [2, 1, 3], b: [4, 1]| a * b;
    "a / positive(b)", |a: [3, 1], b: [3, 11]| a / positive(b);
    "-(2 - a) * 3 + 1 / positive(a) - 4", |a: [5]| ((-(2.0 - a)?)?.scale(3.0) + (1.0 / positive(a)?)?)? - 4.0;
    "a * b + c - (a - 1) * (2 - b) * c", |a: [70, 50, 61], b: [70, 50, 61], c: [50, 1]| a * b + c - ((a - 1.0)? * (2.0 - b) * c)?;
    "(a * b).tanh() * a + (b - a).exp() * b", |a: [33, 65], b: [65]| ((a * b)?.tanh() * a)? + (b - a)?.exp() * b;
    "torch.maximum(a, b) + 2 * torch.minimum(a, b)", |a: [4, 5], b: [5]| a.maximum(b)? + a.minimum(b)? * 2.0;
    "torch.maximum(a, a)", |a: [4]| a.maximum(a);
    "a.clamp(-0.5, 0.7)", |a: [20]| a.clamp(-0.5, 0.7);
    "a.abs() + a.sign()", |a: [20]| a.abs()? + a.sign();
    "positive(a).sqrt()", |a: [9]| positive(a)?.sqrt();
    "positive(a).log()", |a: [9]| positive(a)?.log();
    "positive(a).reciprocal()", |a: [9]| positive(a)?.recip();
    "positive(a) ** -1.5 + a**3 + a**0", |a: [9]| positive(a)?.powf(-1.5)? + a.powf(3.0) + a.powf(0.0)?;
    "a.exp()", |a: [9]| a.exp();
    "a.sin() + 2 * a.cos()", |a: [9]| a.sin()? + a.cos()? * 2.0;
    "a.tanh()", |a: [3, 7]| a.tanh();
    "a.sigmoid()", |a: [3, 7]| a.sigmoid();
    "a.relu()", |a: [3, 7]| a.relu();
    "F.gelu(3 * a)", |a: [30, 70]| (3.0 * a)?.gelu();
    "F.silu(a)", |a: [3, 7]| a.silu();
    "torch.where(picks([40, 1], 2) == 1, a, b)", |a: [40, 30], b: [30]| picks(&[40, 1], 2)?.equal(1)?.choose_between(a, b);
    "a.masked_fill(picks([4], 3) < 1, 5.0)", |a: [3, 4]| a.masked_fill(&picks(&[4], 3)?.less(1)?, 5.0);
    "((a > b) & ~(a >= 1) | (b <= -1) & (a != b)).float()", |a: [5, 6], b: [6]|
        values(a.greater(b)?.and(a.greater_equal(1.0)?.not()?)?.or(b.less_equal(-1.0)?.and(a.not_equal(b)?)?));
    "(((a * 9).long() * 3 - (b * 9).long() + 1) // -4).sum(0).float()", |a: [5, 6], b: [6]|
        values((a * 9.0)?.to_dtype(DType::I64)?.mul(3)?.sub((b * 9.0)?.to_dtype(DType::I64)?)?.add(1)?.div(-4)?.sum_along(0));
    "(a > 0).sum() + (a > 0).float().mean()", |a: [5, 6]| values(a.greater(0.0)?.sum())? + a.greater(0.0)?.mean();

    "a.transpose(0, -1).reshape(4, 3)", |a: [2, 3, 2]| a.transpose(0, -1)?.reshape(&[4, 3]);
    "a[:, 1:5].reshape(2, 3, 2, 2, 1)", |a: [6, 5]| a.narrow(1, 1, 4)?.reshape(&[2, 3, 2, 2, 1]);
    "a.permute(2, 0, 1).flatten(1)", |a: [2, 3, 4]| a.permute(&[2, 0, 1])?.flatten_from(1);
    "a[:, 1::2] * a[:, :3] + a[1].sum()", |a: [2, 7]| a.slice(1, 1.., 2)? * a.slice(-1, ..3, 1) + a.select(0, 1)?.sum()?;
    "a.expand(3, 2, 2).contiguous()", |a: [2, 1]| a.broadcast_to(&[3, 2, 2])?.contiguous();
    "torch.cat([a, b, a], -1)", |a: [2, 3], b: [2, 1]| Tensor::concat(&[a, b, a], -1);
    "torch.stack([a, b], 1)", |a: [2, 3], b: [2, 3]| Tensor::stack(&[a, b], 1);
    "F.embedding(picks([2, 5], 4), a) * a[picks([5], 3)]", |a: [4, 11]| a.embedding(&picks(&[2, 5], 4)?)? * a.embedding(&picks(&[5], 3)?);
    "a.index_select(1, picks([5], 3))", |a: [2, 3, 4]| a.index_select(1, &picks(&[5], 3)?);
    "a.gather(1, picks([2, 6, 3], 3))", |a: [2, 3, 4]| a.gather(1, &picks(&[2, 6, 3], 3)?);

    "a.sum() + a.mean()", |a: [90, 101]| a.sum()? + a.mean();
    "a.sum_to_size(3, 1)", |a: [2, 3, 2]| a.sum_to(&[3, 1]);
    "a.sum(1) + a.mean(-1) + a.var(1, correction=0)", |a: [3, 41, 41]| a.sum_along(1)? + a.mean_along(-1) + a.variance_along(1)?;
    "a.topk(3, 1).values", |a: [2, 7, 3]| Ok(a.top_k(3, 1)?.0);
    "a.topk(3, 1).indices.float()", |a: [2, 7, 3]| values(Ok(a.top_k(3, 1)?.1));
    "(a.argmax(-1) + 9 * a.argmin(0)).float()", |a: [6, 6]| values(a.argmax()?.add(a.argmin_along(0)?.mul(9)?));
    "a.max(0).values * a.min() + a.min(1).values * a.max()", |a: [4, 4]| (a.max_along(0)? * a.min())? + a.min_along(1)? * a.max();

    "a @ b", |a: [2, 3, 4], b: [4, 2]| a.matmul(b);
    "a @ b.mT", |a: [2, 1, 5, 3], b: [3, 4, 3]| a.matmul(&b.transpose(1, 2)?);
    "b @ a @ b + (a @ b) @ b", |a: [3, 5, 5], b: [5]| b.matmul(a)?.matmul(b)? + a.matmul(b)?.matmul(b);
    "(a @ b).tanh() @ b", |a: [150, 130], b: [130, 130]| a.matmul(b)?.tanh()?.matmul(b);
    "a @ b / 8", |a: [9, 70, 60], b: [9, 60, 50]| a.matmul(b)? / 8.0;
    "a @ b + c", |a: [2, 30, 40], b: [40, 21], c: [21]| a.linear(b, c);
    "a @ b + c + c", |a: [4], b: [4, 1], c: [1]| a.linear(b, c) + c;

    "a.softmax(-1)", |a: [2, 4]| a.softmax();
    "(3 * a).softmax(-1)", |a: [300, 333]| (3.0 * a)?.softmax();
    "a.softmax(1) + a.softmax(0)", |a: [3, 5, 11]| a.softmax_along(1)? + a.softmax_along(0);
    "a.log_softmax(-1) + a.log_softmax(1)", |a: [3, 5, 11]| a.log_softmax()? + a.log_softmax_along(1);
    "F.cross_entropy(a.flatten(0, 1), picks([6], 11))", |a: [2, 3, 11]| a.cross_entropy(&picks(&[2, 3], 11)?);
    "F.cross_entropy(a, picks([900], 101))", |a: [900, 101]| a.cross_entropy(&picks(&[900], 101)?);
    "F.layer_norm(a, [11], b, c)", |a: [2, 3, 11], b: [11], c: [11]| a.layer_norm(b, c, 1e-5);
    "F.layer_norm(a + 9, [70], b, c, 0.1)", |a: [1000, 70], b: [70], c: [70]| (a + 9.0)?.layer_norm(b, c, 0.1);
    "F.batch_norm(a, None, None, b, c, True)", |a: [70, 11], b: [11], c: [11]| Ok(a.batch_norm(b, c, 1e-5)?.0);
    "F.batch_norm(a + 9, None, None, b, c, True)", |a: [20, 5, 47, 53], b: [5], c: [5]| Ok((a + 9.0)?.batch_norm(b, c, 1e-5)?.0);
    "F.batch_norm(a, picks([3], 3).float(), picks([3], 2) + 1.0, b, c)", |a: [2, 3, 4], b: [3], c: [3]|
        a.batch_norm_by(&values(picks(&[3], 3))?, &values(picks(&[3], 2)?.add(1))?, b, c, 1e-5);

    "F.conv2d(a, b)", |a: [2, 3, 5, 6], b: [4, 3, 2, 3]| a.conv2d(b, None, plain());
    "F.conv2d(a, b, c, (2, 1), (1, 3), (1, 2))", |a: [2, 3, 7, 6], b: [4, 3, 3, 2], c: [4]|
        a.conv2d(b, Some(c), Window { stride: Some([2, 1]), padding: [1, 3], dilation: [1, 2] });
    "F.conv2d(a, b, c, padding=1) / 8", |a: [5, 8, 20, 20], b: [17, 8, 3, 3], c: [17]| a.conv2d(b, Some(c), plain().padding(1))? / 8.0;
    "F.max_pool2d(a, 2)", |a: [2, 3, 5, 6]| a.max_pool2d([2, 2], plain());
    "F.max_pool2d(a, (3, 2), 1, 1, 2)", |a: [2, 3, 5, 6]| a.max_pool2d([3, 2], plain().stride(1).padding(1).dilation(2));
    "F.avg_pool2d(a, 3, 2, 1)", |a: [2, 3, 5, 6]| a.avg_pool2d([3, 3], plain().stride(2).padding(1));

    "attention(a, b, c)", |a: [3, 4], b: [5, 4], c: [5, 2]| a.attention(b, c, false);
    "attention(a, b, c, is_causal=True)", |a: [5, 3, 70, 24], b: [5, 3, 70, 24], c: [5, 3, 70, 9]| a.attention(b, c, true);
    "attention(a, b.expand(2, 3, 4, 6), c.expand(2, 3, 4, 5), is_causal=True)", |a: [2, 3, 7, 6], b: [2, 1, 4, 6], c: [4, 5]| a.attention(b, c, true);
    "attention(a, b, c, picks([5], 3) != 1)", |a: [2, 3, 4], b: [2, 5, 4], c: [2, 5, 2]| a.masked_attention(b, c, &picks(&[5], 3)?.not_equal(1)?);

    "regular(a).inverse()", |a: [1, 1]| regular(a)?.inverse();
    "regular(a).inverse() + regular(b).inverse().sum()", |a: [11, 2, 2], b: [3, 4, 4]| regular(a)?.inverse()? + regular(b)?.inverse()?.sum();
    "regular(a).inverse() * 2", |a: [2, 1500, 3, 3]| regular(a)?.inverse()? * 2.0;
    "regular(a).inverse() * 9", |a: [50, 17, 17]| regular(a)?.inverse()? * 9.0;
    "regular(a).inverse() * 30", |a: [2, 70, 70]| regular(a)?.inverse()? * 30.0;
    "torch.linalg.solve(regular(a), b)", |a: [9, 1, 5, 5], b: [2, 5, 3]| regular(a)?.solve(b);
    "torch.linalg.solve(regular(a), b) * 2", |a: [12, 12], b: [12]| regular(a)?.solve(b)? * 2.0;
};
