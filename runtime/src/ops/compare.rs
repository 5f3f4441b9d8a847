//! Masks: making them, combining them and choosing by them.

use super::Operand;
use super::pointwise::{OperandRef, joint_layout, pointwise, unbroadcast};
use crate::call::Call;
use crate::device::kernel;
use crate::fusion::{Argument, Formula};
use crate::{DType, Result, Tensor};

/// A comparison or a logical op on a pair of elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Relation {
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    And,
    Or,
}

macro_rules! relations {
    ($($(#[$doc:meta])* $name:ident => $relation:ident,)*) => {
        impl Tensor {
            $(
                $(#[$doc])*
                #[track_caller]
                pub fn $name(&self, other: impl Operand) -> Result<Self> {
                    self.relate(stringify!($name), Relation::$relation, other.as_operand())
                }
            )*
        }
    };
}

relations! {
    /// A mask of where it equals `other`.
    equal => Equal,
    /// A mask of where it differs from `other`.
    not_equal => NotEqual,
    /// A mask of where it is less than `other`.
    less => Less,
    /// A mask of where it is at most `other`.
    less_equal => LessEqual,
    /// A mask of where it is greater than `other`.
    greater => Greater,
    /// A mask of where it is at least `other`.
    greater_equal => GreaterEqual,
    /// Where both masks hold.
    and => And,
    /// Where either mask holds.
    or => Or,
}

impl Tensor {
    /// Where this mask does not hold.
    #[track_caller]
    pub fn not(&self) -> Result<Self> {
        self.relate("not", Relation::Equal, OperandRef::Tensor(&self.number(false)?))
    }

    /// The values of `chosen` where this mask holds, and those of `otherwise` elsewhere.
    #[track_caller]
    pub fn choose_between(&self, chosen: impl Operand, otherwise: impl Operand) -> Result<Self> {
        self.select_by(
            "choose_between",
            chosen.as_operand().argument(),
            otherwise.as_operand().argument(),
        )
    }

    /// Its values, with `value` where `mask` holds.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: f32) -> Result<Self> {
        mask.select_by("masked_fill", Argument::Constant(value), Argument::Tensor(self))
    }

    #[track_caller]
    fn select_by(
        &self,
        name: &'static str,
        chosen: Argument<&Self>,
        otherwise: Argument<&Self>,
    ) -> Result<Self> {
        pointwise(name, Formula::Select, [Argument::Tensor(self), chosen, otherwise], |_| {
            let mask = self.saved();
            let chosen_is_tensor = chosen.tensor().is_some();
            let layouts = [chosen, otherwise].map(|it| it.tensor().unwrap_or(self).layout.clone());
            move |gradient: &Self, position| match (position, chosen_is_tensor) {
                (1, true) => unbroadcast(mask.choose_between(gradient, 0.0)?, &layouts[0]),
                _ => unbroadcast(mask.choose_between(0.0, gradient)?, &layouts[1]),
            }
        })
    }

    #[track_caller]
    fn relate(
        &self,
        name: &'static str,
        relation: Relation,
        other: OperandRef<'_>,
    ) -> Result<Self> {
        let other = other.to_tensor_like(self)?;
        let is_logical = matches!(relation, Relation::And | Relation::Or);
        let commutative = is_logical || matches!(relation, Relation::Equal | Relation::NotEqual);
        Call::new(name, &[self, &other]).commutative(commutative).run_constant(|| {
            if is_logical || other.dtype() == DType::Bool {
                self.dtype().expect(DType::Bool)?;
            }
            other.dtype().expect(self.dtype())?;
            let layout = joint_layout(&[self, &other])?;
            kernel!(self.device(), general::relate(relation, self, &other, layout))
        })
    }
}
