//! Two-dimensional convolution.

use crate::call::Call;
use crate::device::kernel;
use crate::error::{Result, require};
use crate::{DType, Tensor, Window};

impl Tensor {
    /// Correlates images of `[batch, channels, height, width]` with filters of
    /// `[outputs, channels, height, width]`, and adds a bias of `[outputs]`. Images that lie with
    /// their channels last give a result that does too.
    #[track_caller]
    pub fn conv2d(&self, filters: &Self, bias: Option<&Self>, window: Window) -> Result<Self> {
        let (outputs, channels, size) = match *filters.shape() {
            [outputs, channels, height, width] => (outputs, channels, [height, width]),
            _ => (0, 0, [0; 2]),
        };
        let sweep = window.sweep(size, [1; 2]);
        let inputs: Vec<_> = [self, filters].into_iter().chain(bias).collect();
        Call::new("conv2d", &inputs)
            .arguments(&sweep.arguments())
            .flops(2 * channels * size[0] * size[1])
            .run(
                || {
                    require!(
                        filters.rank() == 4,
                        "the filters need the shape [outputs, channels, height, width]"
                    );
                    sweep.positions(self.shape())?;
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
                    kernel!(self.device(), convolution::forward(self, filters, bias, sweep))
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
                                        convolution::for_images(gradient, &images, &filters, sweep)
                                    )
                                }),
                            1 => Call::new("conv2d_backward_filters", &[gradient, &images])
                                .run_constant(|| {
                                    kernel!(
                                        device,
                                        convolution::for_filters(
                                            gradient, &images, &filters, sweep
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
