//! The arithmetic that a batch needs: matrix products on true widths, at two operations a multiply-add.

use crate::data::{Batch, NO_TARGET};
use crate::tape::{Network, Op, WeightsId};
use crate::tensor::Field;

/// Counts the arithmetic of scoring. Every row passes the layers; a target also passes the softmax's head, and its own
/// tail.
pub(crate) fn forward(network: &Network, batch: &Batch) -> u64 {
    let product = |id: WeightsId| 2 * network.weights[id].len(Field::Matrix) as u64;
    let per_row = network.ops.iter().flat_map(Op::products).map(product);
    let softmax = &network.softmax;
    let mut total = per_row.sum::<u64>() * batch.rows() as u64;
    for &target in batch.targets.iter().filter(|&&target| target != NO_TARGET) {
        total += product(softmax.head);
        if let Some(index) = softmax.tail_of(target) {
            total += softmax.tails[index].products().map(product).sum::<u64>();
        }
    }
    total
}

/// Counts the arithmetic of a training step, in which each product has two gradients of its own size.
pub(crate) fn training(network: &Network, batch: &Batch) -> u64 {
    3 * forward(network, batch)
}

/// Counts the multiply-adds of scoring one token of a text like `sample`.
pub(crate) fn multiply_adds_per_token(network: &Network, sample: &Batch) -> u64 {
    forward(network, sample) / (2 * sample.rows() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tape::{Gate, Tape};

    #[test]
    fn a_gated_layer_and_the_tails_that_are_used_count() {
        let mut tape = Tape::new(100).unwrap();
        let x = tape.embed("embedding", 6).unwrap();
        let h = tape.conv("layer", x, 17, 3, Gate::Glu).unwrap();
        let network = tape.adaptive_softmax("output", h, &[10, 30]).unwrap();
        let mut batch = Batch::new();
        batch.push(&[1, 2, 3, 4, 5], &[9, 10, 29, 30]).unwrap();
        let layer = 3 * 6 * 34;
        let head = 17 * 12;
        let tails = [17 * 4 + 4 * 20, 17 + 70];
        assert_eq!(forward(&network, &batch), 2 * (5 * layer + 4 * head + 2 * tails[0] + tails[1]));
        assert_eq!(training(&network, &batch), 3 * forward(&network, &batch));
    }

    #[test]
    fn an_lstm_has_two_products_of_four_gates() {
        let mut tape = Tape::new(50).unwrap();
        let x = tape.embed("embedding", 6).unwrap();
        let h = tape.lstm("lstm", x, 7).unwrap();
        let network = tape.softmax("output", h).unwrap();
        let mut batch = Batch::new();
        batch.push(&[1, 2, 3], &[2, 3, 49]).unwrap();
        assert_eq!(forward(&network, &batch), 2 * 3 * (28 * (6 + 7) + 7 * 50));
    }
}
