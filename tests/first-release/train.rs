use dltop_runtime::{AdamW, Generator, Linear, Module, Optimizer, Result, Tensor, metric, module};

struct Model {
    key: Linear,
    output: Linear,
}

module!(Model { key, output });

impl Model {
    fn predict(&self, memory: &Tensor, query: &Tensor) -> Result<Tensor> {
        let keys = self.key.forward(memory)?; // the same for every query
        self.output.forward(&(keys + query)?.tanh()?)
    }
}

fn main() -> Result<()> {
    dltop_layer::init();
    let mut generator = Generator::new(0);
    let mut model = Model {
        key: Linear::new(32, 64, &mut generator)?,
        output: Linear::new(64, 32, &mut generator)?,
    };
    let mut optimizer = AdamW::new(1e-2);
    for step in 0..200 {
        let memory = generator.normal(&[64, 32], 1.0)?;
        let mut loss = Tensor::zeros(&[])?;
        for _query in 0..4 {
            let query = generator.normal(&[64], 0.1)?;
            let error = (model.predict(&memory, &query)? - &memory)?;
            loss = (loss + error.square()?.mean()?)?;
        }
        metric("loss", loss.item()?);
        if step % 50 == 0 {
            println!("step {step}: loss {:.3}", loss.item()?);
        }
        optimizer.step(model.parameters(), &loss.backward()?)?;
    }
    Ok(())
}
