//! What a finding rests on. Each rule has a type of its own for what it has measured.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::Value;

use super::{Advice, Finding};

/// What one rule has measured for a finding. Its fields are `evidence.details` in the JSON report.
pub(crate) trait Details: Serialize + Any + Debug + Send + Sync {
    /// Puts a finding that has these details into words.
    fn advice(&self, finding: &Finding) -> Advice;
}

/// [`Details`] of any type. `Serialize` is generic, so `dyn Details` cannot exist.
trait AnyDetails: Any + Debug + Send + Sync {
    fn advice(&self, finding: &Finding) -> Advice;
    fn json(&self) -> Value;
}

impl<T: Details> AnyDetails for T {
    fn advice(&self, finding: &Finding) -> Advice {
        Details::advice(self, finding)
    }

    fn json(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}

/// Why a finding is known to be true.
#[derive(Clone, Debug, Serialize)]
pub struct Evidence {
    /// The steps in which it was seen.
    pub steps: u64,
    /// The steps in which bytes were compared too. They never differed.
    pub confirmed_steps: u64,
    #[serde(serialize_with = "serialize_details")]
    details: Arc<dyn AnyDetails>,
}

impl Evidence {
    pub(crate) fn new(steps: u64, details: impl Details) -> Self {
        Self { steps, confirmed_steps: 0, details: Arc::new(details) }
    }

    /// What the rule has measured, if that is a `T`, such as a [`NanOrigin`](crate::NanOrigin).
    pub fn details<T: Any>(&self) -> Option<&T> {
        let details: &dyn Any = &*self.details;
        details.downcast_ref()
    }

    pub(super) fn advice(&self, finding: &Finding) -> Advice {
        self.details.advice(finding)
    }
}

fn serialize_details<S: Serializer>(
    details: &Arc<dyn AnyDetails>,
    out: S,
) -> Result<S::Ok, S::Error> {
    details.json().serialize(out)
}
