use crate::check::check;
use crate::script::*;

fn differentiate(loss: &Tensor) {
    op("expand", [loss]).differentiating(loss).run().print();
}

#[test]
fn a_column_against_a_vector_and_a_second_softmax() {
    check(|| {
        let [head, classifier] = [1, 5].map(|outputs| weight(&[outputs, 8]).trainable());
        for _ in training(3) {
            let (column, targets) = (random(&[4, 8]).linear(&head), random(&[4]));
            let errors = op("sub", [&column, &targets]).shape(&[4, 4]).run(); // waste: suspect-loss manual
            differentiate(&errors.map("square").sum());
            let probabilities = random(&[4, 8]).linear(&classifier).map("softmax"); // waste: suspect-loss manual
            differentiate(&op("cross_entropy_loss", [&probabilities]).shape(&[]).run()); // waste: suspect-loss manual
        }
    });
}

#[test]
fn a_ranking_loss_compares_every_pair_on_purpose() {
    check(|| {
        let head = weight(&[1, 8]).trainable();
        for _ in training(3) {
            let (column, others) = (random(&[4, 8]).linear(&head), random(&[4]));
            let margins = op("sub", [&column, &others]).shape(&[4, 4]).run(); // quiet: suspect-loss
            differentiate(&margins.map("softplus").sum());
        }
    });
}
