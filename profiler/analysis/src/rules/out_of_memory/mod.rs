//! The rule `out-of-memory`: a request that an allocator refused, and what held the memory then.

mod advice;

use std::sync::Arc;

use dltop_trace::{ExitCause, FailedAlloc, NameId, Outcome, Resident, Role, StackId};
use serde::Serialize;

use super::{
    Category, Detector, FindingBuilder, Lifetime, Needs, Page, ProcessView, Rule, Scale, Spec,
};
use crate::memory::{Holder, Kinds, LineHolding, Picture, Provenance};
use crate::resolve::{Context, Event, ResolvedOp};
use crate::timeline::Part;
use crate::{Definitions, Evidence, Finding, OpSpan, Remedy, Site};

const RULE: Rule = Rule(&Spec {
    category: Category::Fault,
    needs: Needs::A_FAILURE,
    subject: "OOM",
    ..Spec::new(PAGE)
});

const PAGE: Page = Page {
    name: "out-of-memory",
    about: "An allocator refuses a request.",
    needs: "PyTorch",
    fires: "Torch's allocator for main memory or for a GPU raises an error. The finding has the \
            request, its line, and the tensors of that device by kind and by line. Failures that the \
            program catches and survives, as a search for a batch size does, are one more finding, \
            which fails no check.",
    quiet: "A failure that an op handles itself, as a convolution does when it tries algorithms. A \
            process that is killed: nothing in it can see why. Its report still has the last \
            picture of its memory.",
    saving: "None: it is a fault and not waste, so it ranks first.",
    before: "distances = (queries[:, None] - keys[None]).norm(dim=-1)",
    after: "distances = torch.cdist(queries, keys)",
};

/// A program has survived a failure once it has run so many ops or steps. Cleaning up takes a few.
const OPS_OF_A_SURVIVOR: u64 = 64;
const STEPS_OF_A_SURVIVOR: u64 = 2;
/// The lines that a finding lists.
const MAX_LINES: usize = 3;
/// Growth counts from the end of this step.
const WARM_UP_STEPS: u64 = 2;

/// What was known as a request failed.
#[derive(Clone, Debug, Serialize)]
struct Refusal {
    requested_bytes: u64,
    /// `cpu`, or `cuda:0`.
    device: String,
    /// The types of the op's first inputs.
    inputs: Vec<Arc<str>>,
    step: Option<u64>,
    /// The tensors on that device, and the lines that had most of them.
    held: Kinds,
    holders: Vec<LineHolding>,
    /// How much of that was allocated in steps that were not captured.
    unrecorded_bytes: u64,
    /// If much was, the tensors at the peak of the last step that was.
    last_captured_step: Option<Kinds>,
    /// By how much the tensors had grown from step to step.
    grown_bytes: u64,
    /// Of main memory: the process's own, and the most that it can have.
    anonymous_bytes: Option<u64>,
    limit_bytes: Option<u64>,
    /// Of a GPU: what its caching allocator had taken from the driver.
    reserved_bytes: Option<u64>,
    /// How many failures the finding stands for. The rest is of the latest.
    failures: u64,
    survived: bool,
}

#[derive(Clone)]
struct Failure {
    request: FailedAlloc,
    op: Option<NameId>,
    scope: Option<NameId>,
    refusal: Refusal,
    ops_since: u64,
    steps_since: u64,
}

#[derive(Clone, Default)]
pub(super) struct OutOfMemory {
    /// A failure whose op has not ended yet.
    in_op: Option<Failure>,
    /// The latest failure, and the one before it, which stands for all that the program has survived.
    latest: Option<Failure>,
    survived: Option<Failure>,
    exit: Option<ExitCause>,
    /// A loader's worker hands an error to its parent, and goes on whether that survives or not.
    is_worker: bool,
    resident: Option<Resident>,
    last_stack: Option<StackId>,
    last_captured_step: Option<Picture>,
    is_sampled: bool,
    steps: u64,
    /// The tensors' bytes at the end of the warm-up, and at the end of the latest step.
    after_steps: [u64; 2],
}

