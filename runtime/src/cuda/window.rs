//! What the kernels of convolution and pooling share.

use super::launch::{Argument, Arguments, Source};
use crate::layout::Layout;
use crate::ops::WindowSpec;

pub(super) static IMAGES: Source = Source(include_str!("kernels/images.cu"));

/// `WindowSpec` of `kernels/images.cu`: a window, and the images that it moves over.
pub(super) struct WindowArgument<'a> {
    pub spec: WindowSpec,
    pub images: &'a Layout,
    pub positions: [usize; 2],
}

impl Argument for WindowArgument<'_> {
    fn pack(&self, arguments: &mut Arguments) {
        let Self { spec, images, positions } = self;
        // The kernels count in signed numbers. A stride this long has one position either way.
        let spec =
            WindowSpec { stride: spec.stride.map(|it| it.min(isize::MAX as usize)), ..*spec };
        for words in [&spec.arguments()[..], positions, images.shape(), images.strides()] {
            arguments.words(words);
        }
    }
}
