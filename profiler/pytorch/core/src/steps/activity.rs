//! The activities that have been found, and what each scope is known to be.

use std::ops::{Index, IndexMut};

use dltop_trace::{ActivityId, StepCause};
use foldhash::{HashMap, HashSet};

use super::evidence::Evidence;
use super::scope::Scope;
use crate::stack::Stack;

/// Further ones count as the last of these.
const MAX_ACTIVITIES: usize = 1 << 20;

/// What the passes of a scope are.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Role {
    /// They have shown nothing yet.
    #[default]
    Undecided,
    Steps(ActivityId),
    /// They hold whole step loops, as epochs do.
    Around,
    /// They are parts of the step around them, if there is one.
    Part,
}

/// Where a pass first called a module, and whether gradients were on.
pub(super) type FirstCall = (&'static Stack, bool);

pub(super) struct Activity {
    pub scope: Scope,
    pub stack: &'static Stack,
    /// What its own loop has done.
    pub evidence: Evidence,
    /// Whether its steps update weights, in its loop or just after it.
    pub trains: bool,
    /// Whether a backward pass has read what it computed.
    pub is_read: bool,
    pub steps: u64,
    pub captured_steps: u64,
    /// How often its loop has been entered.
    pub entries: u64,
    /// The ops of its captured steps but the first, with those inside others.
    pub captured_ops: u64,
    /// Their calls of outermost modules.
    pub captured_calls: u64,
    /// Whether its calls alone do not show where its passes begin, so that its iterator must.
    pub needs_iterator: bool,
    /// What its shortest captured step took. Any one step may have been held up.
    pub shortest_ns: u64,
    /// Whether only ops show where its passes begin: its calls all lie in an inner loop, and neither
    /// loop's iterator can be read.
    pub hides_its_passes: bool,
    /// The steps that have been estimated and not yet counted.
    pub estimate: f64,
    /// What its last two steps took after their last ops.
    pub tails_ns: [u64; 2],
    /// Whether the thread's next op or call followed at once when it last left its loop.
    pub ends_promptly: bool,
    /// How many windows have been begun for it.
    pub windows: u8,
    pub first_call: Option<FirstCall>,
    /// The passes of the same loop with gradients the other way round, as when one loop serves
    /// for training and for validation.
    pub twin: Option<ActivityId>,
}

impl Activity {
    pub fn is_bare(&self) -> bool {
        !self.evidence.intersects(Evidence::MODEL) && self.scope != Scope::Test
    }

    /// How many steps have so much of something, of which its captured steps had `total`.
    pub fn steps_with(&self, amount: u64, total: u64) -> f64 {
        amount as f64 * self.captured_steps.saturating_sub(1) as f64 / total.max(1) as f64
    }

    /// Whether its steps show between windows.
    pub fn is_marked(&self) -> bool {
        self.evidence.intersects(Evidence::MARKED) && !self.hides_its_passes
    }

    pub fn differentiates(&self) -> bool {
        self.evidence.contains(Evidence::BACKWARD)
    }

    pub fn cause(&self) -> StepCause {
        match self.scope {
            Scope::Test => StepCause::Test,
            _ if self.trains => StepCause::Optimizer,
            _ if self.is_bare() => StepCause::BareLoop,
            Scope::Handler(..) => StepCause::Call,
            Scope::Loop(_) | Scope::Unseen => StepCause::Loop,
        }
    }
}

#[derive(Default)]
pub(super) struct Activities {
    all: Vec<Activity>,
    /// For every scope that has been entered while ops were captured.
    pub roles: HashMap<Scope, Role>,
    /// The scopes that have been seen to make a second pass while ops were captured.
    pub repeating: HashSet<Scope>,
    /// The handlers that have run a step loop. Their other requests may yet be steps.
    pub holding_steps: HashSet<Scope>,
}

impl Activities {
    pub fn add(&mut self, scope: Scope, stack: &'static Stack, evidence: Evidence) -> ActivityId {
        if self.all.len() < MAX_ACTIVITIES {
            self.all.push(Activity {
                scope,
                stack,
                evidence,
                trains: false,
                is_read: false,
                steps: 0,
                captured_steps: 0,
                entries: 1,
                captured_ops: 0,
                captured_calls: 0,
                needs_iterator: false,
                shortest_ns: u64::MAX,
                hides_its_passes: false,
                estimate: 0.0,
                tails_ns: [0; 2],
                ends_promptly: false,
                windows: 0,
                first_call: None,
                twin: None,
            });
        }
        ActivityId(self.all.len() as u32 - 1)
    }

    pub fn role(&self, scope: Scope) -> Role {
        self.roles.get(&scope).copied().unwrap_or_default()
    }

    /// The activity that a pass of `id`'s loop belongs to.
    pub fn for_pass(
        &mut self,
        id: ActivityId,
        call: Option<FirstCall>,
        evidence: Evidence,
    ) -> ActivityId {
        let Some((stack, has_grad)) = call else { return id };
        let usual = *self[id].first_call.get_or_insert((stack, has_grad));
        if usual != (stack, !has_grad) || !has_grad && evidence.contains(Evidence::BACKWARD) {
            return id;
        }
        let twin = self[id].twin.unwrap_or_else(|| {
            self.add(self[id].scope, self[id].stack, Evidence::RUNS_A_MODEL | evidence)
        });
        *self[id].twin.insert(twin)
    }
}

impl Index<ActivityId> for Activities {
    type Output = Activity;

    fn index(&self, id: ActivityId) -> &Activity {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<ActivityId> for Activities {
    fn index_mut(&mut self, id: ActivityId) -> &mut Activity {
        &mut self.all[id.0 as usize]
    }
}
