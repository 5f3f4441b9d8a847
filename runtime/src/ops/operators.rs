//! The arithmetic operators. Each gives a `Result`, and takes one as its other operand, so that
//! `(&a * &b + &c)?` needs one question mark.

use std::ops;

use crate::{Result, Tensor};

macro_rules! operator {
    ($trait:ident, $method:ident, |$number:ident, $tensor:ident| $number_first:expr) => {
        operator!(@with $trait, $method, Tensor, |$number, $tensor| $number_first);
        operator!(@with $trait, $method, &Tensor, |$number, $tensor| $number_first);
    };
    (@with $trait:ident, $method:ident, $own:ty, |$number:ident, $tensor:ident| $number_first:expr) => {
        operator!(@one $trait, $method, $own, Tensor, |a, b| Tensor::$method(&a, b));
        operator!(@one $trait, $method, $own, &Tensor, |a, b| Tensor::$method(&a, b));
        operator!(@one $trait, $method, $own, f32, |a, b| Tensor::$method(&a, b));
        operator!(@one $trait, $method, $own, Result<Tensor>, |a, b| Tensor::$method(&a, b?));
        operator!(@one $trait, $method, Result<Tensor>, $own, |a, b| Tensor::$method(&a?, b));
        operator!(@one $trait, $method, f32, $own, |$number, $tensor| $number_first);
    };
    (@one $trait:ident, $method:ident, $left:ty, $right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl ops::$trait<$right> for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, $b: $right) -> Result<Tensor> {
                let $a = self;
                $body
            }
        }
    };
}

operator!(Add, add, |number, tensor| tensor + number);
operator!(Sub, sub, |number, tensor| tensor.subtracted_from(number));
operator!(Mul, mul, |number, tensor| tensor * number);
operator!(Div, div, |number, tensor| tensor.dividing("div", number));

impl ops::Neg for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl ops::Neg for Tensor {
    type Output = Result<Self>;

    #[track_caller]
    fn neg(self) -> Result<Self> {
        -&self
    }
}
