//! What an op does to its arguments, from the text of its schema and a few exceptions.

use dltop_trace::OpFlags;

/// An argument's bit in a mask. Arguments past the last bit share it.
pub(super) fn bit(position: usize) -> u64 {
    1 << position.min(63)
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Effect {
    #[default]
    Ordinary,
    /// Its input's memory is, or will be, shared with code outside torch.
    Exposes,
    /// Its result has the same bytes as its input, and another place in autograd.
    Detaches,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Schema {
    pub flags: OpFlags,
    pub effect: Effect,
    writes: u64,
    /// Running statistics, which are written without saying so.
    updates: u64,
    is_random: bool,
    /// If one of these arguments is zero or false, the op is not random and updates no statistics.
    switches: u64,
    /// The floats that are settings of a layer, which programs do not vary by a millionth.
    settings: u64,
}

impl Schema {
    /// Reads `aten::add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)`.
    pub fn parse(text: &str) -> Self {
        let parts = text.strip_prefix("aten::").and_then(|text| text.split_once('('));
        let Some((name, arguments)) = parts else { return Self::opaque() };
        let name = name.split('.').next().unwrap_or_default();
        let mut schema = Self {
            is_random: name.starts_with("rand")
                || name.contains("dropout")
                || name.contains("rrelu"),
            ..Self::default()
        };
        let arguments = split_list(arguments).into_iter().filter(|argument| *argument != "*");
        for (position, argument) in arguments.enumerate() {
            let declaration = argument.split('=').next().unwrap_or_default();
            let (kind, argument_name) = declaration.rsplit_once(' ').unwrap_or_default();
            let bit_if = |condition: bool| if condition { bit(position) } else { 0 };
            let is_rate = argument_name.starts_with("dropout")
                || argument_name == "p" && name.contains("dropout");
            schema.is_random |= kind.starts_with("Generator") || is_rate;
            schema.writes |= bit_if(kind.contains('!'));
            schema.updates |=
                bit_if(argument_name.starts_with("running_") && !name.contains("backward"));
            schema.switches |= bit_if(
                is_rate || ["train", "training", "use_input_stats"].contains(&argument_name),
            );
            schema.settings |= bit_if(
                is_rate
                    || name.contains("_norm") && ["eps", "momentum"].contains(&argument_name)
                    || name.contains("attention") && argument_name == "scale",
            );
        }
        match name {
            // `numpy()` and `tolist()` show only as the first; `from_numpy` as the second.
            "resolve_conj" | "lift_fresh" | "lift" | "set_" => schema.effect = Effect::Exposes,
            "detach" | "detach_" | "data" => schema.effect = Effect::Detaches,
            "cat" | "concat" | "concatenate" => schema.flags = OpFlags::CONCAT,
            "item" | "_local_scalar_dense" => schema.flags = OpFlags::HOST_READ,
            // A kernel that the trace does not show often adds into zeros.
            _ if name.contains("empty") || name.contains("zeros") || name == "from_file" => {
                schema.flags = OpFlags::BLANK | OpFlags::IMPURE;
            }
            _ => {}
        }
        schema
    }

    /// The schema of a custom op, which may write any argument and return anything.
    pub fn opaque() -> Self {
        Self { flags: OpFlags::OPAQUE | OpFlags::IMPURE, writes: u64::MAX, ..Self::default() }
    }

    /// The arguments written by a call in which `zeros` are zero or false.
    pub fn writes(&self, zeros: u64) -> u64 {
        self.writes | if self.switches & zeros == 0 { self.updates } else { 0 }
    }

    /// Whether such a call's result may differ from that of another that looks the same, as it may
    /// if the file has `rounded` an argument.
    pub fn varies(&self, zeros: u64, rounded: u64) -> bool {
        self.flags.contains(OpFlags::OPAQUE)
            || self.is_random && self.switches & zeros == 0
            || rounded & !self.settings != 0
    }
}

/// The items of a list up to its closing bracket, split at the commas outside other brackets.
pub(super) fn split_list(text: &str) -> Vec<&str> {
    let (mut items, mut start, mut depth) = (Vec::new(), 0, 0_usize);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'(' | b'[' => depth += 1,
            b')' | b']' if depth > 0 => depth -= 1,
            b',' | b')' | b']' if depth == 0 => {
                items.push(text[start..at].trim());
                start = at + 1;
                if byte != b',' {
                    break;
                }
            }
            _ => {}
        }
    }
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_and_randomness_follow_the_arguments() {
        let out = Schema::parse(
            "aten::mm.out(Tensor self, Tensor mat2, *, Tensor(a!) out) -> Tensor(a!)",
        );
        assert_eq!((out.writes(0), out.varies(0, 0)), (bit(2), false));
        let norm = Schema::parse(
            "aten::batch_norm(Tensor input, Tensor? running_mean, Tensor? running_var, bool training) -> Tensor",
        );
        assert_eq!([norm.writes(0), norm.writes(bit(3))], [bit(1) | bit(2), 0]);
        let dropout = Schema::parse("aten::dropout(Tensor input, float p, bool train) -> Tensor");
        assert_eq!([0, bit(1), bit(2)].map(|zeros| dropout.varies(zeros, 0)), [true, false, false]);
        let custom = Schema::parse("mine::scale(Tensor x) -> Tensor");
        assert!(custom.varies(0, 0) && custom.writes(0) & bit(0) != 0);
    }
}
