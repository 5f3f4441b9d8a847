//! Reads the words of `torch.compile`: the guards that fail, and the reasons for graph breaks.

use serde::Serialize;

/// What a failed guard shows to have changed since the last compilation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Varied {
    /// The length of a tensor's axis.
    Shape,
    /// A tensor's strides.
    Strides,
    /// The length of a list, or the keys of a dict.
    Length,
    /// A Python number.
    Number,
    /// Another Python value, such as a string.
    Value,
    /// An object's class, or a tensor's dtype, device or number of axes.
    Type,
    /// Which function, module or other object it is.
    Object,
    /// Gradients, autocast, or a module's training flag. A program has only a few modes.
    Mode,
    /// Something else.
    Other,
}

/// A guard that has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Guard {
    /// What it is about.
    pub varied: Varied,
    /// The expression that it checks, if that has a name in the source.
    pub subject: Option<String>,
    /// The axis of that tensor.
    pub axis: Option<u32>,
    /// The guard, with variables spelt as in the source.
    #[serde(rename = "guard")]
    pub text: String,
}

impl Guard {
    /// Reads a guard as torch describes it.
    pub fn parse(text: &str) -> Self {
        let text = as_in_the_source(text);
        let (varied, subject, axis) = classify(&text);
        // Dynamo names what lay on the stack at a graph break.
        let subject = subject.filter(|it| !it.is_empty() && !it.starts_with("___"));
        Self { varied, subject: subject.map(str::to_owned), axis, text }
    }
}

fn classify(text: &str) -> (Varied, Option<&str>, Option<u32>) {
    let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let number_after = |prefix: &str| {
        text.split_once(prefix)?.1.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
    };
    let argument = |function: &str| Some(expression(text.split_once(function)?.1));
    if let Some((tensor, mismatch)) =
        text.strip_prefix("tensor '").and_then(|it| it.split_once("' "))
    {
        let varied = match mismatch.split(' ').next() {
            Some("size") => Varied::Shape,
            Some("stride") => Varied::Strides,
            Some("requires_grad") => Varied::Mode,
            Some("dispatch") if is_on_one_device(mismatch) => Varied::Mode,
            _ => Varied::Type,
        };
        return (varied, Some(tensor), number_after("at index "));
    }
    let left = expression(text);
    let is_flag = |it: &&str| it.ends_with(".training");
    if text.starts_with("GLOBAL_STATE") {
        (Varied::Mode, None, None)
    } else if let Some(flag) = argument("_id(").or(Some(left)).filter(is_flag) {
        (Varied::Mode, Some(flag), None)
    } else if let Some((before, _)) = text.split_once(".size()[") {
        (Varied::Shape, before.rsplit([' ', '(']).next(), number_after(".size()["))
    } else if let Some((before, _)) = text.split_once(".stride()[") {
        (Varied::Strides, before.rsplit([' ', '(']).next(), None)
    } else if text.starts_with("len(") || has(&["tuple_iterator_len("]) {
        (Varied::Length, argument("len("), None)
    } else if has(&["KeyError on", "IndexError on", ".keys(", "dict_contains", "dict_keys"]) {
        (Varied::Length, None, None)
    } else if has(&["___check_type_id("]) {
        (Varied::Type, argument("_id("), None)
    } else if has(&["___check_obj_id("]) {
        (Varied::Object, argument("_id(").map(|it| it.trim_end_matches(".__code__")), None)
    } else if has(&["deallocated", "BACKEND_MATCH", "___check_current_backend"]) {
        (Varied::Object, None, None)
    } else if text.ends_with(" None") || text.starts_with("expected type of") {
        (Varied::Type, text.ends_with(" None").then_some(left), None)
    } else if let Some(value) = text[left.len()..].strip_prefix(" == ") {
        let varied = if value.parse::<f64>().is_ok() { Varied::Number } else { Varied::Value };
        (varied, Some(left), None)
    } else {
        (Varied::Other, None, None)
    }
}

/// Whether two sets of dispatch keys have the same first one, and so differ as under `inference_mode`.
fn is_on_one_device(mismatch: &str) -> bool {
    let mut sets = mismatch.split("DispatchKeySet(").skip(1).map(expression);
    sets.next() == sets.next()
}

