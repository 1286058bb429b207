//! The LSTM, forward and back through time.

use super::support::{Design, Platform, Specimen};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    cases![one_layer, two_layers, one_long_sequence, more_sequences_than_a_tile, changing_lengths, every_variant]
}

fn specimen(embedding: usize, widths: &[usize]) -> Specimen {
    let mut design = Design::new(50, &[20]);
    let mut x = design.embed(embedding);
    for &width in widths {
        x = design.dropout(x);
        x = design.lstm(x, width);
    }
    design.dropout(x);
    Specimen::new(design)
}

fn one_layer(platform: &Platform) {
    specimen(13, &[33]).check(platform.usual(), &[5, 17, 1, 17, 9], 0.0);
}

fn two_layers(platform: &Platform) {
    specimen(40, &[12, 70]).check(platform.usual(), &[3, 1, 12, 7, 11], 0.2);
}

fn one_long_sequence(platform: &Platform) {
    specimen(12, &[16]).check(platform.usual(), &[140], 0.0);
}

/// The number of sequences still running falls from above a tile of rows to below it.
fn more_sequences_than_a_tile(platform: &Platform) {
    let lengths: Vec<usize> = (0..150).map(|index| 1 + index * 7 % 4).collect();
    specimen(12, &[20]).check(platform.usual(), &lengths, 0.1);
}

/// The same number of rows, divided differently, on one engine.
fn changing_lengths(platform: &Platform) {
    let specimen = specimen(12, &[20]);
    let batches = [&[8, 8, 8][..], &[2, 14, 8], &[24], &[4; 6], &[8, 8, 8]].map(|lengths| specimen.sequences(lengths));
    specimen.check_batches(platform.usual(), &batches, 0.0);
}

fn every_variant(platform: &Platform) {
    specimen(70, &[130]).check(&platform.variants, &[4, 2, 4, 1, 3, 4, 4, 3], 0.1);
}
