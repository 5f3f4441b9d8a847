//! How a device spent some steps.

macro_rules! device_time {
    ($($(#[$doc:meta])* $visibility:vis $field:ident,)*) => {
        /// How a process's GPUs spent a step, or several together. Overlaps count once.
        ///
        /// There a step lasts until the last kernel that it launched has ended, and the next one
        /// begins no sooner. What the recorder adds to it is left out.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct DeviceTime {
            $($(#[$doc])* $visibility $field: u64,)*
        }

        impl DeviceTime {
            pub(super) fn add(&mut self, other: &Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
            }
        }
    };
}

device_time! {
    /// The number of steps. A run with none counts as one.
    pub steps,
    /// The time on the clock.
    pub duration_ns,
    /// The time in which work is known to have been running or queued.
    pub queued_ns,
    /// The part of that in which kernels of the model ran.
    pub forward_ns,
    /// The same for gradients.
    pub backward_ns,
    /// The same for the optimiser.
    pub optimizer_ns,
    /// The time in which no work is known of, so that the host held the step up.
    pub starved_ns,
    /// The part of that in which the host waited for a batch.
    pub starved_for_input_ns,
    /// How often the host waited for a device.
    pub waits,
    /// How long it waited.
    pub wait_ns,
    /// The parts of `starved_ns` in which the host was in an op of the device's, and in one of its own.
    pub(super) starved_in_launches_ns,
    pub(super) starved_in_host_ops_ns,
    /// How much device time could go before the host would hold the steps up.
    pub(super) lead_ns,
    /// Its kernels, copies and fills, or the ops that events timed.
    pub kernels,
    /// Those of them that only events timed.
    pub(super) untraced,
    pub(super) busy_ns,
    pub(super) communication_ns,
    pub(super) exposed_communication_ns,
}

/// What only a trace of every kernel shows. Of a process's several devices, the busiest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TracedTime {
    /// The time in which anything ran.
    pub busy_ns: u64,
    /// The rest.
    pub idle_ns: u64,
    /// The part of the busy time in which it communicated.
    pub communication_ns: u64,
    /// The part of that in which nothing else ran.
    pub exposed_communication_ns: u64,
    /// The time less that part, which may be spent waiting for other ranks.
    pub own_ns: u64,
}

/// What a run on a GPU mostly waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bound {
    /// The device's own work.
    Device,
    /// The host's calls of ops.
    Launch,
    /// Batches.
    Input,
    /// Other ranks.
    Communication,
    /// Other work of the host's.
    Host,
}

impl DeviceTime {
    /// `None` if events timed any of its work, since they miss some.
    pub fn traced(&self) -> Option<TracedTime> {
        let &Self { duration_ns, busy_ns, communication_ns, exposed_communication_ns, .. } = self;
        (self.untraced == 0).then_some(TracedTime {
            busy_ns,
            idle_ns: duration_ns.saturating_sub(busy_ns),
            communication_ns,
            exposed_communication_ns,
            own_ns: duration_ns.saturating_sub(exposed_communication_ns),
        })
    }

    /// A time for each of its steps.
    pub fn per_step(&self, total: u64) -> f64 {
        total as f64 / self.steps.max(1) as f64
    }

    /// What share of it a time is.
    pub fn share(&self, time_ns: u64) -> f64 {
        (time_ns as f64 / self.duration_ns.max(1) as f64).min(1.0)
    }

    /// The time for which something held it up. It does not tell launching from the host's other work.
    pub fn held_up_ns(&self, bound: Bound) -> u64 {
        let communication_ns = self.traced().map_or(0, |it| it.exposed_communication_ns);
        match bound {
            Bound::Device => self.queued_ns.saturating_sub(communication_ns),
            Bound::Communication => communication_ns,
            Bound::Input => self.starved_for_input_ns,
            Bound::Launch | Bound::Host => {
                self.starved_ns.saturating_sub(self.starved_for_input_ns)
            }
        }
    }

    /// The time in which work that no event timed may or may not have been running.
    pub fn unknown_ns(&self) -> u64 {
        self.duration_ns.saturating_sub(self.queued_ns).saturating_sub(self.starved_ns)
    }
}
