//! Tensors and autograd that report their waste and remove it.
