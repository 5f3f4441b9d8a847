//! Convolution, as one matrix product with the patches of many images.

use super::copy;
use super::launch::Grid;
use super::map::Map;
use super::matmul::multiply;
use super::view::View;
use super::window::{IMAGES, WindowArgument};
use crate::call::KernelOutput;
use crate::error::OpError;
use crate::ops::WindowSpec;
use crate::plan::planned;
use crate::{DType, Device, Tensor, layout};

pub(crate) fn forward(
    images: &Tensor,
    filters: &Tensor,
    bias: Option<&Tensor>,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    let layout = planned("conv2d", &spec.arguments(), &[images, filters], || {
        spec.result_layout(&images.layout, filters.shape()[0])
    })?;
    KernelOutput::new(Device::Cuda, DType::F32, layout, |output, layout| {
        let job = Job::new(images, filters, spec)?;
        let output = View::new(output, layout)?;
        let filters = View::of(filters)?.reshape(&job.filters)?;
        let bias =
            bias.map(|bias| View::of(bias)?.reshape(&[job.filters[0], 1, 1, 1])).transpose()?;
        for (start, count) in job.parts() {
            let target = by_channel(&output, start, count);
            let patches = job.unfold(&View::of(images)?.narrow(0, start, count))?;
            let product = View::scratch(&[job.filters[0], patches.shape()[1]])?;
            multiply(&product, false, 1.0, &filters, &patches)?;
            let product = product.reshape(target.shape())?;
            match &bias {
                Some(bias) => {
                    Map::new("add_bias", &[&target, &product, bias]).run("v0 = v1 + v2;")?;
                }
                None => copy::between(&product, &target)?,
            }
        }
        Ok(())
    })
}

pub(crate) fn backward_images(
    gradient: &Tensor,
    images: &Tensor,
    filters: &Tensor,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(images, images.shape(), |output, layout| {
        let job = Job::new(images, filters, spec)?;
        let filters = View::of(filters)?.reshape(&job.filters)?.transposed();
        for (start, count) in job.parts() {
            let gradient = job.as_matrix(gradient, start, count)?;
            let patches = View::scratch(&[job.filters[1], gradient.shape()[1]])?;
            multiply(&patches, false, 1.0, &filters, &gradient)?;
            let grads = View::new(output, layout)?.narrow(0, start, count);
            let grid = Grid::elements(grads.layout.elements());
            let window_argument =
                WindowArgument { spec, images: &grads.layout, positions: job.positions };
            IMAGES.launch("fold", grid, &[&grads, &patches, &window_argument])?;
        }
        Ok(())
    })
}

pub(crate) fn backward_filters(
    gradient: &Tensor,
    images: &Tensor,
    filters: &Tensor,
    spec: WindowSpec,
) -> Result<KernelOutput, OpError> {
    KernelOutput::dense(filters, filters.shape(), |output, _| {
        let job = Job::new(images, filters, spec)?;
        copy::fill(output, 0.0)?;
        let sums = View::whole(output, &job.filters)?;
        for (start, count) in job.parts() {
            let patches = job.unfold(&View::of(images)?.narrow(0, start, count))?;
            multiply(
                &sums,
                true,
                1.0,
                &job.as_matrix(gradient, start, count)?,
                &patches.transposed(),
            )?;
        }
        Ok(())
    })
}

struct Job {
    spec: WindowSpec,
    batch: usize,
    positions: [usize; 2],
    /// The size of the filters as a matrix.
    filters: [usize; 2],
    /// The workspace that one image needs.
    workspace_per_image: usize,
}

impl Job {
    fn new(images: &Tensor, filters: &Tensor, spec: WindowSpec) -> Result<Self, OpError> {
        let positions = spec.positions(images.shape())?;
        let filters = [filters.shape()[0], filters.shape()[1..].iter().product()];
        let workspace_per_image =
            layout::count(&[filters[0] + filters[1], positions[0], positions[1]])?;
        Ok(Self { spec, batch: images.shape()[0], positions, filters, workspace_per_image })
    }

    /// The first image of each part, and how many it has.
    fn parts(&self) -> impl Iterator<Item = (usize, usize)> {
        super::parts(self.batch, self.workspace_per_image)
    }

    /// A row for each value of a filter, and a column for each position in each image.
    fn unfold(&self, images: &View<'_>) -> Result<View<'static>, OpError> {
        let patches = View::scratch(&[self.filters[1], self.columns(images.shape()[0])])?;
        let grid = Grid::elements(patches.layout.elements());
        let window_argument =
            WindowArgument { spec: self.spec, images: &images.layout, positions: self.positions };
        IMAGES.launch("unfold", grid, &[&patches, images, &window_argument]).map(|()| patches)
    }

    /// Part of a gradient, with a row for each filter and the columns that patches have.
    fn as_matrix<'a>(
        &self,
        gradient: &'a Tensor,
        start: usize,
        count: usize,
    ) -> Result<View<'a>, OpError> {
        by_channel(&View::of(gradient)?, start, count)
            .reshape(&[self.filters[0], self.columns(count)])
    }

    fn columns(&self, images: usize) -> usize {
        images * self.positions[0] * self.positions[1]
    }
}

/// Some of a batch of images, as `[channels, images, height, width]`.
fn by_channel<'a>(images: &View<'a>, start: usize, count: usize) -> View<'a> {
    images.narrow(0, start, count).select([1, 0, 2, 3])
}