impl Detector for OutOfMemory {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = Option<ExitCause>;

    #[inline]
    fn event(&mut self, event: &Event, _: Part, context: &Context) {
        match event {
            Event::Op(op) => {
                self.last_stack = op.stack.or(self.last_stack);
                if self.in_op.is_some() || self.latest.is_some() {
                    self.op(op);
                }
            }
            Event::StepEnded(_) => {
                self.last_captured_step = Some(context.holdings.last_step().clone());
                self.count_steps(1, context);
            }
            Event::StepsCounted(counted) => self.count_steps(counted.steps, context),
            Event::Sampled(_) => self.is_sampled = true,
            Event::Resident(resident) => self.resident = Some(**resident),
            Event::Exiting(cause) => self.exit = Some(*cause),
            Event::FailedAlloc(request) => self.fail(request, context),
            _ => {}
        }
    }

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let mut all = self.clone();
        if let Some(failure) = all.in_op.take() {
            all.add(failure);
        }
        let has_gone_on = |failure: &mut Failure| {
            failure.ops_since >= OPS_OF_A_SURVIVOR || failure.steps_since >= STEPS_OF_A_SURVIVOR
        };
        if self.exit != Some(ExitCause::OutOfMemory)
            && !self.is_worker
            && let Some(latest) = all.latest.take_if(has_gone_on)
        {
            all.survive(latest);
        }
        [all.latest, all.survived].iter().flatten().filter_map(|it| finding(it, builder)).collect()
    }

    fn share(&self, _: &Definitions) -> Self::Shared {
        self.exit
    }

    /// A program that exits with success has caught its last failure too.
    fn check_run(processes: &mut [ProcessView<'_, Self::Shared>]) {
        for ProcessView { summary, shared, end, .. } in processes {
            // A launcher can succeed though its child has failed, and Python's status is not seen.
            let status = end.map(|end| (end.outcome, end.code));
            if status != Some((Outcome::Exited, 0)) || **shared != Some(ExitCause::Done) {
                continue;
            }
            let is_fatal = |it: &Finding| it.rule == RULE && !it.is_deliberate();
            while let Some(at) = summary.findings.iter().position(is_fatal) {
                let mut last = summary.findings.remove(at);
                let Some(mut refusal) = last.evidence.details::<Refusal>().cloned() else {
                    continue;
                };
                let earlier = summary.findings.extract_if(.., |it| {
                    it.rule == RULE && it.is_deliberate() && it.tests == last.tests
                });
                let failures =
                    earlier.filter_map(|it| Some(it.evidence.details::<Refusal>()?.failures));
                refusal.failures += failures.sum::<u64>();
                refusal.survived = true;
                (last.evidence, last.remedy) = (Evidence::new(1, refusal), Remedy::Deliberate);
                summary.findings.push(last);
            }
        }
    }
}

impl OutOfMemory {
    fn op(&mut self, op: &ResolvedOp) {
        if let Some(mut failure) = self.in_op.take_if(|it| it.request.thread == op.thread) {
            // An op that has raised an error has no results.
            if op.outputs.is_empty() {
                failure.request.stack = op.stack.or(failure.request.stack);
                (failure.op, failure.scope) = (Some(op.name), op.scope);
                let inputs = op.inputs.iter().take(MAX_LINES);
                failure.refusal.inputs = inputs.map(|input| input.tensor.text.clone()).collect();
                self.add(failure);
            }
        } else if let Some(latest) = &mut self.latest {
            latest.ops_since += u64::from(op.is_work());
        }
    }

    fn count_steps(&mut self, steps: u64, context: &Context) {
        let bytes = context.holdings.bytes();
        if self.steps < WARM_UP_STEPS {
            self.after_steps[0] = bytes;
        }
        self.after_steps[1] = bytes;
        self.steps = self.steps.saturating_add(steps);
        if let Some(latest) = &mut self.latest {
            latest.steps_since = latest.steps_since.saturating_add(steps);
        }
    }

