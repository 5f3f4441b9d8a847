//! Two-dimensional pooling, of images of `[batch, channels, height, width]`.

use crate::call::Call;
use crate::device::kernel;
use crate::error::{Result, require};
use crate::{DType, Tensor, Window};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pooling {
    Max,
    Average,
}

impl Tensor {
    /// The largest value in each window of `size`.
    #[track_caller]
    pub fn max_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        self.pool("max_pool2d", Pooling::Max, size, window)
    }

    /// The mean of each window of `size`, in which padding counts as zeros.
    #[track_caller]
    pub fn avg_pool2d(&self, size: [usize; 2], window: Window) -> Result<Self> {
        self.pool("avg_pool2d", Pooling::Average, size, window)
    }

    #[track_caller]
    fn pool(
        &self,
        name: &'static str,
        pooling: Pooling,
        size: [usize; 2],
        window: Window,
    ) -> Result<Self> {
        let spec = window.spec(size, size);
        Call::new(name, &[self])
            .arguments(&spec.arguments())
            .flops(size[0].saturating_mul(size[1]))
            .run(
                || {
                    spec.positions(self.shape())?;
                    self.dtype().expect(DType::F32)?;
                    let reaches_image = (0..2).all(|axis| spec.padding[axis] <= size[axis] / 2);
                    require!(reaches_image, "the padding may be half of the window's size at most");
                    kernel!(self.device(), pooling::forward(self, pooling, spec))
                },
                |_| {
                    let images = self.saved();
                    move |gradient: &Self, _| {
                        Call::new("pool2d_backward", &[gradient, &images]).run_constant(|| {
                            kernel!(
                                images.device(),
                                pooling::backward(gradient, &images, pooling, spec)
                            )
                        })
                    }
                },
            )
    }
}
