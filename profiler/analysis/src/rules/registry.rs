//! Turns the list of detectors into code that drives them all.

use super::builder::Basis;
use super::{Detector, FindingBuilder, Lifetime};
use crate::Finding;
use crate::definitions::Definitions;
use crate::graph::Graph;
use crate::timeline::Part;

/// The instances of one detector in one process, each with the steps that it has checked.
#[derive(Clone, Default)]
pub(super) struct Instances<D>([(D, Basis); 3]);

impl<D: Detector> Instances<D> {
    #[inline]
    fn index(part: Part) -> usize {
        if D::LIFETIME == Lifetime::Part { part as usize } else { 0 }
    }

    pub fn of(&self, part: Part) -> &D {
        &self.0[Self::index(part)].0
    }

    #[inline]
    pub fn of_mut(&mut self, part: Part) -> &mut D {
        &mut self.0[Self::index(part)].0
    }

    pub fn check(&mut self, graph: &Graph, definitions: &Definitions) {
        let part = graph.interval.part;
        if D::LIFETIME == Lifetime::Part && part != Part::LaterSteps {
            let later = self.of_mut(Part::LaterSteps);
            if !graph.interval.is_step() {
                later.observe(graph);
            }
            later.note_callers(graph, definitions);
        }
        let (detector, basis) = &mut self.0[Self::index(part)];
        if detector.can_check(graph) {
            basis.add(&graph.interval);
            detector.check(graph, definitions);
        } else {
            detector.observe(graph);
            detector.note_callers(graph, definitions);
        }
    }

    pub fn gap(&mut self) {
        self.0.iter_mut().for_each(|(detector, _)| detector.gap());
    }

    pub fn withdraw_steps(&mut self) {
        match D::LIFETIME {
            Lifetime::Part => {
                self.0[Part::WarmUp as usize] = Default::default();
                self.0[Part::LaterSteps as usize] = Default::default();
            }
            Lifetime::Process => self.0[0].0.withdraw_steps(),
        }
    }

    pub fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        let (detector, basis) = &self.0[Self::index(builder.scale.part)];
        builder.begin_detector(basis);
        detector.findings(builder)
    }
}

/// Declares `RULES`, `Detectors` and `Shared`.
///
/// A list of `dyn Detector` would need no macro, but every event would then cost a call for each
/// rule, though few rules read events.
macro_rules! registry {
    ($($module:ident::$detector:ident,)*) => {
        const RULES: &[&[Rule]] = &[$($module::$detector::RULES,)*];

        /// Every detector of one process. Each method calls its namesake in [`Detector`].
        #[derive(Clone, Default)]
        pub(crate) struct Detectors {
            $($module: registry::Instances<$module::$detector>,)*
        }

        /// What the detectors keep of one process for [`check_run`].
        #[derive(Clone)]
        pub(crate) struct Shared {
            $($module: <$module::$detector as Detector>::Shared,)*
        }

        impl Detectors {
            #[inline]
            pub fn event(&mut self, event: &Event, part: Part, context: &Context) {
                $(self.$module.of_mut(part).event(event, part, context);)*
            }

            pub fn steps_ended(&mut self, steps: &EndedSteps) {
                $(self.$module.of_mut(steps.part).steps_ended(steps);)*
            }

            pub fn interval_ended(&mut self, graph: &mut Graph, definitions: &Definitions) {
                $(self.$module.of_mut(graph.interval.part).interval_ended(graph, definitions);)*
            }

            pub fn check(&mut self, graph: &Graph, definitions: &Definitions) {
                $(self.$module.check(graph, definitions);)*
            }

            /// Shows the measured steps' detectors what became of their results before a gap.
            pub fn observe(&mut self, graph: &Graph) {
                $(self.$module.of_mut(Part::LaterSteps).observe(graph);)*
            }

            pub fn gap(&mut self) {
                $(self.$module.gap();)*
            }

            pub fn withdraw_steps(&mut self) {
                $(self.$module.withdraw_steps();)*
            }

            pub fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
                [$(self.$module.findings(builder),)*].into_iter().flatten().collect()
            }

            pub fn share(&self, measured: Part, definitions: &Definitions) -> Shared {
                Shared { $($module: self.$module.of(measured).share(definitions),)* }
            }
        }

        /// Adds what the detectors kept of a worker to what they kept of later workers.
        pub(crate) fn fold_worker(worker: &Shared, later_workers: &mut [&mut Shared]) {
            $(
                let mut later: Vec<_> = later_workers.iter_mut().map(|it| &mut it.$module).collect();
                $module::$detector::fold_worker(&worker.$module, &mut later);
            )*
        }

        /// Lets each detector see all the processes of a run, the main ones first.
        pub(crate) fn check_run(digests: &mut [Digest], end: Option<dltop_trace::SessionEnd>, standstills: &[std::sync::Arc<crate::ranks::Standstill>]) {
            $(
                let views = digests.iter_mut().map(|digest| ProcessView {
                    summary: &mut digest.process,
                    shared: &digest.shared.$module,
                    began_unix_ns: digest.began_unix_ns,
                    ended_unix_ns: digest.ended_unix_ns,
                    end,
                    standstills,
                });
                $module::$detector::check_run(&mut views.collect::<Vec<_>>());
            )*
        }
    };
}

pub(super) use registry;