    fn add(&mut self, mut failure: Failure) {
        match self.latest.take() {
            Some(latest) if self.is_worker => failure.refusal.failures += latest.refusal.failures,
            // The program has lived to ask again.
            Some(latest) => self.survive(latest),
            None => {}
        }
        self.latest = Some(failure);
    }

    fn survive(&mut self, mut failure: Failure) {
        failure.refusal.failures += self.survived.as_ref().map_or(0, |it| it.refusal.failures);
        failure.refusal.survived = true;
        self.survived = Some(failure);
    }

    fn fail(&mut self, request: &FailedAlloc, context: &Context) {
        self.is_worker = context.process.role == Role::Worker;
        let (pool, resident) = (request.device, self.resident.filter(|_| request.device.is_none()));
        let is_there = |holder: &Holder| holder.is_on_device == pool.is_some();
        let mut picture = context.holdings.picture(None).only(is_there);
        // The gauges do not say on which device unrecorded memory is, but a GPU's allocator does.
        if let Some(other @ 1..) =
            pool.and_then(|it| it.used_bytes.checked_sub(picture.kinds.total()))
        {
            let provenance =
                if self.is_sampled { Provenance::Unrecorded } else { Provenance::Allocated };
            let holder = Holder { provenance, is_on_device: true, ..Holder::default() };
            let rest = (Arc::new(holder), Kinds { other, ..Kinds::default() });
            picture = Picture::of(picture.parts.iter().cloned().chain([rest]));
        }
        let unrecorded_bytes = picture.kinds.other - picture.of_known_kind().other;
        let last_step = self.last_captured_step.as_ref().map(|step| step.only(is_there).kinds);
        let refusal = Refusal {
            requested_bytes: request.bytes,
            device: pool.map_or("cpu".to_owned(), |pool| format!("cuda:{}", pool.index)),
            inputs: Vec::new(),
            step: context.step,
            held: picture.kinds,
            holders: picture.by_line().into_iter().take(MAX_LINES).collect(),
            unrecorded_bytes,
            last_captured_step: last_step.filter(|_| unrecorded_bytes > picture.kinds.total() / 10),
            grown_bytes: self.after_steps[1].saturating_sub(self.after_steps[0]),
            anonymous_bytes: resident.map(|it| it.anonymous_bytes),
            limit_bytes: resident.and_then(|it| it.limit_bytes),
            reserved_bytes: pool.map(|it| it.reserved_bytes),
            failures: 1,
            survived: false,
        };
        let request = FailedAlloc { stack: request.stack.or(self.last_stack), ..*request };
        let failure =
            Failure { request, op: None, scope: None, refusal, ops_since: 0, steps_since: 0 };
        match request.is_in_op {
            true => self.in_op = Some(failure),
            false => self.add(failure),
        }
    }
}

fn finding(failure: &Failure, builder: &FindingBuilder<'_>) -> Option<Finding> {
    let definitions = builder.definitions;
    let stack = failure.request.stack?;
    let innermost =
        || definitions.frames(Some(stack)).next().map(|it| definitions.place(&it.location));
    let place = builder.place(stack).or_else(innermost)?;
    let op: Option<Arc<str>> = failure.op.map(|op| definitions.op(op).into());
    let spans = Vec::from_iter(op.clone().map(|op| OpSpan { place: place.clone(), op }));
    let sites = vec![Site { op, redundant: 0.0, ..Site::of_cause(place, "") }];
    let evidence = Evidence::new(1, failure.refusal.clone());
    let Scale { pid, capabilities, .. } = *builder.scale;
    Some(Finding {
        spans,
        remedy: if failure.refusal.survived { Remedy::Deliberate } else { Remedy::Manual },
        scope: failure.scope.map(|scope| definitions.name(scope)),
        ..Finding::new(RULE, evidence, sites, definitions.own_places(stack), pid, capabilities)
    })
}
