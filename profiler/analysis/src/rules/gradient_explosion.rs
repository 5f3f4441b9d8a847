//! The rule `gradient-explosion`: gradients that grow without bound, and the layer in which that began.

use std::sync::Arc;

use serde::Serialize;

use super::learning::{SAVING, has_onset};
use super::{Detector, FindingBuilder, Lifetime, Page, Rule, Spec};
use crate::finding::Details;
use crate::training::{Explosion, Series};
use crate::{Advice, Finding, Place, text};

const RULE: Rule = Rule(&Spec::of_training(PAGE, "gradient"));

const PAGE: Page = Page {
    name: "gradient-explosion",
    about: "Gradients grow without bound.",
    needs: "Four updates",
    fires: "The norm of an optimiser's gradients is a thousand times its greatest in the first half of the \
            run, in its last three readings or until it overflows, and a loss has grown a hundredfold. The \
            layer is the one that stood out most as that began.",
    quiet: "A spike from which training recovers. Gradients that grow while no loss does. Those that a \
            scaler has not yet divided, and those that are clipped.",
    saving: SAVING,
    before: "loss.backward()\noptimizer.step()",
    after: "loss.backward()\nclip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()",
};

/// A learning rate that has grown by this factor is named.
const RAISED: f32 = 10.0;

#[derive(Clone, Default)]
pub(super) struct GradientExplosions;

impl Detector for GradientExplosions {
    const RULES: &[Rule] = &[RULE];
    const LIFETIME: Lifetime = Lifetime::Process;
    type Shared = ();

    fn findings(&self, builder: &mut FindingBuilder<'_>) -> Vec<Finding> {
        builder.require_training(RULE);
        Vec::from_iter(builder.training.explosion().and_then(|it| finding(it, builder)))
    }
}

fn finding(
    Explosion { optimizer, rise, layer, sign }: Explosion,
    builder: &FindingBuilder<'_>,
) -> Option<Finding> {
    let training = builder.training;
    let layer = layer.map(|it| &training.layers[it]);
    let rates = training.optimizers[optimizer].rates.iter().enumerate();
    let rate_growth = |(group, series): (usize, &Series)| {
        let until = || series.points().filter(|it| it.step <= rise.onset).map(|it| it.value);
        Some((group, until().find(|it| *it > 0.0)?, until().next_back()?))
    };
    let details = Growth {
        layer: layer.map(|it| it.name.clone()),
        layer_site: layer.and_then(|it| it.call.places.last().cloned()),
        sign: sign.map(|it| it.to_string()),
        first_step: rise.onset,
        last_step: rise.latest.step,
        usual_norm: rise.baseline,
        last_norm: rise.latest.value,
        raised_rate: rates
            .filter_map(rate_growth)
            .filter(|(_, old, new)| *new >= RAISED * old)
            .max_by(|a, b| a.2.total_cmp(&b.2)),
    };
    let lines = [&training.optimizers[optimizer].call.places[..]];
    builder.fault(RULE, (rise.readings, details), &lines, layer.and_then(|it| it.site))
}

#[derive(Debug, Serialize)]
struct Growth {
    layer: Option<Arc<str>>,
    layer_site: Option<Place>,
    /// What stood out in that layer.
    sign: Option<String>,
    first_step: u64,
    last_step: u64,
    usual_norm: f32,
    last_norm: f32,
    /// A group of the optimiser, its first learning rate, and its far greater one as the growth began.
    raised_rate: Option<(usize, f32, f32)>,
}

has_onset!(Growth);

impl Details for Growth {
    fn advice(&self, _: &Finding) -> Advice {
        let number = |value: f32| text::number(value.into());
        let within =
            self.layer.as_ref().map(|layer| format!(", first in `{layer}`")).unwrap_or_default();
        let mut advice = Advice::new(format!("gradients explode from step {} on{within}", self.first_step), "applies ever greater gradients")
            .mark(self.layer_site.as_ref(), "that layer runs here")
            .help("lower the learning rate, or clip", "lower the learning rate or warm it up, and clip the gradients' norm; the Layers screen shows the course")
            .note("evidence", format!("their norm was at most {} at first, and is {} in step {}", number(self.usual_norm), number(self.last_norm), self.last_step));
        if let Some(sign) = &self.sign {
            advice = advice.note("layer", format!("beside the other layers by then: {sign}"));
        }
        if let Some((group, old, new)) = self.raised_rate {
            advice = advice.note(
                "also",
                format!(
                    "the learning rate of group {group} had risen from {} to {}",
                    number(old),
                    number(new)
                ),
            );
        }
        advice
    }
}
