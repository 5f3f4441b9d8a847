//! What the kernels of convolution and pooling share.

use super::launch::{Argument, Arguments, Source};
use crate::layout::Layout;
use crate::ops::Sweep;

pub(super) static IMAGES: Source = Source(include_str!("kernels/images.cu"));

/// `Sweep` of `kernels/images.cu`: a window, and the images that it moves over.
pub(super) struct Swept<'a>(pub Sweep, pub &'a Layout, pub [usize; 2]);

impl Argument for Swept<'_> {
    fn pack(&self, arguments: &mut Arguments) {
        let Self(sweep, images, positions) = self;
        // The kernels count in signed numbers. A stride this long has one position either way.
        let sweep = Sweep { stride: sweep.stride.map(|it| it.min(isize::MAX as usize)), ..*sweep };
        for words in [&sweep.arguments()[..], positions, images.shape(), images.strides()] {
            arguments.words(words);
        }
    }
}
