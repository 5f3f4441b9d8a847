//! Layers, optimisers and files against PyTorch's.

use dltop_runtime::{
    AdamW, BatchNorm, Conv2d, Generator, Gru, Linear, Module, Optimizer, Result, Sgd, Tensor,
    TransformerLayer, Window, module,
};

use crate::pytorch::{ask, assert_close};

struct Model {
    conv: Conv2d,
    norm: BatchNorm,
    gru: Gru,
    layer: TransformerLayer,
}

module!(Model { conv, norm, gru, layer });

impl Model {
    fn new(generator: &mut Generator) -> Result<Self> {
        Ok(Self {
            conv: Conv2d::new(2, 8, 3, Window::default().padding(1), generator)?,
            norm: BatchNorm::new(8)?,
            gru: Gru::new(8, 8, generator)?,
            layer: TransformerLayer::new(8, 2, 16, generator)?,
        })
    }

    fn forward(&mut self, images: &Tensor, training: bool) -> Result<Tensor> {
        let features = self.conv.forward(images)?;
        let features =
            if training { self.norm.train(&features) } else { self.norm.forward(&features) }?;
        let features = features.relu()?.max_pool2d([2, 2], Window::default())?.flatten_from(2)?;
        let states = self.gru.forward(&features.transpose(1, 2)?, &Tensor::zeros(&[3, 8])?)?;
        self.layer.forward(&states, true)
    }
}

fn trains_as_pytorch_does(name: &str, mut optimizer: impl Optimizer) -> Result<()> {
    let mut generator = Generator::new(3);
    let mut model = Model::new(&mut generator)?;
    let (images, targets) = (generator.normal(&[3, 2, 4, 6], 1.0)?, generator.indices(&[3, 6], 8)?);
    let data = [("images".to_owned(), &images), ("targets".to_owned(), &targets)];
    let given = model.tensors().into_iter().chain(data).map(|(name, it)| (name, it.clone()));
    let expected = ask(&["train", name], &given.collect::<Vec<_>>())?;
    for _ in 0..4 {
        let mut gradients = model.forward(&images, true)?.cross_entropy(&targets)?.backward()?;
        assert!(gradients.clip_norm(0.5)? > 0.5);
        optimizer.step(model.parameters(), &gradients)?;
    }
    for (name, tensor) in model.tensors() {
        assert_close(tensor, &expected[&name], &name);
    }
    assert_close(&model.forward(&images, false)?, &expected["inference"], "inference");
    Ok(())
}

#[test]
fn sgd_trains_every_layer_as_pytorch_does() -> Result<()> {
    let mut optimizer = Sgd::new(0.1);
    optimizer.momentum = 0.9;
    trains_as_pytorch_does("sgd", optimizer)
}

#[test]
fn adamw_trains_every_layer_as_pytorch_does() -> Result<()> {
    // A bias before a norm has a gradient of rounding alone, which a tiny epsilon would magnify.
    let mut optimizer = AdamW::new(0.01);
    (optimizer.epsilon, optimizer.weight_decay) = (1e-3, 0.3);
    trains_as_pytorch_does("adamw", optimizer)
}

#[test]
fn files_carry_every_type_to_pytorch_and_back() -> Result<()> {
    let values = Tensor::from_slice(&[1.0_f32, -2.0, 96.0], &[3])?;
    let given = [("mask".to_owned(), values.less(0.0)?), ("values".to_owned(), values.clone())];
    let back = ask(&["widths"], &given)?;
    assert_eq!(back["mask"].to_vec::<bool>()?, [false, true, false]);
    assert_eq!(back["i32"].to_vec::<i64>()?, [1, -2, 96]);
    ["f16", "bf16", "f64"].into_iter().for_each(|name| assert_close(&back[name], &values, name));
    Ok(())
}

#[test]
fn a_model_loads_whole_or_not_at_all() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, generator) = (folder.path().join("model.safetensors"), &mut Generator::new(0));
    let mut layers = |widths: &[usize]| {
        widths.iter().map(|&it| Linear::new(2, it, generator)).collect::<Result<Vec<_>>>()
    };
    let saved = layers(&[3, 4])?;
    saved.save(&path)?;
    for (widths, problem) in [
        (&[3, 5][..], "\"1.weight\" is Tensor(f32[2, 4]) in"),
        (&[3], "has no place for [\"1.bias\", \"1.weight\"]"),
        (&[3, 4, 5], "has no tensor \"2.weight\""),
    ] {
        let mut model = layers(widths)?;
        let before = model[0].weight.clone();
        let error = model.load(&path).unwrap_err();
        assert!(error.problem().contains(problem), "{error}");
        assert_close(&model[0].weight, &before, problem);
    }
    let mut model = layers(&[3, 4])?;
    model.load(&path)?;
    assert_close(&model[1].weight, &saved[1].weight, "the loaded weight");
    assert_eq!(model.parameters().len(), 4);

    std::fs::write(&path, "not tensors").unwrap();
    assert!(model.load(&path).unwrap_err().problem().contains("is not a safetensors file"));
    assert!(model.load(folder.path().join("none")).unwrap_err().problem().contains("No such file"));
    Ok(())
}
