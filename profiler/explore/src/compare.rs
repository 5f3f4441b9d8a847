//! Why a call was no repeat of the last one at its site.

use dltop_analysis::resolve::Operand;
use dltop_analysis::{StepTrace, TracedOp};
use dltop_trace::{Capabilities, OpFlags, Phase, Scalar, TensorFlags};

/// A longer chain of causes is given by its two ends.
const MAX_LINKS: usize = 4;

/// One step of an explanation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reason {
    /// The sentence.
    pub text: String,
    /// The position of the op that it points to.
    pub op: Option<usize>,
}

/// Compares an op with the last call at its site, and follows what differed back to its cause.
pub fn why_not_a_repeat(trace: &StepTrace, op: usize) -> Vec<Reason> {
    let (ops, call) = (&trace.ops, &trace.ops[op]);
    let only = |text: &str| vec![Reason { text: text.to_owned(), op: None }];
    if !trace.capabilities.contains(Capabilities::IDENTITY) {
        return only("This trace does not say which tensors were equal.");
    }
    if call.flags.contains(OpFlags::REFUTED) {
        return only(
            "Its lineage was that of an earlier call, but its bytes differed: something wrote to an input unseen.",
        );
    }
    let earlier = (0..op).rfind(|&at| ops[at].shares_a_site_with(call));
    let Some(earlier) = earlier.filter(|&at| ops[at].value != call.value) else {
        return only(match call.repeats() {
            true => "It has the same inputs and arguments as an earlier call.",
            false => "No earlier call at this site is in this step or the recorded one before it.",
        });
    };
    let when = if earlier < trace.first { "in the step before" } else { "earlier in this step" };
    let mut reasons = vec![Reason {
        text: format!("Compared with the last call here, {when}:"),
        op: Some(earlier),
    }];
    let mut pair = Some((earlier, op));
    while let Some((old, new)) = pair {
        let (text, op, next) = difference(trace, old, new);
        reasons.push(Reason { text, op });
        // Producers come before their readers, so the chain ends.
        pair = next.filter(|&(_, producer)| producer < new);
    }
    if let Some(hidden @ 2..) = (reasons.len() - 1).checked_sub(MAX_LINKS) {
        let between =
            Reason { text: format!("… and so on through {hidden} more ops …"), op: None };
        reasons.splice(MAX_LINKS - 1..MAX_LINKS - 1 + hidden, [between]);
    }
    reasons
}

/// What differs between two calls, the op to blame, and the two calls that made the difference.
type Difference = (String, Option<usize>, Option<(usize, usize)>);

fn difference(trace: &StepTrace, old: usize, new: usize) -> Difference {
    let (before, after) = (&trace.ops[old], &trace.ops[new]);
    let name = after.short_name();
    let last = |text: String| (text, Some(new), None);
    if before.inputs.len() != after.inputs.len() {
        let (was, is) = (before.inputs.len(), after.inputs.len());
        return last(format!("`{name}` was given {is} tensors, where it had been given {was}."));
    }
    if let Some(((position, was), (_, is))) =
        before.scalars.iter().zip(&after.scalars).find(|(was, is)| !is_same(was.1, is.1))
    {
        let (was, is) = (scalar(*was), scalar(*is));
        return last(format!("Argument {} of `{name}` was {was}, and is now {is}.", position + 1));
    }
    let inputs = || before.inputs.iter().zip(&after.inputs).zip(1..);
    if let Some(((was, is), number)) =
        inputs().find(|((was, is), _)| was.identity() != is.identity())
    {
        let subject = format!("Input {number} of `{name}`, {},", is.tensor.text);
        return other_value(trace, &subject, was, is);
    }
    if let Some((how, number)) =
        inputs().find_map(|((was, is), at)| Some((other_view(was, is)?, at)))
    {
        return last(format!("Input {number} of `{name}` is the same memory, but {how}."));
    }
    last(if after.flags.contains(OpFlags::IMPURE) {
        format!(
            "`{name}` counts as new each time: it is random or uninitialised, or it reads memory that \
             is written unseen, as by NumPy."
        )
    } else {
        format!(
            "`{name}` had equal tensors and numbers. What differs is not in the trace: a type, a \
             string, or a mode such as autocast or no_grad."
        )
    })
}

fn other_value(trace: &StepTrace, subject: &str, was: &Operand, is: &Operand) -> Difference {
    let Some(producer) = is.from else {
        let cause = "is another tensor from outside: data, or memory that can change unseen.";
        return (format!("{subject} {cause}"), None, None);
    };
    let op = &trace.ops[producer];
    let writes_over = |input: &Operand| input.is_written() && input.identity() == was.identity();
    if op.phase == Phase::Optimizer && op.writes() {
        return (format!("{subject} was written by the optimiser's {}.", at(op)), is.from, None);
    }
    if op.inputs.iter().any(writes_over) {
        return (format!("{subject} was written in between by {}.", at(op)), is.from, None);
    }
    let verb = if op.writes() { "was written by" } else { "comes from" };
    match was.from.map(|earlier| (earlier, &trace.ops[earlier])) {
        Some((earlier, other)) if earlier != producer && other.shares_a_site_with(op) => (
            format!("{subject} {verb} {}, which differed.", at(op)),
            is.from,
            Some((earlier, producer)),
        ),
        Some((earlier, _)) if earlier == producer => {
            (format!("{subject} is another of the results of {}.", at(op)), is.from, None)
        }
        Some((_, other)) => (
            format!("{subject} {verb} {}, and had come from {}.", at(op), at(other)),
            is.from,
            None,
        ),
        None => (format!("{subject} {verb} {}.", at(op)), is.from, None),
    }
}

fn other_view(was: &Operand, is: &Operand) -> Option<String> {
    let (old, new) = (&was.tensor, &is.tensor);
    let needs_gradient = |input: &Operand| input.flags.contains(TensorFlags::REQUIRES_GRAD);
    if old.text != new.text {
        Some(format!("seen as {} where it was {}", new.text, old.text))
    } else if was.offset != is.offset {
        Some(format!("another slice: it starts at element {}, not {}", is.offset, was.offset))
    } else if old.strides != new.strides {
        Some(format!("with strides {:?} where they were {:?}", new.strides, old.strides))
    } else {
        (needs_gradient(was) != needs_gradient(is))
            .then(|| "only one of the two calls needs its gradient".to_owned())
    }
}

fn at(op: &TracedOp) -> String {
    let place = op.place().map(|place| format!(" at {place}")).unwrap_or_default();
    format!("`{}`{place}", op.short_name())
}

fn is_same(a: Scalar, b: Scalar) -> bool {
    match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

/// An op's other arguments, with the items of a list in brackets.
pub fn arguments(op: &TracedOp) -> String {
    let argument = |items: &[(u8, Scalar)]| {
        let list = items.iter().map(|(_, item)| scalar(*item)).collect::<Vec<_>>().join(", ");
        if items.len() > 1 { format!("[{list}]") } else { list }
    };
    op.scalars.chunk_by(|a, b| a.0 == b.0).map(argument).collect::<Vec<_>>().join(", ")
}

fn scalar(value: Scalar) -> String {
    match value {
        Scalar::Bool(flag) => flag.to_string(),
        Scalar::Int(number) => number.to_string(),
        Scalar::Float(number) => format!("{number:?}"),
    }
}
