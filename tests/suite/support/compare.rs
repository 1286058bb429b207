//! How close is close enough. Every test is written so that NaN fails it.

use std::collections::BTreeMap;

use super::{Tensors, Values};

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The absolute error of one log-probability.
    pub logprob: f64,
    /// The error of a tensor: the norm of the difference over the norm of what is expected.
    pub gradient: f64,
    /// The relative error of the loss.
    pub loss: f64,
    /// The relative error of the gradient's norm.
    pub grad_norm: f64,
    /// The error of a step along Muon's direction, as for `gradient`.
    pub direction: f64,
}

impl Tolerance {
    pub const F32: Tolerance =
        Tolerance { logprob: 1e-4, gradient: 1e-4, loss: 1e-4, grad_norm: 1e-3, direction: 1e-3 };
    pub const INT16: Tolerance =
        Tolerance { logprob: 0.01, gradient: 4e-3, loss: 2e-4, grad_norm: 6e-3, direction: 1e-2 };
    pub const INT8: Tolerance = Tolerance { logprob: 0.25, ..Tolerance::BF16 };
    pub const BF16: Tolerance = Tolerance { logprob: 0.1, gradient: 4e-2, loss: 2e-3, grad_norm: 6e-2, direction: 0.1 };
}

/// A piece of a tensor averages over fewer rounding errors than the whole, so it may be this many times further off.
const PIECE_SLACK: f64 = 4.0;
const TILE: usize = 32;

#[track_caller]
pub fn assert_logprobs(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}: the number of log-probabilities");
    let is_close = |index: &usize| (actual[*index] - expected[*index]).abs() <= tolerance;
    let wrong: Vec<usize> = (0..actual.len()).filter(|index| !is_close(index)).collect();
    if let (Some(&first), Some(last)) = (wrong.first(), wrong.last()) {
        let count = wrong.len();
        let total = actual.len();
        let actual = actual[first];
        let expected = expected[first];
        panic!(
            "{what}: {count} of {total} scores are off, from {first} to {last}; the first is {actual}, not {expected}"
        );
    }
}

#[track_caller]
pub fn assert_relative(what: &str, actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance * expected.abs(), "{what} is {actual}, not {expected}");
}

/// Compares each tensor as a whole and piece by piece, and reports all that differ.
#[track_caller]
pub fn assert_tensors(what: &str, actual: &Tensors, expected: &Tensors, tolerance: f64) {
    assert!(
        actual.keys().eq(expected.keys()),
        "{what}: the tensors are {:?}, not {:?}",
        actual.keys(),
        expected.keys()
    );
    let describe = |(name, values): (&String, &Values)| {
        difference(&actual[name], values, tolerance).map(|problem| format!("  {name} {:?}: {problem}", values.shape))
    };
    let problems: Vec<String> = expected.iter().filter_map(describe).collect();
    assert!(problems.is_empty(), "{what}:\n{}", problems.join("\n"));
}

/// Sums of squares over some elements.
#[derive(Clone, Copy, Default)]
struct Squares {
    count: usize,
    error: f64,
    expected: f64,
}

/// Says where two tensors differ by more than `tolerance`. A lost edge tile hardly moves the norm of a large matrix,
/// so each row, column and tile is also judged on its own.
pub fn difference(actual: &Values, expected: &Values, tolerance: f64) -> Option<String> {
    if actual.shape != expected.shape {
        return Some(format!("the shape is {:?}", actual.shape));
    }
    let width = expected.shape[expected.shape.len() - 1];
    let height = expected.data.len() / width;
    let tiles_across = width.div_ceil(TILE);
    let mut whole = Squares::default();
    let [mut rows, mut columns, mut tiles] =
        [height, width, height.div_ceil(TILE) * tiles_across].map(|count| vec![Squares::default(); count]);
    for (index, (actual, expected)) in actual.data.iter().zip(&expected.data).enumerate() {
        let row = index / width;
        let column = index % width;
        let tile = row / TILE * tiles_across + column / TILE;
        for squares in [&mut whole, &mut rows[row], &mut columns[column], &mut tiles[tile]] {
            squares.count += 1;
            squares.error += (actual - expected) * (actual - expected);
            squares.expected += expected * expected;
        }
    }

    let is_wrong = |piece: &Squares| {
        // A piece may be near zero by cancellation, and the more likely the fewer elements it has.
        let floor_share = if piece.count < 16 { 1.0 } else { 0.01 };
        let floor = floor_share * whole.expected * piece.count as f64 / whole.count as f64;
        let is_close = piece.error.sqrt() <= PIECE_SLACK * tolerance * piece.expected.max(floor).sqrt();
        !is_close
    };
    let wrong = |pieces: &[Squares]| (0..pieces.len()).filter(|&index| is_wrong(&pieces[index])).collect::<Vec<_>>();
    let pieces = BTreeMap::from([("rows", wrong(&rows)), ("columns", wrong(&columns)), ("tiles", wrong(&tiles))]);
    let mut places = String::new();
    for (kind, wrong) in pieces {
        if let (Some(first), Some(last)) = (wrong.first(), wrong.last()) {
            places += &format!("; {} wrong {kind} in {first}..={last}", wrong.len());
        }
    }
    if whole.error.sqrt() <= tolerance * whole.expected.sqrt() && places.is_empty() {
        return None;
    }
    let error = (whole.error / whole.expected).sqrt();
    Some(format!("off by {error:.2e} (limit {tolerance:.0e}){places}"))
}
