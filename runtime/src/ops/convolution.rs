//! Two-dimensional convolution.

use crate::call::Call;
use crate::device::kernel;
use crate::error::{Result, require};
use crate::{DType, Tensor, Window};

impl Tensor {
    /// Correlates images of `[batch, channels, height, width]` with filters of `[outputs, channels,
    /// height, width]`, and adds a bias of `[outputs]`. Channels-last images give a channels-last
    /// result.
    #[track_caller]
    pub fn conv2d(&self, filters: &Self, bias: Option<&Self>, window: Window) -> Result<Self> {
        let (outputs, channels, size) = match *filters.shape() {
            [outputs, channels, height, width] => (outputs, channels, [height, width]),
            _ => (0, 0, [0; 2]),
        };
        let spec = window.spec(size, [1; 2]);
        let inputs: Vec<_> = [self, filters].into_iter().chain(bias).collect();
        Call::new("conv2d", &inputs)
            .arguments(&spec.arguments())
            .flops(2 * channels * size[0] * size[1])
            .run(
                || {
                    require!(
                        filters.rank() == 4,
                        "the filters need the shape [outputs, channels, height, width]"
                    );
                    spec.positions(self.shape())?;
                    require!(
                        self.shape()[1] == channels,
                        "the images have {} channels, and the filters {channels}",
                        self.shape()[1]
                    );
                    require!(
                        bias.is_none_or(|bias| bias.shape() == [outputs]),
                        "the bias needs the shape [{outputs}]"
                    );
                    inputs.iter().try_for_each(|input| input.dtype().expect(DType::F32))?;
                    kernel!(self.device(), convolution::forward(self, filters, bias, spec))
                },
                |_| {
                    let (images, filters) = (self.saved(), filters.saved());
                    move |gradient: &Self, position| {
                        let device = gradient.device();
                        match position {
                            0 => Call::new("conv2d_backward_images", &[gradient, &filters])
                                .run_constant(|| {
                                    kernel!(
                                        device,
                                        convolution::backward_images(
                                            gradient, &images, &filters, spec
                                        )
                                    )
                                }),
                            1 => Call::new("conv2d_backward_filters", &[gradient, &images])
                                .run_constant(|| {
                                    kernel!(
                                        device,
                                        convolution::backward_filters(
                                            gradient, &images, &filters, spec
                                        )
                                    )
                                }),
                            _ => gradient.sum_to(&[outputs, 1, 1])?.reshape(&[outputs]),
                        }
                    }
                },
            )
    }
}
