//! A refused request in words, with the change that would make most room.

use super::Refusal;
use crate::finding::Details;
use crate::memory::{Kinds, MemoryKind};
use crate::{Advice, Finding, text};

/// About what Python, torch and the usual libraries take before a program has loaded anything.
const LIBRARY_BYTES: u64 = 1 << 30;

fn size(bytes: u64) -> String {
    text::bytes(bytes as f64)
}

impl Details for Refusal {
    fn advice(&self, finding: &Finding) -> Advice {
        let request = size(self.requested_bytes);
        let memory = match self.reserved_bytes {
            Some(_) => format!("on {}", self.device),
            None => "of main memory".to_owned(),
        };
        let step = self.step.map(|step| format!(" in step {step}")).unwrap_or_default();
        let title = match (self.survived, self.failures) {
            (false, _) => format!("a request for {request} {memory} fails{step}"),
            (true, 1) => {
                format!("a request for {request} {memory} fails{step}, and the program goes on")
            }
            (true, failures) => format!(
                "{failures} requests fail, the last for {request} {memory}, and the program goes on"
            ),
        };
        let op = finding.site().op.as_ref().map(|op| match self.inputs.join(", ") {
            inputs if inputs.is_empty() => format!("`{op}` "),
            inputs => format!("`{op}` of {inputs} "),
        });
        let mut advice =
            Advice::new(title, format!("{}asks for {request}", op.unwrap_or_default()));

        let held = match self.held.total() {
            0 => "no tensor had memory there".to_owned(),
            total => {
                let other = self.held.other - self.unrecorded_bytes;
                let unknown = Some(self.unrecorded_bytes).filter(|&bytes| bytes > 0);
                let unknown = unknown.map(|bytes| format!("of unknown kind {}", size(bytes)));
                let parts = [Kinds { other, ..self.held }.list()].into_iter().chain(unknown);
                let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
                format!("tensors had {}: {}", size(total), parts.join(", "))
            }
        };
        advice = advice.note("held", held);
        if !self.holders.is_empty() {
            let lines =
                self.holders.iter().map(|it| format!("{} {}", it.name(), size(it.kinds.total())));
            advice = advice.note("most by", lines.collect::<Vec<_>>().join(", "));
        }
        if let Some(step) = self.last_captured_step {
            let sentence = format!(
                "this step was not captured whole; an earlier one peaked with {}",
                step.list()
            );
            advice = advice.note("sampled", sentence);
        }
        if let Some(reserved) = self.reserved_bytes {
            advice = advice.note("device", format!("torch had reserved {}", size(reserved)));
        }
        if let (Some(own), Some(limit)) = (self.anonymous_bytes, self.limit_bytes) {
            let sentence = format!("it had {} of its own, of {} at most", size(own), size(limit));
            advice = advice.note("process", sentence);
        }
        let (hint, suggestion) = self.help();
        match self.survived {
            false => advice.help(hint, suggestion),
            true => advice.help(
                "nothing, if it is on purpose",
                format!(
                    "the program caught the error, so nothing needs to change if it searches for a \
                     size that fits; otherwise, {suggestion}"
                ),
            ),
        }
    }
}

impl Refusal {
    /// What would make most room, in a few words and in a sentence.
    fn help(&self) -> (&'static str, String) {
        let (request, held) = (self.requested_bytes, self.held.total());
        let kinds = self.last_captured_step.unwrap_or(self.held);
        let outside = self.anonymous_bytes.unwrap_or(0).saturating_sub(held);
        let is_mostly_outside = outside > held.max(request).saturating_add(LIBRARY_BYTES);
        let smaller = "check the shapes at this line for a broadcast or a size that is not meant, \
                       or else compute it in slices";
        if self.limit_bytes.is_some_and(|limit| request > limit) {
            return (
                "ask for less",
                format!("no saving elsewhere can make room for it: {smaller}"),
            );
        }
        if let Some(idle) = self.reserved_bytes.map(|reserved| reserved.saturating_sub(held))
            && idle >= request.max(held / 10)
        {
            let sentence = format!(
                "{} was reserved and free, but in pieces that are too small: set \
                 `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`",
                size(idle)
            );
            return ("avoid fragmentation", sentence);
        }
        if request >= held && !is_mostly_outside {
            return (
                "ask for less",
                format!("the request is larger than all that was held: {smaller}"),
            );
        }
        if is_mostly_outside {
            let sentence = format!(
                "{} of the process is no tensor's: look at NumPy arrays and Python objects, such as \
                 a dataset that is loaded whole",
                size(outside)
            );
            return ("keep less outside torch", sentence);
        }
        if self.grown_bytes > held / 2 {
            let sentence = format!(
                "tensors have grown by {} from step to step: keep fewer results, and detach those \
                 that are kept",
                size(self.grown_bytes)
            );
            return ("stop the growth", sentence);
        }
        let (hint, change) = match kinds.largest() {
            MemoryKind::Activations => (
                "save fewer activations",
                "use smaller batches and accumulate their gradients, or checkpoint activations; if no \
                 backward pass follows, use `torch.no_grad()`",
            ),
            MemoryKind::Optimizer => (
                "keep less optimiser state",
                "use an optimiser with less state, shard it over ranks, or train fewer parameters",
            ),
            MemoryKind::Gradients => (
                "keep fewer gradients",
                "call `zero_grad()` before the forward pass, or train fewer parameters",
            ),
            MemoryKind::Parameters => (
                "make the weights smaller",
                "use a narrower type, shard the model, or drop copies of it that are not needed",
            ),
            MemoryKind::Other => (
                "keep fewer tensors",
                "use smaller batches, or free what the lines above have allocated once it is used",
            ),
        };
        (hint, format!("most is held by {}: {change}", kinds.largest().name()))
    }
}
