//! Training steps of stock models.

use dltop_runtime::{
    AdamW, Generator, LayerNorm, Linear, Module, Optimizer, Result, Sgd, Tensor, TransformerLayer,
    module,
};

use crate::{Pass, indices, values, weight};

const BATCHES: u32 = 8;

/// Gives the matrices of a model the peer's values: the `n`th has the seed `n`.
fn initialize(model: &mut impl Module) -> Result<()> {
    let matrices = model.parameters().into_iter().filter(|parameter| parameter.rank() == 2);
    for (matrix, seed) in matrices.zip(1..) {
        *matrix = weight(seed, [matrix.shape()[0], matrix.shape()[1]])?;
    }
    Ok(())
}

pub fn perceptron() -> Result<Pass> {
    let layer = |(inputs, outputs)| Linear::new(inputs, outputs, &mut Generator::new(0));
    let mut layers =
        [(784, 256), (256, 256), (256, 10)].map(layer).into_iter().collect::<Result<Vec<_>>>()?;
    initialize(&mut layers)?;
    let batch = |seed| Ok((values(100 + seed, &[64, 784], 1.0)?, indices(200 + seed, &[64], 10)?));
    let mut batches = (0..BATCHES).map(batch).collect::<Result<Vec<_>>>()?;
    let mut optimizer = Sgd::new(0.01);
    Ok(Box::new(move || {
        batches.rotate_left(1);
        let (images, labels) = &batches[0];
        let hidden = layers[1].forward(&layers[0].forward(images)?.relu()?)?.relu()?;
        let loss = layers[2].forward(&hidden)?.cross_entropy(labels)?;
        optimizer.step(layers.parameters(), &loss.backward()?)?;
        Ok(loss.detach())
    }))
}

struct Transformer {
    tokens: Tensor,
    positions: Tensor,
    layers: Vec<TransformerLayer>,
    norm: LayerNorm,
    output: Linear,
}

module!(Transformer { tokens, positions, layers, norm, output });

pub fn transformer() -> Result<Pass> {
    let generator = &mut Generator::new(0);
    let mut model = Transformer {
        tokens: weight(0, [65, 128])?,
        positions: weight(0, [64, 128])?,
        layers: (0..2)
            .map(|_| TransformerLayer::new(128, 4, 512, generator))
            .collect::<Result<_>>()?,
        norm: LayerNorm::new(128)?,
        output: Linear::new(128, 65, generator)?,
    };
    initialize(&mut model)?;
    let mut batches =
        (0..BATCHES).map(|seed| indices(100 + seed, &[16, 65], 65)).collect::<Result<Vec<_>>>()?;
    let mut optimizer = AdamW::new(1e-4);
    Ok(Box::new(move || {
        batches.rotate_left(1);
        let mut states =
            (model.tokens.embedding(&batches[0].narrow(1, 0, 64)?) + &model.positions)?;
        for layer in &model.layers {
            states = layer.forward(&states, true)?;
        }
        let scores = model.output.forward(&model.norm.forward(&states)?)?;
        let loss = scores.cross_entropy(&batches[0].narrow(1, 1, 64)?)?;
        optimizer.step(model.parameters(), &loss.backward()?)?;
        Ok(loss.detach())
    }))
}