/// The expression that a text starts with.
fn expression(text: &str) -> &str {
    let mut depth = 0_u32;
    let end = text.find(|character| {
        let ends = depth == 0 && matches!(character, ' ' | ',' | ')' | ']');
        match character {
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        ends
    });
    &text[..end.unwrap_or(text.len())]
}

/// Turns `L['self']._modules['norm']` into `self.norm`.
fn as_in_the_source(text: &str) -> String {
    let lookups = [
        ("L['", ""),
        ("G['", ""),
        ("._modules['", "."),
        ("._parameters['", "."),
        ("._buffers['", "."),
    ];
    lookups.into_iter().fold(text.to_owned(), |text, (opening, replacement)| {
        let (mut done, mut rest) = (String::new(), &*text);
        while let Some((before, after)) = rest.split_once(opening)
            && let Some((name, after)) = after.split_once("']")
        {
            if replacement.is_empty() && before.ends_with(|it: char| it.is_alphanumeric()) {
                done.extend([before, opening, name, "']"]);
            } else {
                done.extend([before, replacement, name]);
            }
            rest = after;
        }
        done + rest
    })
}

/// What a graph break is due to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Obstacle {
    /// The program asks for the break.
    Deliberate,
    /// A branch on a tensor's value.
    Branch,
    /// A tensor's value is read into Python.
    HostRead,
    /// A result whose shape depends on the data.
    DynamicShape,
    /// Printing or logging.
    Output,
    /// A backward pass.
    Backward,
    /// Something else that Dynamo cannot trace.
    Other,
}

impl Obstacle {
    /// Reads the reason that torch gives.
    pub fn of(reason: &str) -> Self {
        let kinds: [(Self, &[&str]); 6] = [
            (
                Self::Deliberate,
                &["graph_break()", "function graph_break", ".disable()", "skip_frame()"],
            ),
            (
                Self::Branch,
                &[
                    "generic_jump",
                    "data-dependent branching",
                    "data dependent jump",
                    "dynamic control flow",
                ],
            ),
            (Self::HostRead, &["tensor.item", "tolist", "_local_scalar_dense"]),
            (Self::DynamicShape, &["dynamic shape operator"]),
            (Self::Output, &["`print`", ": print ", "(print)", "logger", "logging"]),
            (Self::Backward, &["tensor.backward"]),
        ];
        let reason = reason.to_lowercase();
        let fits = |(_, words): &(Self, &[&str])| words.iter().any(|word| reason.contains(word));
        kinds.into_iter().find(fits).map_or(Self::Other, |(kind, _)| kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guards_of_old_and_new_versions_say_what_varied() {
        use Varied::*;
        let keys =
            "tensor 'x' dispatch key set mismatch. expected DispatchKeySet(CPU, AutogradCPU)";
        for (text, varied, subject, axis) in [
            ("tensor 'x' size mismatch at index 1. expected 4, actual 5", Shape, "x", Some(1)),
            ("tensor 'L['b']['id']' size mismatch at index 0.", Shape, "b['id']", Some(0)),
            ("tensor '___stack0' size mismatch at index 0.", Shape, "", Some(0)),
            ("2 <= L['x'].size()[0]", Shape, "x", Some(0)),
            ("tensor 'x' stride mismatch at index 0. expected 4", Strides, "x", Some(0)),
            ("tensor 'x' dtype mismatch. expected Float, actual Double", Type, "x", None),
            (&format!("{keys}, actual DispatchKeySet(CPU)"), Mode, "x", None),
            (&format!("{keys}, actual DispatchKeySet(CUDA)"), Type, "x", None),
            ("len(L['history']) == 2", Length, "history", None),
            ("s._modules['d'].training == True", Mode, "s.d.training", None),
            ("___check_obj_id(L['s'].training, 1399)", Mode, "s.training", None),
            ("GLOBAL_STATE changed: grad_mode", Mode, "", None),
            ("L['self'].scale == 1.5", Number, "self.scale", None),
            ("URL['a'] == '…'", Value, "URL['a']", None),
            ("___check_type_id(v, 140), type=<class 'float'>", Type, "v", None),
            ("___check_obj_id(g.__code__, 140), type=<class 'code'>", Object, "g", None),
            ("mask is None", Type, "mask", None),
            ("", Other, "", None),
        ] {
            let guard = Guard::parse(text);
            let found = (guard.varied, guard.subject.as_deref().unwrap_or(""), guard.axis);
            assert_eq!(found, (varied, subject, axis), "{text}");
        }
    }

    #[test]
    fn reasons_of_old_and_new_versions_say_what_is_in_the_way() {
        for (reason, obstacle) in [
            ("generic_jump TensorVariable()", Obstacle::Branch),
            (
                "Unsupported Tensor.item() call with capture_scalar_outputs=False",
                Obstacle::HostRead,
            ),
            ("builtin: print [<class 'ConstantVariable'>] True", Obstacle::Output),
            ("Call to `torch._dynamo.graph_break()`: User-inserted", Obstacle::Deliberate),
            ("call torch._dynamo.disable() wrapped function <function f>", Obstacle::Deliberate),
            ("Unsupported method call", Obstacle::Other),
        ] {
            assert_eq!(Obstacle::of(reason), obstacle, "{reason}");
        }
    }
}
