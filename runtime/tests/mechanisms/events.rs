//! The cache and the pool, seen through the events that any subscriber gets.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use dltop_runtime::{Generator, Mechanism, Tensor, end_step, no_grad};
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The target of each event, with its file and line.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<(&'static str, String)>>>);

impl<S: Subscriber> Layer<S> for Heard {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut place = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if ["file", "line"].contains(&field.name()) {
                place += &format!("{value:?}");
            }
        });
        self.0.lock().unwrap().push((event.metadata().target(), place));
    }
}

impl Heard {
    fn during(body: impl FnOnce()) -> Self {
        let heard = Self::default();
        tracing::subscriber::with_default(tracing_subscriber::registry().with(heard.clone()), body);
        heard
    }

    fn places(&self, kind: &str) -> Vec<String> {
        let events = self.0.lock().unwrap();
        let of_kind = events.iter().filter(|(target, _)| *target == format!("dltop::{kind}"));
        of_kind.map(|(_, place)| place.clone()).collect()
    }

    fn counts<const N: usize>(&self, kinds: [&str; N]) -> [usize; N] {
        kinds.map(|kind| self.places(kind).len())
    }
}

#[test]
fn the_mechanisms_do_and_report_their_work() {
    let _turn = crate::only(&[Mechanism::Cache, Mechanism::Pool]);
    let mut generator = Generator::new(0);
    let mut parameter = |shape| generator.normal(shape, 1.0).unwrap().trainable().unwrap();
    let (a, b) = (parameter(&[64]), parameter(&[4, 1]));

    // A line's results are held from its first repeat on.
    let line = line!() + 3;
    let heard = Heard::during(|| {
        for (left, right) in [(&a, &b), (&b, &a), (&a, &b), (&b, &a)] {
            left.add(right).unwrap();
        }
        end_step();
    });
    assert_eq!(heard.counts(["op", "miss", "hit", "redundant", "step"]), [4, 2, 2, 3, 1]);
    for kind in ["op", "miss", "hit", "redundant", "alloc", "reuse"] {
        assert_eq!(heard.places(kind)[0], format!("{:?}{line}", file!()), "{kind}");
    }

    // None of these equals another.
    let heard = Heard::during(|| {
        for (left, right) in [(&a, &b), (&b, &a), (&a.detach(), &b)] {
            left.sub(right).unwrap();
        }
        no_grad(|| a.sub(&b)).unwrap();
        for factor in [0.0, -0.0] {
            a.scale(factor).unwrap();
            Generator::new(5).normal(&[4], 1.0).unwrap();
        }
    });
    assert_eq!(heard.counts(["op", "redundant"]), [8, 0]);

    // A hit shares its node, and every use still reaches the gradient.
    let uses: Vec<_> = (0..5).map(|_| a.scale(3.0).unwrap()).collect();
    let total = Tensor::concat(&uses.iter().collect::<Vec<_>>(), 0).unwrap().sum().unwrap();
    assert_eq!(total.backward().unwrap().get(&a).unwrap().to_vec::<f32>().unwrap(), [15.0; 64]);

    // Switched off, repeats are still reported.
    Mechanism::Cache.set(false);
    Mechanism::Pool.set(false);
    let heard = Heard::during(|| (0..3).for_each(|_| drop(a.tanh().unwrap())));
    assert_eq!(heard.counts(["hit", "miss", "redundant", "alloc", "reuse"]), [0, 0, 2, 3, 0]);
}
