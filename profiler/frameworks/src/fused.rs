//! The ops that do the work of several elementwise ops.

use serde::Serialize;

/// One op that can replace several elementwise ops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FusedOp {
    /// The tanh approximation of GELU.
    Gelu,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x + k * y`, for a number `k`.
    AddScaled,
    /// `x + y / z`.
    AddQuotient,
    /// `x + y * z`.
    AddProduct,
    /// `(1 - k) * x + k * y`.
    WeightedMean,
    /// `x + (y - x) * k`.
    Interpolate,
    /// The last op writes into the tensor that its result was copied to.
    WriteToTarget,
}

impl FusedOp {
    /// PyTorch's code for it: `addcmul`.
    pub fn code(self) -> &'static str {
        match self {
            Self::Gelu => "F.gelu(x, approximate=\"tanh\")",
            Self::Silu => "F.silu",
            Self::AddScaled => "add(x, y, alpha=k)",
            Self::AddQuotient => "addcdiv",
            Self::AddProduct => "addcmul",
            Self::WeightedMean => "lerp_",
            Self::Interpolate => "lerp",
            Self::WriteToTarget => "out=",
        }
    }

    /// That code with what it replaces: `` `addcmul` for `x + y * z` ``.
    pub fn phrase(self) -> String {
        let replaced = match self {
            Self::Gelu | Self::Silu => "",
            Self::AddScaled => " for `x + k * y`",
            Self::AddQuotient => " for `x + y / z`",
            Self::AddProduct => " for `x + y * z`",
            Self::WeightedMean => " for the weighted mean",
            Self::Interpolate => " for `x + (y - x) * k`",
            Self::WriteToTarget => " on the last op in place of `copy_`",
        };
        format!("`{}`{replaced}", self.code())
    }
}
